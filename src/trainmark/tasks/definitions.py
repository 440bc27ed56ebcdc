"""Each task's arguments and outcome. Imports no torch: only a rank loads the code that works."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from trainmark.config.plan import Plan
from trainmark.results.diagnosis import Timings
from trainmark.results.result import Result
from trainmark.tasks.measure.findings import Finding
from trainmark.tasks.measure.sweep import Pace, Variant

if TYPE_CHECKING:
    from trainmark.cluster.ranks import JoinedRanks

Outcome = TypeVar("Outcome")


class Task(ABC, Generic[Outcome]):
    """A task and its outcome travel between processes, so pickle must be able to store both."""

    @abstractmethod
    def perform(self, plan: Plan, ranks: "JoinedRanks") -> Outcome:
        """Runs on every rank."""


@dataclass(frozen=True)
class Train(Task[list[Result]]):
    command: list[str]

    def perform(self, plan: Plan, ranks: "JoinedRanks") -> list[Result]:
        from trainmark.tasks.run import run_trials

        return run_trials(plan, ranks, self.command)


@dataclass(frozen=True)
class Evaluate(Task[dict[str, Any]]):
    output_folder: Path | None

    def perform(self, plan: Plan, ranks: "JoinedRanks") -> dict[str, Any]:
        from trainmark.tasks.evaluate import score_weights

        return score_weights(plan, ranks, self.output_folder)


@dataclass(frozen=True)
class Throughput(Task[list[dict[str, Any]]]):
    variants: list[Variant]
    pace: Pace
    command: list[str]

    def perform(self, plan: Plan, ranks: "JoinedRanks") -> list[dict[str, Any]]:
        from trainmark.tasks.measure.throughput import time_variants

        return time_variants(self.variants, ranks, self.pace, self.command)


@dataclass(frozen=True)
class Diagnose(Task[Timings]):
    seconds: float

    def perform(self, plan: Plan, ranks: "JoinedRanks") -> Timings:
        from trainmark.tasks.measure.diagnose import time_stages

        return time_stages(plan, ranks, self.seconds)


@dataclass(frozen=True)
class Doctor(Task[list[Finding]]):
    #: By benchmark, the bytes that its runs need in `--out`.
    needs: dict[str, int]
    #: Whether they are all to be run, so that too little room is a failure and no mere warning.
    are_planned: bool

    def perform(self, plan: Plan, ranks: "JoinedRanks") -> list[Finding]:
        from trainmark.tasks.measure.doctor import examine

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
        from trainmark.tasks.measure.selftest_jobs import describe_machine, leaving_a_stack

        with leaving_a_stack(self.stack_file, self.deadline):
            describe_machine(plan, ranks, self.entry_file)


class MeasureVariant(SelftestJob):
    def perform(self, plan: Plan, ranks: "JoinedRanks") -> None:
        from trainmark.tasks.measure.selftest_jobs import leaving_a_stack, measure_variant

        with leaving_a_stack(self.stack_file, self.deadline):
            measure_variant(plan, ranks, self.entry_file, self.deadline)
