"""The tasks of the measuring commands. Imports no torch: only a rank loads the code that works."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from trainmark.launch.task import Task
from trainmark.measure.diagnosis import Timings
from trainmark.measure.doctor import Finding
from trainmark.plan.plan import Plan

if TYPE_CHECKING:
    from trainmark.launch.ranks import JoinedRanks


@dataclass(frozen=True)
class Diagnose(Task[Timings]):
    seconds: float

    def perform(self, plan: Plan, ranks: "JoinedRanks") -> Timings:
        from trainmark.measure.stage_timing import time_stages

        return time_stages(plan, ranks, self.seconds)


@dataclass(frozen=True)
class Doctor(Task[list[Finding]]):
    #: By benchmark, the bytes that its runs need in `--out`.
    needs: dict[str, int]
    #: Whether they are all to be run, so that too little room is a failure and no mere warning.
    are_planned: bool

    def perform(self, plan: Plan, ranks: "JoinedRanks") -> list[Finding]:
        from trainmark.measure.machine_checks import examine

        return examine(plan, ranks, self.needs, self.are_planned)


@dataclass(frozen=True)
class SelftestJob(Task[None]):
    """Leaves its findings in files, which outlast a crash."""

    folder: Path
    #: A reading of `time.monotonic`, which all processes of a machine share.
    deadline: float

    @property
    def entry_file(self) -> Path:
        return self.folder / "entry.json"

    @property
    def stack_file(self) -> Path:
        return self.folder / "stack.txt"


class DescribeMachine(SelftestJob):
    def perform(self, plan: Plan, ranks: "JoinedRanks") -> None:
        from trainmark.measure.selftest_jobs import describe_machine, leaving_a_stack

        with leaving_a_stack(self.stack_file, self.deadline):
            describe_machine(plan, ranks, self.entry_file)


class MeasureVariant(SelftestJob):
    def perform(self, plan: Plan, ranks: "JoinedRanks") -> None:
        from trainmark.measure.selftest_jobs import leaving_a_stack, measure_variant

        with leaving_a_stack(self.stack_file, self.deadline):
            measure_variant(plan, ranks, self.entry_file, self.deadline)
