"""Races eager, fused and compiled code on the whole step, with and without CUDA graphs."""

import copy
import math
import time
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from trainmark.kernels.choice import KernelChoice, KernelSelection, describe_step_times, rejection
from trainmark.kernels.self_check import OUT_OF_TIME, KernelCheck, first_reason, worst_of
from trainmark.kernels.timing import best_seconds
from trainmark.train.tuning.whole_step import Implementation, WholeStep
from trainmark.train.workload import Workload

COMPILE, CUDA_GRAPHS = "compile", "cuda_graphs"
# A later, more elaborate implementation must gain this much on the leader.
_LEAST_GAIN = 1.02


class Candidate(NamedTuple):
    """One implementation of the whole step that may enter the race."""

    name: str
    #: Operators, and perhaps `COMPILE` and `CUDA_GRAPHS`.
    selection: KernelSelection

    def with_graphs(self) -> "Candidate":
        return Candidate(f"{self.name} in CUDA graphs", {**self.selection, CUDA_GRAPHS: ()})


class RaceEntry(NamedTuple):
    """A candidate, and how it did."""

    candidate: Candidate
    check: KernelCheck
    #: The time of an all-reduce that the backward pass cannot hide.
    exposed_s: float = 0

    @property
    def step_s(self) -> float:
        return self.check.total.fused_s + self.exposed_s


EAGER = Candidate("eager", {})


def candidates(
    faster: KernelSelection, right: KernelSelection, parts: tuple[str, ...]
) -> Iterator[Candidate]:
    """List what is worth trying, the quickest to build first.

    `faster` are the operators that won when timed alone, and `right` all that may be used. One
    that lost alone may have waited for the host, which a whole step or a graph can hide. `parts`
    can be compiled, and each takes the place of the operator of its name.
    """
    yield EAGER
    if faster:
        yield Candidate("fused", faster)
    if right != faster:
        yield Candidate("fused wherever it is right", right)
    if parts:
        outside = {name: shapes for name, shapes in faster.items() if name not in parts}
        yield Candidate("compiled", {**outside, COMPILE: ()})
        for part in parts:
            if part in right and len(parts) > 1:
                selection = {**outside, part: right[part], COMPILE: ()}
                yield Candidate(f"compiled around the fused {part}", selection)


class Race:
    """Checks and times candidates. All ranks enter the same ones, and get the same results."""

    def __init__(
        self,
        workload: Workload[Any, Any],
        model: nn.Module,
        step: WholeStep,
        deadline: float,
        on_entry: Callable[[RaceEntry], None],
    ) -> None:
        """Nothing is compiled or captured after `deadline`, a reading of `time.monotonic`."""
        self._workload, self._model, self._step = workload, model, step
        self._ranks, self._deadline = workload.ranks, deadline
        self._on_entry = on_entry
        self.entries: list[RaceEntry] = []

    def build(self, selection: KernelSelection, deadline: float = math.inf) -> Implementation:
        module = self._model
        if COMPILE in selection:
            # A shallow copy shares the weights, and leaves the model itself as it was.
            module = copy.copy(self._model)
            for part, compile_part in self._workload.compilable_parts(module).items():
                if part not in selection:
                    compile_part(module)
        implementation = Implementation(module, selection)
        if COMPILE in selection:
            self._step.meet_every_shape(implementation, deadline)
        return self._step.graphed(implementation) if CUDA_GRAPHS in selection else implementation

    def enter(self, candidate: Candidate) -> RaceEntry:
        check = self.examine(candidate, partial(self.build, candidate.selection, self._deadline))
        return self._record(RaceEntry(candidate, check, self._exposed_s(candidate.selection)))

    def enter_with_graphs(self, entry: RaceEntry) -> None:
        """Enter a candidate again in CUDA graphs, if it is host-bound. Graphs cost memory."""
        candidate = entry.candidate.with_graphs()
        is_host_bound = self._step.is_host_bound(self.build(entry.candidate.selection))
        if any(self._ranks.gather(is_host_bound)):
            self.enter(candidate)
        else:
            self._record(RaceEntry(candidate, KernelCheck("the host keeps ahead of the GPU")))

    def examine(self, candidate: Candidate, build: Callable[[], Implementation]) -> KernelCheck:
        skip_reason = ""
        # The other candidates take seconds, and without them the operators' check would be wasted.
        if {COMPILE, CUDA_GRAPHS} & candidate.selection.keys():
            if time.monotonic() > self._deadline:
                skip_reason = OUT_OF_TIME
            elif not self._step.has_reference:
                skip_reason = "no eager step ran to compare it with"
        if skip_reason := first_reason(self._ranks.gather(skip_reason)):
            return KernelCheck(skip_reason)
        return worst_of(self._ranks.gather(self._step.examine(f"{candidate.name} step", build)))

    def winner(self) -> RaceEntry | None:
        """Return the fastest entry that is right."""
        leader = None
        for entry in self.entries:
            is_ahead = leader is None or entry.step_s * _LEAST_GAIN < leader.step_s
            if entry.check.is_right and is_ahead:
                leader = entry
        return leader

    def choice_of(self, name: str, winner: RaceEntry) -> KernelChoice | None:
        """Return what the race decided about one piece of tuned code, if any candidate had it."""
        having = [entry for entry in self.entries if name in entry.candidate.selection]
        if name in winner.candidate.selection:
            why = f"the fastest right step is {winner.candidate.name}"
            if rival := self._fastest([entry for entry in self.entries if entry not in having]):
                times = describe_step_times(winner.step_s, rival.step_s)
                why += f": {times} {rival.candidate.name}"
            return KernelChoice(name, "tuned", why, shapes=winner.candidate.selection[name])
        if best := self._fastest(having):
            times = f"{describe_step_times(best.step_s, winner.step_s)} {winner.candidate.name}"
            return KernelChoice(
                name, "plain", f"right but not clearly faster in the whole step: {times}"
            )
        refusals = filter(None, (rejection(name, entry.check) for entry in having))
        return max(refusals, key=lambda choice: choice.is_fault, default=None)

    def _fastest(self, entries: list[RaceEntry]) -> RaceEntry | None:
        right = (entry for entry in entries if entry.check.is_right)
        return min(right, key=lambda entry: entry.step_s, default=None)

    def _record(self, entry: RaceEntry) -> RaceEntry:
        self.entries.append(entry)
        self._on_entry(entry)
        return entry

    def _exposed_s(self, selection: KernelSelection) -> float:
        """Return the time of the all-reduce, if it cannot overlap with the backward pass."""
        # A graph, or a model compiled in one piece, gives all its gradients at the very end.
        is_one_piece = COMPILE in selection and not self._workload.auto_tuning.compiles_by_layer
        if self._ranks.world_size == 1 or not (is_one_piece or CUDA_GRAPHS in selection):
            return 0
        return self._all_reduce_s / self._workload.plan.accumulation

    @cached_property
    def _all_reduce_s(self) -> float:
        size = sum(weight.numel() for weight in self._model.parameters() if weight.requires_grad)
        gradients = torch.zeros(size, device=self._ranks.device)
        (seconds,) = best_seconds([partial(dist.all_reduce, gradients)], gradients.device)
        return max(self._ranks.gather(seconds))
