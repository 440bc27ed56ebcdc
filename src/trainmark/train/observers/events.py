"""What the loop tells its observers."""

from dataclasses import dataclass

from trainmark.plan.departures import Departure
from trainmark.plan.recipe import Schedule
from trainmark.records.likeness import Traits
from trainmark.records.result import Result


@dataclass(frozen=True)
class Moment:
    """A point in a run."""

    #: Finished optimizer steps.
    step: int
    epoch: float
    samples: int
    elapsed_s: float
    time_ms: int


@dataclass(frozen=True)
class RunStart:
    """What is known once the clock runs and the data is open."""

    seed: int
    schedule: Schedule
    eval_samples: int
    closed_division: bool
    caches_cleared: bool
    init_start_ms: int
    run_start_ms: int
    #: Where training begins. A resumed run is past step 0, and has earlier evaluations.
    at: Moment
    evaluations: tuple["Evaluated", ...] = ()
    #: The step after which the target is usually met, where that is known.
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
    """Listens to a run, on rank 0. Each method does nothing unless it is overridden."""

    def run_started(self, start: RunStart) -> None: ...

    def block_started(self, at: Moment, last_epoch: float) -> None:
        """Training begins, and goes on until the next evaluation."""

    def stepped(self, step: Stepped) -> None: ...

    def evaluated(self, evaluation: Evaluated) -> None: ...

    def noted(self, message: str) -> None: ...

    def departures_found(self, departures: tuple[Departure, ...]) -> None:
        """Take the full list of departures again, as more were found after training."""

    def run_stopped(self, at: Moment, result: Result) -> None: ...

    def close(self) -> None: ...
