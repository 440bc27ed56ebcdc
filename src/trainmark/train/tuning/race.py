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

from trainmark.kernels.choice import Choice, Selection, in_words, objection
from trainmark.kernels.evidence import OUT_OF_TIME, Evidence, Times, worst_of
from trainmark.kernels.timing import best_seconds
from trainmark.train.tuning.whole_step import Implementation, WholeStep
from trainmark.train.workload import Workload

COMPILE, CUDA_GRAPHS = "compile", "cuda_graphs"
# A later, more elaborate implementation must gain this much on the leader.
_LEAST_GAIN = 1.02


class Contender(NamedTuple):
    name: str
    #: Operators, and perhaps `COMPILE` and `CUDA_GRAPHS`.
    selection: Selection

    def with_graphs(self) -> "Contender":
        return Contender(f"{self.name} in CUDA graphs", {**self.selection, CUDA_GRAPHS: ()})


class Lap(NamedTuple):
    contender: Contender
    evidence: Evidence
    #: The time of an all-reduce that the backward pass cannot hide.
    exposed_s: float = 0

    @property
    def step_s(self) -> float:
        return self.evidence.total.tuned_s + self.exposed_s


EAGER = Contender("eager", {})


def contenders(faster: Selection, right: Selection, parts: tuple[str, ...]) -> Iterator[Contender]:
    """List what is worth trying, the quickest to build first.

    `faster` are the operators that won when timed alone, and `right` all that may be used. One
    that lost alone may have waited for the host, which a whole step or a graph can hide. `parts`
    can be compiled, and each takes the place of the operator of its name.
    """
    yield EAGER
    if faster:
        yield Contender("fused", faster)
    if right != faster:
        yield Contender("fused wherever it is right", right)
    if parts:
        outside = {name: shapes for name, shapes in faster.items() if name not in parts}
        yield Contender("compiled", {**outside, COMPILE: ()})
        for part in parts:
            if part in right and len(parts) > 1:
                selection = {**outside, part: right[part], COMPILE: ()}
                yield Contender(f"compiled around the fused {part}", selection)


class Race:
    """All ranks run the same laps, and get the same evidence from each."""

    def __init__(
        self,
        workload: Workload[Any, Any],
        model: nn.Module,
        step: WholeStep,
        deadline: float,
        on_lap: Callable[[Lap], None],
    ) -> None:
        """Nothing is compiled or captured after `deadline`, a reading of `time.monotonic`."""
        self._workload, self._model, self._step = workload, model, step
        self._ranks, self._deadline = workload.ranks, deadline
        self._on_lap = on_lap
        self.laps: list[Lap] = []

    def build(self, selection: Selection, deadline: float = math.inf) -> Implementation:
        module = self._model
        if COMPILE in selection:
            # A shallow copy shares the weights, and leaves the model itself as it was.
            module = copy.copy(self._model)
            for part, compile_part in self._workload._compilable_parts(module).items():
                if part not in selection:
                    compile_part(module)
        implementation = Implementation(module, selection)
        if COMPILE in selection:
            self._step.meet_every_shape(implementation, deadline)
        return self._step.graphed(implementation) if CUDA_GRAPHS in selection else implementation

    def enter(self, contender: Contender) -> Lap:
        evidence = self.examine(contender, partial(self.build, contender.selection, self._deadline))
        return self._record(Lap(contender, evidence, self._exposed_s(contender.selection)))

    def enter_with_graphs(self, lap: Lap) -> None:
        """Graphs cost memory, so they are tried only where the GPU has to wait for the host."""
        contender = lap.contender.with_graphs()
        is_host_bound = self._step.is_host_bound(self.build(lap.contender.selection))
        if any(self._ranks.gather(is_host_bound)):
            self.enter(contender)
        else:
            self._record(Lap(contender, Evidence("the host keeps ahead of the GPU")))

    def examine(self, contender: Contender, build: Callable[[], Implementation]) -> Evidence:
        obstacle = ""
        # The other laps take seconds, and without them the operators' check would be wasted.
        if {COMPILE, CUDA_GRAPHS} & contender.selection.keys():
            if time.monotonic() > self._deadline:
                obstacle = OUT_OF_TIME
            elif not self._step.has_reference:
                obstacle = "no eager step ran to compare it with"
        if obstacle := next(filter(None, self._ranks.gather(obstacle)), ""):
            return Evidence(obstacle)
        return worst_of(self._ranks.gather(self._step.examine(f"{contender.name} step", build)))

    def winner(self) -> Lap | None:
        """The fastest lap that is right."""
        leader = None
        for lap in self.laps:
            is_ahead = leader is None or lap.step_s * _LEAST_GAIN < leader.step_s
            if lap.evidence.is_right and is_ahead:
                leader = lap
        return leader

    def choice_of(self, name: str, winner: Lap) -> Choice | None:
        """What the race decided about one piece of tuned code, if any lap had it."""
        having = [lap for lap in self.laps if name in lap.contender.selection]
        if name in winner.contender.selection:
            why = f"the fastest right step is {winner.contender.name}"
            if rival := self._fastest([lap for lap in self.laps if lap not in having]):
                why += f": {in_words(Times(rival.step_s, winner.step_s))} {rival.contender.name}"
            return Choice(name, "tuned", why, shapes=winner.contender.selection[name])
        if best := self._fastest(having):
            times = f"{in_words(Times(winner.step_s, best.step_s))} {winner.contender.name}"
            return Choice(name, "plain", f"right but not clearly faster in the whole step: {times}")
        refusals = filter(None, (objection(name, lap.evidence) for lap in having))
        return max(refusals, key=lambda choice: choice.is_fault, default=None)

    def _fastest(self, laps: list[Lap]) -> Lap | None:
        right = (lap for lap in laps if lap.evidence.is_right)
        return min(right, key=lambda lap: lap.step_s, default=None)

    def _record(self, lap: Lap) -> Lap:
        self.laps.append(lap)
        self._on_lap(lap)
        return lap

    def _exposed_s(self, selection: Selection) -> float:
        """A graph, or a model compiled in one piece, gives all its gradients at the very end."""
        is_one_piece = COMPILE in selection and not self._workload._tunable.compiles_by_layer
        if self._ranks.world_size == 1 or not (is_one_piece or CUDA_GRAPHS in selection):
            return 0
        return self._all_reduce_s / self._workload.plan.accumulation

    @cached_property
    def _all_reduce_s(self) -> float:
        size = sum(weight.numel() for weight in self._model.parameters() if weight.requires_grad)
        gradients = torch.zeros(size, device=self._ranks.device)
        (seconds,) = best_seconds([partial(dist.all_reduce, gradients)], gradients.device)
        return max(self._ranks.gather(seconds))
