"""Decides which implementation of each operator a run uses, and keeps the reasons."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple

from trainmark.kernels.operator import ANY_SHAPE, KernelContext, Operator, dispatching
from trainmark.kernels.self_check import KernelCheck, KernelTimes
from trainmark.plan.frozen import KernelMode

#: The tuned code in use, by name, with the shapes that it is used for. None listed means all.
KernelSelection = Mapping[str, tuple[str, ...]]
RESUMED = "as before the run was resumed"
# Below this, noise would decide.
_LEAST_GAIN = 1.05
_BETWEEN_SHAPES = "; "


class KernelChoice(NamedTuple):
    """Whether a run uses one piece of tuned code, and why."""

    name: str
    #: "tuned" if it is used, and "plain" if eager code runs instead.
    chosen: Literal["tuned", "plain"]
    why: str
    #: Whether the user should hear of it: the tuned code was expected to work, and did not.
    is_fault: bool = False
    #: The shapes for which it is used, if not for all.
    shapes: tuple[str, ...] = ()

    def describe(self) -> dict[str, str]:
        shapes = {"shapes": _BETWEEN_SHAPES.join(self.shapes)} if self.shapes else {}
        return {"name": self.name, "chosen": self.chosen, "why": self.why, **shapes}


def stored_selection(described: Iterable[Mapping[str, str]]) -> KernelSelection:
    """Return the selection that `kernels` in a run's files describes."""
    selection = {}
    for entry in described:
        if entry["chosen"] == "tuned":
            shapes = entry.get("shapes")
            selection[entry["name"]] = tuple(shapes.split(_BETWEEN_SHAPES)) if shapes else ()
    return selection


def rejection(name: str, check: KernelCheck) -> KernelChoice | None:
    """Return the choice against tuned code that was not tried, failed or was wrong, or None."""
    if check.error > 1:
        why = f"its error was {check.error:.3g} times the allowed one"
        return KernelChoice(name, "plain", why, is_fault=True)
    if check.skip_reason:
        return KernelChoice(name, "plain", check.skip_reason)
    if check.failure:
        return KernelChoice(name, "plain", f"it failed with {check.failure}", is_fault=True)
    return None


def decide(name: str, check: KernelCheck, earlier: KernelSelection | None = None) -> KernelChoice:
    """Take tuned code where it is right and faster. A resumed run keeps its `earlier` choice."""
    if refusal := rejection(name, check):
        return refusal
    if earlier is not None:
        chosen: Literal["tuned", "plain"] = "tuned" if name in earlier else "plain"
        return KernelChoice(name, chosen, RESUMED, shapes=earlier.get(name, ()))
    faster = {
        shape: times
        for shape, times in check.times.items()
        if times.fused_s * _LEAST_GAIN < times.eager_s
    }
    if not faster:
        why = f"right but not clearly faster: {_describe_gain(check.total)}"
        return KernelChoice(name, "plain", why)
    gain = _describe_gain(KernelCheck(times=faster).total)
    if ANY_SHAPE in faster:
        return KernelChoice(name, "tuned", f"right and faster: {gain}")
    why = f"right, and faster at {len(faster)} of {len(check.times)} shapes: {gain}"
    return KernelChoice(name, "tuned", why, shapes=tuple(faster))


def decide_all(
    found: Mapping[str, KernelCheck], earlier: KernelSelection | None = None
) -> list[KernelChoice]:
    """Decide on each operator. Of alternatives that beat eager code, only the fastest is taken."""
    choices = {name: decide(name, check, earlier) for name, check in found.items()}
    tuned = [name for name, choice in choices.items() if choice.chosen == "tuned"]
    fastest: dict[str, str] = {}
    for name in sorted(tuned, key=lambda name: found[name].total.fused_s):
        winner = fastest.setdefault(found[name].alternative_to or name, name)
        if winner != name:
            times = describe_step_times(found[name].total.fused_s, found[winner].total.fused_s)
            why = f"right but slower than {winner}: {times}"
            choices[name] = KernelChoice(name, "plain", why)
    return list(choices.values())


def describe_step_times(step_s: float, against_s: float) -> str:
    return f"{step_s * 1000:,.1f} ms a step against {against_s * 1000:,.1f} ms"


def _describe_gain(times: KernelTimes) -> str:
    return describe_step_times(times.fused_s, against_s=times.eager_s)


def run_selected(
    context: KernelContext,
    selection: KernelSelection,
    called: Operator[Any],
    arguments: tuple[Any, ...],
) -> Any:
    """Call the fused implementation that `selection` names for this call, or else eager code."""
    for operator in (called, *called.alternatives):
        shapes = selection.get(operator.name)
        if shapes is not None and (not shapes or operator.shape_of(*arguments) in shapes):
            return operator.fused(context, *arguments)
    return called.eager(*arguments)


class KernelDispatcher:
    """Holds a run's choices and the checks behind them, and routes operators accordingly."""

    def __init__(self, context: KernelContext, mode: KernelMode) -> None:
        self.context, self.mode = context, mode
        self.choices: dict[str, KernelChoice] = {}
        self.selection: dict[str, tuple[str, ...]] = {}
        #: The checks of each operator alone, and of each implementation of the whole step.
        self.operator_checks: dict[str, KernelCheck] = {}
        self.step_checks: dict[str, KernelCheck] = {}

    def record(self, choice: KernelChoice) -> None:
        self.choices[choice.name] = choice
        self.selection.pop(choice.name, None)
        if choice.chosen == "tuned":
            self.selection[choice.name] = choice.shapes

    def active(self) -> AbstractContextManager[None]:
        """Return a context in which the choices apply. Outside it, every operator runs eagerly."""
        return dispatching(self._dispatch)

    def describe(self) -> list[dict[str, str]]:
        return [choice.describe() for choice in self.choices.values()]

    def describe_checks(self) -> dict[str, list[dict[str, Any]]]:
        """Return the errors and times that the self-check measured, as `system.json` has them."""
        operators = [
            {"name": name, **check.describe(), "times": check.describe_times()}
            for name, check in self.operator_checks.items()
        ]
        steps = [
            {"name": name, **check.describe(), "step_s": check.total.fused_s or None}
            for name, check in self.step_checks.items()
        ]
        return {"operators": operators, "implementations": steps}

    def _dispatch(self, operator: Operator[Any], arguments: tuple[Any, ...]) -> Any:
        if operator.name not in self.choices:
            self.record(self._unchecked(operator))
        return run_selected(self.context, self.selection, operator, arguments)

    def _unchecked(self, operator: Operator[Any]) -> KernelChoice:
        if skip_reason := operator.why_unsupported(self.context):
            return KernelChoice(operator.name, "plain", skip_reason)
        if self.mode == "auto":
            return KernelChoice(operator.name, "plain", "the check did not meet it")
        return KernelChoice(operator.name, self.mode, f"--kernels {self.mode}")
