"""Which form of each operator a run uses, and why."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple

from trainmark.kernels.evidence import ANY_SHAPE, Evidence, Times
from trainmark.kernels.operator import Operator, Target, dispatching
from trainmark.plan.frozen import KernelMode

#: The tuned code in use, by name, with the shapes that it is used for. None listed means all.
Selection = Mapping[str, tuple[str, ...]]
RESUMED = "as before the run was resumed"
# Below this, noise would decide.
_LEAST_GAIN = 1.05
_BETWEEN_SHAPES = "; "


class Choice(NamedTuple):
    name: str
    chosen: Literal["tuned", "plain"]
    why: str
    #: Whether the user should hear of it: the tuned form was expected to work, and did not.
    is_fault: bool = False
    #: Those for which it is tuned, if not for all.
    shapes: tuple[str, ...] = ()

    def describe(self) -> dict[str, str]:
        shapes = {"shapes": _BETWEEN_SHAPES.join(self.shapes)} if self.shapes else {}
        return {"name": self.name, "chosen": self.chosen, "why": self.why, **shapes}


def stored_selection(described: Iterable[Mapping[str, str]]) -> Selection:
    """Read the `kernels` of a run's files."""
    return {
        entry["name"]: tuple(filter(None, entry.get("shapes", "").split(_BETWEEN_SHAPES)))
        for entry in described
        if entry["chosen"] == "tuned"
    }


def objection(name: str, evidence: Evidence) -> Choice | None:
    """The choice against tuned code that was not tried, failed, or gave wrong values."""
    if evidence.error > 1:
        why = f"its error was {evidence.error:.3g} times the allowed one"
        return Choice(name, "plain", why, is_fault=True)
    if evidence.obstacle:
        return Choice(name, "plain", evidence.obstacle)
    if evidence.failure:
        return Choice(name, "plain", f"it failed with {evidence.failure}", is_fault=True)
    return None


def decide(name: str, evidence: Evidence, earlier: Selection | None = None) -> Choice:
    """Take a right form where it is faster. A resumed run keeps its `earlier` choice instead."""
    if refusal := objection(name, evidence):
        return refusal
    if earlier is not None:
        chosen: Literal["tuned", "plain"] = "tuned" if name in earlier else "plain"
        return Choice(name, chosen, RESUMED, shapes=earlier.get(name, ()))
    faster = {
        shape: times
        for shape, times in evidence.times.items()
        if times.tuned_s * _LEAST_GAIN < times.plain_s
    }
    if not faster:
        return Choice(name, "plain", f"right but not clearly faster: {in_words(evidence.total)}")
    gain = in_words(Evidence(times=faster).total)
    if ANY_SHAPE in faster:
        return Choice(name, "tuned", f"right and faster: {gain}")
    why = f"right, and faster at {len(faster)} of {len(evidence.times)} shapes: {gain}"
    return Choice(name, "tuned", why, shapes=tuple(faster))


def decide_all(found: Mapping[str, Evidence], earlier: Selection | None = None) -> list[Choice]:
    """Decide on each operator. Of rivals that beat their plain form, only the fastest is taken."""
    choices = {name: decide(name, evidence, earlier) for name, evidence in found.items()}
    tuned = [name for name, choice in choices.items() if choice.chosen == "tuned"]
    fastest: dict[str, str] = {}
    for name in sorted(tuned, key=lambda name: found[name].total.tuned_s):
        winner = fastest.setdefault(found[name].rivalry or name, name)
        if winner != name:
            times = Times(found[winner].total.tuned_s, found[name].total.tuned_s)
            why = f"right but slower than {winner}: {in_words(times)}"
            choices[name] = Choice(name, "plain", why)
    return list(choices.values())


def in_words(times: Times) -> str:
    return f"{times.tuned_s * 1000:,.1f} ms a step against {times.plain_s * 1000:,.1f} ms"


def run_selected(
    target: Target, selection: Selection, called: Operator[Any], arguments: tuple[Any, ...]
) -> Any:
    for operator in (called, *called.rivals):
        shapes = selection.get(operator.name)
        if shapes is not None and (not shapes or operator.shape_of(*arguments) in shapes):
            return operator.tuned(target, *arguments)
    return called.plain(*arguments)


class Kernels:
    """A run's choices, and what they rest on."""

    def __init__(self, target: Target, mode: KernelMode) -> None:
        self.target, self.mode = target, mode
        self.choices: dict[str, Choice] = {}
        self.selection: dict[str, tuple[str, ...]] = {}
        #: Of each operator alone, and of each implementation of the whole step.
        self.operator_evidence: dict[str, Evidence] = {}
        self.step_evidence: dict[str, Evidence] = {}

    def record(self, choice: Choice) -> None:
        self.choices[choice.name] = choice
        self.selection.pop(choice.name, None)
        if choice.chosen == "tuned":
            self.selection[choice.name] = choice.shapes

    def active(self) -> AbstractContextManager[None]:
        """Outside of this, every operator takes its plain form."""
        return dispatching(self._dispatch)

    def describe(self) -> list[dict[str, str]]:
        return [choice.describe() for choice in self.choices.values()]

    def describe_evidence(self) -> dict[str, list[dict[str, Any]]]:
        """The errors and times that the check measured."""
        operators = [
            {"name": name, **evidence.describe(), "times": evidence.describe_times()}
            for name, evidence in self.operator_evidence.items()
        ]
        steps = [
            {"name": name, **evidence.describe(), "step_s": evidence.total.tuned_s or None}
            for name, evidence in self.step_evidence.items()
        ]
        return {"operators": operators, "implementations": steps}

    def _dispatch(self, operator: Operator[Any], arguments: tuple[Any, ...]) -> Any:
        if operator.name not in self.choices:
            self.record(self._unchecked(operator))
        return run_selected(self.target, self.selection, operator, arguments)

    def _unchecked(self, operator: Operator[Any]) -> Choice:
        if obstacle := operator.obstacle(self.target):
            return Choice(operator.name, "plain", obstacle)
        if self.mode == "auto":
            return Choice(operator.name, "plain", "the check did not meet it")
        return Choice(operator.name, self.mode, f"--kernels {self.mode}")
