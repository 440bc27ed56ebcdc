"""What the loop tells its observers."""

from dataclasses import dataclass

from trainmark.plan.departures import (
    Departure,
)
from trainmark.plan.recipe import Schedule
from trainmark.records.likeness import Traits
from trainmark.records.result import Result


@dataclass(frozen=True)
class Moment:
    #: Finished optimizer steps.
    step: int
    epoch: float
    samples: int
    elapsed_s: float
    time_ms: int


@dataclass(frozen=True)
class RunStart:
    seed: int
    schedule: Schedule
    eval_samples: int
    closed_division: bool
    caches_cleared: bool
    init_start_ms: int
    run_start_ms: int
    #: Past zero in a resumed run, which also has earlier evaluations.
    at: Moment
    evaluations: tuple["Evaluated", ...] = ()
    #: After which the target is usually met, where that is known.
    expected_steps: int | None = None
    #: Why the run is not in the closed division.
    departures: tuple[Departure, ...] = ()
    traits: Traits | None = None


@dataclass(frozen=True)
class Stepped:
    at: Moment
    loss: float
    learning_rate: float
    loss_scale: float | None
    data_wait_s: float


@dataclass(frozen=True)
class Evaluated:
    started_ms: int
    at: Moment
    metrics: dict[str, float]
    samples: int


class Observer:
    """Only rank 0 has observers."""

    def run_started(self, start: RunStart) -> None: ...

    def block_started(self, at: Moment, last_epoch: float) -> None:
        """Training begins, and goes on until the next evaluation."""

    def stepped(self, step: Stepped) -> None: ...

    def evaluated(self, evaluation: Evaluated) -> None: ...

    def noted(self, message: str) -> None: ...

    def departures_found(self, departures: tuple[Departure, ...]) -> None:
        """After training, more was found that rules out the closed division. These are all."""

    def run_stopped(self, at: Moment, result: Result) -> None: ...

    def close(self) -> None: ...
