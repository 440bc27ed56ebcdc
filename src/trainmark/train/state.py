"""How far a run has come. A checkpoint holds this beside the tensors."""

from dataclasses import asdict, dataclass, field
from typing import Any, Self

from trainmark.errors import RunError
from trainmark.train.observers.events import Evaluated, Moment
from trainmark.train.workload import DataSummary


@dataclass
class RunState:
    """The seed, the step and the evaluations of a run, which survive a resume."""

    seed: int
    init_start_ms: int
    run_start_ms: int = 0
    step: int = 0
    data: DataSummary | None = None
    evaluations: list[Evaluated] = field(default_factory=list)
    #: The device-seconds that earlier attempts used beyond what today's devices would have in
    #: the same time. It is 0 unless the run was resumed on another number of ranks.
    extra_device_s: float = 0.0

    @property
    def evaluated_step(self) -> int:
        return self.evaluations[-1].at.step if self.evaluations else 0

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        evaluations = [
            Evaluated(**{**item, "at": Moment(**item["at"])}) for item in values["evaluations"]
        ]
        return cls(**{**values, "data": DataSummary(**values["data"]), "evaluations": evaluations})


def check_counted(samples: int, data: DataSummary) -> None:
    """Refuse an evaluation that did not score as many samples as the evaluation set has."""
    if samples != data.eval_samples:
        raise RunError(
            f"The evaluation counted {samples:,} samples of {data.eval_samples:,}, so its score "
            "is not reported. This is a fault in the benchmark's `evaluate`."
        )
