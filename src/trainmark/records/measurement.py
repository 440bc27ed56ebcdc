"""Reads what `throughput --out` wrote."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import ConfigDict, Field, PositiveFloat

from trainmark.files import MEBIBYTE, read_json_masked, visible_entries
from trainmark.plan.frozen import Record
from trainmark.plan.launcher import compress_hosts
from trainmark.records.likeness import work_among
from trainmark.records.result import Result
from trainmark.wording import format_value

_LIMIT_BYTES = 256 * MEBIBYTE
_MAX_DEPTH = 4
_SETTINGS = ("model", "device_name", "device_count", "batch_size", "accumulation", "precision")


class Timed(Result):
    """docs/measuring.md describes each field."""

    samples_per_s: PositiveFloat
    device_name: str
    step_time_s: dict[str, Annotated[float, Field(gt=0)]]
    repeat_samples_per_s: list[PositiveFloat]
    repeat_ends_s: list[float] = Field(default_factory=list)
    spread: float | None = None
    slowdown: float | None = None
    started_ms: Annotated[float, Field(gt=0, lt=1e14)] | None = None
    settings: dict[str, Any] = Field(default_factory=dict)

    @property
    def size(self) -> str:
        return size_of(self)

    @property
    def work(self) -> dict[str, str]:
        """The traits that say what was computed."""
        what = {
            "model": self.model + " (quick recipe)" * ("--quick" in self.command),
            "data": (self.data or {}).get("fingerprint"),
        }
        return work_among(self.benchmark, self.settings | what)

    @property
    def traits(self) -> dict[str, str]:
        tuned = [own["name"] for own in self.kernels if own["chosen"] == "tuned"]
        values = {
            **{key: getattr(self, key) for key in (*_SETTINGS, "loader", "compiled", "transport")},
            "tuned kernels": ", ".join(tuned) or None,
            "data": (self.data or {}).get("fingerprint"),
            **self.settings,
            "hosts": compress_hosts(str(rank.get("host")) for rank in self.ranks),
            **self.versions,
        }
        return {key: format_value(value) for key, value in values.items() if value is not None}


class Untimed(Record):
    """A measurement that ran out of memory, diverged or was stopped."""

    model_config = ConfigDict(extra="ignore")

    benchmark: str
    status: str
    message: str
    device_count: int
    batch_size: int
    precision: str


def size_of(result: Result | Untimed) -> str:
    return f"{result.device_count} x {result.batch_size} in {result.precision}"


def find_throughputs(path: Path) -> list[Timed]:
    """Those that succeeded, in the file or anywhere in the folder."""
    return _timed(_entries(path))


def read_measurements(path: Path) -> tuple[list[Timed], list[Untimed]]:
    """Those that succeeded, and those that did not."""
    entries = list(_entries(path))
    failed = [(file, entry) for file, entry in entries if entry.get("status") != "success"]
    return _timed(entries), [Untimed.parse(entry, file) for file, entry in failed]


def _timed(entries: Iterable[tuple[Path, dict[str, Any]]]) -> list[Timed]:
    return [
        Timed.parse(entry, file)
        for file, entry in entries
        if entry.get("status") == "success" and entry.get("steps")
    ]


def _entries(path: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    for file in _files(path, 0):
        values = read_json_masked(file, _LIMIT_BYTES)
        entries = values.get("runs", [values]) if isinstance(values, dict) else []
        for entry in entries if isinstance(entries, list) else []:
            if isinstance(entry, dict) and _is_measurement(entry):
                yield file, {"benchmark": values.get("benchmark"), **entry}


def _is_measurement(entry: dict[str, Any]) -> bool:
    # A batch of a sweep that did not fit has its shape, and no times.
    did_not_fit = {"status", "batch_size"} <= entry.keys() and "wall_s" not in entry
    return did_not_fit or "repeat_samples_per_s" in entry


def _files(path: Path, depth: int) -> Iterator[Path]:
    if path.is_dir():
        for entry in visible_entries(path) if depth < _MAX_DEPTH else []:
            yield from _files(Path(entry), depth + 1)
    elif path.suffix == ".json" and (not depth or path.name.startswith("throughput")):
        yield path
