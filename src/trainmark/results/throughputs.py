"""Reads what `throughput --out` wrote."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PositiveFloat

from trainmark.config.launcher import compress_hosts
from trainmark.files import MEBIBYTE, read_json_masked, visible_entries
from trainmark.results.result import Result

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
        return f"{self.device_count} x {self.batch_size} in {self.precision}"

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
        return {key: str(value) for key, value in values.items() if value is not None}


def find_throughputs(path: Path) -> list[Timed]:
    """Those that succeeded, in the file or anywhere in the folder."""
    found = []
    for file in _files(path, 0):
        values = read_json_masked(file, _LIMIT_BYTES)
        results = values.get("runs", [values]) if isinstance(values, dict) else []
        for own in results if isinstance(results, list) else []:
            is_timed = isinstance(own, dict) and "repeat_samples_per_s" in own
            if is_timed and own.get("status") == "success" and own.get("steps"):
                found.append(Timed.parse(own, file))
    return found


def _files(path: Path, depth: int) -> Iterator[Path]:
    if path.is_dir():
        for entry in visible_entries(path) if depth < _MAX_DEPTH else []:
            yield from _files(Path(entry), depth + 1)
    elif path.suffix == ".json" and (not depth or path.name.startswith("throughput")):
        yield path
