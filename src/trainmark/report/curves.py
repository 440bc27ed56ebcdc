"""A run's curves, thinned to what a chart can show."""

import itertools
import json
from dataclasses import dataclass, field
from typing import Any

from trainmark.files import MEBIBYTE, read_json
from trainmark.plan.benchmarks import builtin_folders, find_benchmark
from trainmark.records.run_folder import RunFolder
from trainmark.report.runs import Run

#: Seconds since the start, and a value.
Points = list[tuple[float, float]]
_POINTS = 400
_RATE_WINDOWS = 60


@dataclass
class Series:
    quality: dict[str, Points] = field(default_factory=dict)
    targets: dict[str, float] = field(default_factory=dict)
    loss: Points = field(default_factory=list)
    rate: Points = field(default_factory=list)
    #: By quantity, then by rank.
    telemetry: dict[str, dict[int, Points]] = field(default_factory=dict)


def series_of(run: Run) -> Series:
    return _of_run_folder(run) if run.config else _of_log(run)


def _of_run_folder(run: Run) -> Series:
    assert run.config is not None
    folder, series = RunFolder(run.path), Series(targets=dict(run.config.recipe.get("targets", {})))
    thinned = _Thinner()
    if folder.metrics.exists():
        with folder.metrics.open("rb") as lines:
            for line in lines:
                try:
                    _add_line(json.loads(line), series, thinned)
                except (ValueError, LookupError, TypeError):
                    continue  # a kill cut it short
    rows = thinned.rows()
    series.loss = [(seconds, loss) for seconds, _, loss in rows]
    marks = [(0.0, 0.0, 0.0), *rows][:: max(1, len(rows) // _RATE_WINDOWS)]
    for (before, earlier, _), (seconds, samples, _) in itertools.pairwise(marks):
        if seconds > before:
            series.rate.append((seconds, (samples - earlier) / (seconds - before)))
    if folder.telemetry.exists():
        for rank, samples in enumerate(read_json(folder.telemetry, 1024 * MEBIBYTE)["ranks"]):
            for sample in samples:
                for name, value in sample.items():
                    if isinstance(value, int | float) and name != "elapsed_s":
                        own = series.telemetry.setdefault(name, {}).setdefault(rank, [])
                        own.append((sample["elapsed_s"], value))
    return series


class _Thinner:
    """Averages the loss over spans of steps that double as the run goes on."""

    def __init__(self) -> None:
        self._span = 1
        #: Time and samples at a span's end, its summed loss, and its steps.
        self._spans: list[tuple[float, float, float, int]] = []

    def add(self, seconds: float, samples: float, loss: float) -> None:
        spans, total, count = self._spans, loss, 1
        if spans and spans[-1][3] < self._span:
            _, _, earlier, steps = spans.pop()
            total, count = total + earlier, steps + 1
        spans.append((seconds, samples, total, count))
        if len(spans) == 2 * _POINTS and count == self._span:
            pairs = zip(spans[::2], spans[1::2], strict=True)
            self._spans = [(b[0], b[1], a[2] + b[2], a[3] + b[3]) for a, b in pairs]
            self._span *= 2

    def rows(self) -> list[tuple[float, float, float]]:
        return [(seconds, samples, total / count) for seconds, samples, total, count in self._spans]


def _add_line(line: dict[str, Any], series: Series, thinned: _Thinner) -> None:
    seconds = float(line["elapsed_s"])
    if line["event"] == "train":
        thinned.add(seconds, float(line["samples"]), float(line["loss"]))
        return
    for name, value in line["metrics"].items():
        if value is not None and (name in series.targets or not series.targets):
            series.quality.setdefault(name, []).append((seconds, float(value)))


def _of_log(run: Run) -> Series:
    manifests = (find_benchmark(name).manifest for name in builtin_folders())
    known = next((own for own in manifests if own.mlperf_name == run.benchmark), None)
    names = known.logged_metrics if known else {"accuracy": "accuracy"}
    series = Series(targets=known.recipe["targets"] if known else {})
    for start in run.log.all("run_start")[:1]:
        for event in run.log.all("eval_accuracy"):
            values = (
                event.value if isinstance(event.value, dict) else {next(iter(names)): event.value}
            )
            for key, value in values.items():
                if isinstance(value, int | float):
                    point = ((event.time_ms - start.time_ms) / 1000, value)
                    series.quality.setdefault(names.get(key, key), []).append(point)
    return series
