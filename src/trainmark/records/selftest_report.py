"""The contents of the file that `selftest` writes. docs/selftest.md describes each field."""

from typing import Any, Literal, NamedTuple

from pydantic import Field

from trainmark.plan.frozen import Record
from trainmark.records.measurement import Measurement

KIND = "trainmark selftest"
VariantName = Literal["auto", "plain", "compiled"]
JobStatus = Literal[
    "measured", "partly checked", "wrong", "failed", "timed out", "not run", "not possible"
]
#: The file is meant to be sent, so it omits a measurement's hosts, command and settings.
_PUBLIC_FIGURES = {
    "samples_per_s",
    "sample_unit",
    "tokens_per_s",
    "spread",
    "step_time_s",
    "share_of_peak",
    "peak_memory_gb",
    "first_loss",
    "typical_readings",
    "throttled_by",
    "kernels",
}


class JobOutcome(Record):
    """What one of the selftest's processes found. The file has only the fields that were set."""

    status: JobStatus
    #: The names of what gave wrong values.
    wrong: list[str] = Field(default_factory=list)
    error: str = ""
    traceback: str = ""
    seconds: float | None = None


class MachineOutcome(JobOutcome):
    """The description of the machine, and the speed of its device alone."""

    versions: dict[str, str] = Field(default_factory=dict)
    node: dict[str, Any] = Field(default_factory=dict)
    device: dict[str, Any] = Field(default_factory=dict)
    compiler_lacks: str | None = None
    #: By precision.
    matmul_tflops: dict[str, float] = Field(default_factory=dict)
    copy_gb_per_s: float | None = None


class KernelCost(Record):
    """The time that one kernel took in a profiled step, over all its calls."""

    name: str
    ms: float
    calls: int


class VariantOutcome(JobOutcome):
    """The checks of one variant of a benchmark, and its throughput if the values were right."""

    #: The names of what could not be checked, for lack of time or of a compiler.
    unchecked: list[str] = Field(default_factory=list)
    operators: list[dict[str, Any]] = Field(default_factory=list)
    implementations: list[dict[str, Any]] = Field(default_factory=list)
    set_up_s: float | None = None
    measurement: Measurement | None = None
    costliest_kernels: list[KernelCost] = Field(default_factory=list)
    #: Why the process ended badly after the throughput had been measured.
    profile_error: str = ""

    def compared(self, verdict: str) -> list[str]:
        """Name the operators and implementations that got `verdict` against eager code."""
        # The first implementation is the reference, so it says nothing by being right.
        checks = [*self.operators, *self.implementations[1:]]
        return [check["name"] for check in checks if check["verdict"] == verdict]


class SelftestRow(Record):
    """One benchmark in one variant."""

    benchmark: str
    variant: VariantName
    precision: str
    model: str
    quick: bool
    batch_size: int
    outcome: VariantOutcome

    def to_json(self) -> dict[str, Any]:
        """Return one flat table of the row, its outcome and its measurement."""
        values = self.model_dump(exclude={"outcome"})
        values |= self.outcome.model_dump(exclude_unset=True, exclude={"measurement"})
        if self.outcome.measurement:
            values |= self.outcome.measurement.model_dump(include=_PUBLIC_FIGURES)
        return values


class SelftestReport(NamedTuple):
    """All that a selftest has found so far."""

    minutes: float
    machine: MachineOutcome
    rows: list[SelftestRow]

    @property
    def status(self) -> Literal["success", "incomplete", "failed"]:
        """The overall status, `incomplete` if nothing was wrong but some code went unchecked."""
        statuses = {self.machine.status, *(row.outcome.status for row in self.rows)}
        if statuses & {"wrong", "failed"}:
            return "failed"
        return "success" if statuses <= {"measured", "not possible"} else "incomplete"

    @property
    def exit_code(self) -> int:
        """The command's exit code, which is 1 if anything failed or no row was measured."""
        is_any_measured = any(row.outcome.measurement for row in self.rows)
        return 0 if is_any_measured and self.status != "failed" else 1

    def to_json(self) -> dict[str, Any]:
        return {
            "format_version": 1,
            "kind": KIND,
            "minutes": self.minutes,
            "machine": self.machine.model_dump(exclude_unset=True),
            "rows": [row.to_json() for row in self.rows],
            "status": self.status,
        }
