"""What `doctor` asks of a machine, and what it reports. Imports no torch."""

import statistics
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from trainmark.plan.benchmarks import builtin_folders, find_benchmark
from trainmark.plan.estimates import known_footprint, peak_bytes
from trainmark.plan.frozen import Precision
from trainmark.records.statistics import find_stragglers


class DoctorCheck(NamedTuple):
    """The outcome of one check. The fields are the keys of an entry of `doctor --json`."""

    check: str
    status: Literal["ok", "warning", "failed"]
    where: str
    detail: str
    fix: str = ""
    #: What was measured, for each rank or node, in `unit`.
    values: Mapping[str, float] | None = None
    unit: str = ""


class DoctorReport(NamedTuple):
    """All that `doctor` checked."""

    checks: list[DoctorCheck]

    @property
    def failures(self) -> list[DoctorCheck]:
        return [check for check in self.checks if check.status == "failed"]

    def to_json(self) -> dict[str, Any]:
        """Return what `--json` prints and `--out` stores."""
        return {
            "format_version": 1,
            "status": "failed" if self.failures else "success",
            "findings": [check._asdict() for check in self.checks],
        }


class DiskNeeds(NamedTuple):
    """The room that the checkpoints of full runs need in `--out`."""

    bytes_by_benchmark: dict[str, int]
    #: Whether they are to be run, so that too little room is a failure and no mere warning.
    are_planned: bool


def disk_needs(planned: str | None, runs: int | None, precision: Precision) -> DiskNeeds:
    """Calculate the room for the planned benchmark, or else for each built-in one."""
    sizes = {}
    for benchmark in map(find_benchmark, [planned] if planned else builtin_folders()):
        if footprint := known_footprint(benchmark, benchmark.recipe(quick=False), precision):
            sizes[benchmark.name] = peak_bytes(footprint, runs or benchmark.manifest.runs)
    return DiskNeeds(sizes, are_planned=bool(planned))


def check_for_stragglers(
    check: str, speeds: Mapping[str, float], unit: str, fix: str
) -> list[DoctorCheck]:
    """Warn of each rank or node that is a straggler. The first entry holds all the speeds.

    A straggler is no failure: a run on it is slow, but its time is true.
    """
    median = statistics.median_high(speeds.values())
    checks = []
    for name in find_stragglers(speeds):
        detail = f"a straggler: {speeds[name]:.3g} {unit}, where others reach {median:.3g}"
        checks.append(DoctorCheck(check, "warning", name, detail, fix))
    if not checks:
        detail = f"{min(speeds.values()):.3g} to {max(speeds.values()):.3g} {unit}"
        checks.append(DoctorCheck(check, "ok", "all", detail))
    checks[0] = checks[0]._replace(values=speeds, unit=unit)
    return checks
