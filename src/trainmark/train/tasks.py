"""The tasks of `run` and `evaluate`. Imports no torch: only a rank loads the code that works."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainmark.launch.job import Task
from trainmark.plan.plan import Plan
from trainmark.records.result import Result

if TYPE_CHECKING:
    from trainmark.launch.ranks import JoinedRanks


@dataclass(frozen=True)
class Train(Task[list[Result]]):
    command: list[str]

    def perform(self, plan: Plan, ranks: "JoinedRanks") -> list[Result]:
        from trainmark.train.several_runs import run_trials

        return run_trials(plan, ranks, self.command)


@dataclass(frozen=True)
class Evaluate(Task[dict[str, Any]]):
    output_folder: Path | None

    def perform(self, plan: Plan, ranks: "JoinedRanks") -> dict[str, Any]:
        from trainmark.train.evaluate import score_weights

        return score_weights(plan, ranks, self.output_folder)
