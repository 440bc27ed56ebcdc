"""The contents of `result.json`."""

from pathlib import Path
from typing import Any, Literal

from pydantic import ConfigDict, Field

from trainmark.errors import InputError
from trainmark.files import read_json_masked
from trainmark.plan.frozen import Record

FORMAT_VERSION = 1
Status = Literal["success", "failed", "not_converged", "diverged", "interrupted"]
EXIT_CODES: dict[Status, int] = {
    "success": 0,
    "failed": 1,
    "not_converged": 3,
    "diverged": 4,
    "interrupted": 5,
}


class Result(Record):
    """One run. docs/run-folder.md describes each field."""

    model_config = ConfigDict(extra="allow")

    format_version: int = FORMAT_VERSION
    benchmark: str
    status: Status
    message: str = ""
    run_folder: str | None = None
    wall_s: float
    time_to_train_s: float | None
    steps: int
    epochs: float
    samples_trained: int
    sample_unit: str
    eval_samples: int
    metrics: dict[str, float | None]
    targets: dict[str, float]
    samples_per_s: float
    samples_per_s_per_device: float
    tokens_per_s: float | None = None
    tokens_per_s_per_device: float | None = None
    phases_s: dict[str, float]
    energy_j: float | None = None
    samples_per_joule: float | None = None
    ranks: list[dict[str, Any]] = Field(default_factory=list)
    platform: str
    model: str
    world_size: int
    device_count: int
    batch_size: int
    accumulation: int
    global_batch_size: int
    precision: str
    loader: str
    compiled: bool
    kernels: list[dict[str, str]] = Field(default_factory=list)
    share_of_peak: float | None = None
    transport: str | None = None
    seed: int
    resumed: bool = False
    data: dict[str, Any] | None
    versions: dict[str, str]
    command: list[str]
    submittable: bool
    not_submittable_because: list[str]

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.status]


def read_result(path: str | Path) -> Result:
    """Read a run folder, or its `result.json`."""
    file = Path(path) / "result.json" if Path(path).is_dir() else Path(path)
    if not file.exists():
        raise InputError(f"{file} does not exist. Name the folder of a run that has ended.")
    values = read_json_masked(file)
    version = values.get("format_version") if isinstance(values, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(f"{file} was written by a newer trainmark. Upgrade to read it.")
    return Result.parse(values, file)
