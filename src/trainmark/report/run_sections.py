"""The report's sections for runs."""

import base64
import re
import shlex
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from trainmark.files import MEBIBYTE, read_bytes, read_json
from trainmark.plan.published import CITATION, PublishedTime, published_times
from trainmark.plan.rulesets import describe_ruleset
from trainmark.records.likeness import HOSTS
from trainmark.records.result import Result
from trainmark.records.run_folder import RunFolder
from trainmark.report import charts
from trainmark.report.charts import Chart, Line
from trainmark.report.curves import series_of
from trainmark.report.formats import Card, Section, Table, filled
from trainmark.report.mlperf_checkers import required_runs
from trainmark.report.runs import Run
from trainmark.report.score import Score, lowered_targets, score_runs
from trainmark.wording import (
    counted,
    describe_tokens,
    format_duration,
    format_durations,
    format_metrics,
    format_moment,
    format_rate,
    format_value,
)

_STARVED_SHARE = 0.1
_LATEST_MS = 1e14


@dataclass(frozen=True)
class Entry:
    """One set of runs, as the report presents it."""

    label: str
    score: Score

    @cached_property
    def results(self) -> list[Result]:
        return [run.result for run in self.score.runs if run.result and run.result.steps]

    @property
    def first(self) -> Run:
        return next((run for run in self.score.runs if run.minutes), self.score.runs[0])

    @cached_property
    def has_lowered_target(self) -> bool:
        return any(map(lowered_targets, self.score.runs))

    @property
    def unit(self) -> str:
        return f"{self.results[0].sample_unit}/s" if self.results else "samples/s"

    @property
    def rate(self) -> float | None:
        seconds = sum(result.wall_s for result in self.results)
        return sum(result.samples_trained for result in self.results) / seconds if seconds else None

    @property
    def settings(self) -> dict[str, str]:
        return self.first.traits.work | self.first.traits.settings

    @cached_property
    def system(self) -> dict[str, str]:
        if not (system := self.first.system):
            return {"name": self.score.system}
        node, devices = system.nodes[0], system.devices
        nodes = counted(len(system.nodes), "node")
        return {
            "devices": f"{len(devices)} x {devices[0].name} on {nodes}",
            "processor": f"{node.cpu}, {node.cores} cores",
            "memory": f"{node.memory_gb} GiB",
            "operating system": node.operating_system,
            "hosts": self.first.traits.system.get(HOSTS, ""),
            **system.versions,
        }


def verdict(entry: Entry) -> tuple[str, list[str]]:
    """A headline, and the sentences that qualify it."""
    score, runs = entry.score, entry.score.runs
    finished = sum(bool(run.minutes) for run in runs)
    did = "reached the target" if not entry.results or entry.results[0].targets else "finished"
    if entry.has_lowered_target:
        did = "reached a lowered target"
    if score.minutes:
        headline = f"{did.capitalize()} in {format_duration(score.minutes * 60)}"
    else:
        endings = sorted(
            {run.flaw or "not compliant" for run in runs if run.flaw or run.objections}
        )
        headline = f"No time to train: {', '.join(endings).replace('_', ' ')}"
    if len(runs) > 1:
        lines = [f"{finished} of {len(runs)} runs {did}."]
    else:
        lines = [f"The run {did}." if finished else f"The run has not {did}."]
    if score.minutes and len(runs) > 1 and score.models is None:
        lines[0] += " The time is their mean" + (
            ", without the fastest and the slowest." if score.dropped else "."
        )
    if score.scaling != 1 and not score.filed_scaling:
        lines[0] += f" It is scaled by {score.scaling:.4f} for converging early."
    if score.remarks:
        lines.append(f"Note that {'; '.join(score.remarks)}.")
    if rate := entry.rate:
        each = format_rate(rate / entry.results[0].device_count)
        lines.append(
            f"{format_rate(rate)} {entry.unit} in total, {each} per device, evaluation included."
        )
        first = entry.results[0]
        if first.tokens_per_s:
            tokens = rate * first.tokens_per_s / first.samples_per_s
            lines.append(f"That is {describe_tokens(tokens, tokens / first.device_count)}.")
        waited = sum(own.phases_s["data_wait"] for own in entry.results)
        if (share := waited / sum(own.wall_s for own in entry.results)) > _STARVED_SHARE:
            lines.append(
                f"{share:.0%} of the time went to waiting for data: see trainmark diagnose."
            )
    return headline, [*lines, _standing(entry), *_when_and_where(entry)]


def _when_and_where(entry: Entry) -> list[str]:
    ends_ms = [run.span_ms[1] for run in entry.score.runs if run.span_ms]
    # Anyone's log can hold any number.
    if not (ends_ms and 0 < max(ends_ms) < _LATEST_MS):
        return []
    hosts = entry.first.traits.system.get(HOSTS)
    return [f"It ended at {format_moment(max(ends_ms))}{f' on {hosts}' if hosts else ''}."]


def _standing(entry: Entry) -> str:
    score, ruleset = entry.score, entry.first.log.ruleset
    if required_runs(score.benchmark, ruleset) is None:
        return f"{score.benchmark} is not a benchmark of {describe_ruleset(ruleset)}."
    if reasons := [*score.departures, *score.problems]:
        return f"Not a closed MLPerf result: {'; '.join(reasons)}."
    return f"A valid set in the {score.division} division."


def _times(minutes: Sequence[float | None]) -> dict[float | None, str]:
    known = list(filter(None, minutes))
    return {
        None: "",
        **dict(zip(known, format_durations([60 * own for own in known]), strict=True)),
    }


def runs_table(entries: Sequence[Entry]) -> Table:
    rows, times = [], _times([run.minutes for own in entries for run in own.score.runs])
    for entry in entries:
        for run in entry.score.runs:
            result, status = run.result, run.flaw or "success"
            rows.append(
                (
                    entry.label,
                    run.path.name,
                    f"{status}, dropped" if run in entry.score.dropped else status,
                    times[run.minutes],
                    format_metrics(result.metrics, {}) if result else "",
                    f"{format_rate(result.samples_per_s)} {entry.unit}" if result else "",
                    format_value(run.log.value("seed")),
                )
            )
    return Table("Runs", ("System", "Run", "Status", "Time", "Quality", "Total rate", "Seed"), rows)


def commands_table(entries: Sequence[Entry]) -> Table:
    results = ((entry.label, entry.first.result) for entry in entries)
    rows = [(label, shlex.join(result.command)) for label, result in results if result]
    return Table("Commands", ("System", "Command"), rows)


def comparison_table(entries: Sequence[Entry]) -> Table:
    """Against the first entry: by time to train where the work is the same, else by rate."""
    base, rows, times = entries[0], [], _times([own.score.minutes for own in entries])
    for entry in entries:
        is_same_work = _is_same_work(base.first, entry.first)
        speed_up, basis = None, "not comparable"
        if is_same_work and base.score.minutes and entry.score.minutes:
            speed_up, basis = base.score.minutes / entry.score.minutes, "time to train"
        elif base.rate and entry.rate:
            speed_up, basis = entry.rate / base.rate, "rate" if is_same_work else "rate; other work"
        growth = _growth(base, entry) if is_same_work else None
        rows.append(
            (
                entry.label,
                times[entry.score.minutes],
                f"{format_rate(entry.rate)} {entry.unit}" if entry.rate else "",
                f"{speed_up:.2f}x" if speed_up else "",
                basis,
                f"{speed_up / growth:.0%}" if speed_up and growth else "",
            )
        )
    columns = ("System", "Time to train", "Total rate", "Speed-up", "By", "Scaling efficiency")
    return Table("Comparison", columns, rows)


def _is_same_work(one: Run, other: Run) -> bool:
    """The closed division's work is the same for everyone, however little a log says of it."""
    divisions = {run.log.value("submission_division") for run in (one, other)}
    return one.traits.work == other.traits.work or divisions == {"closed"}


def _growth(base: Entry, entry: Entry) -> float | None:
    """How many times the devices, if they are of one kind."""
    (kind, before), (other_kind, after) = _parts(base.first), _parts(entry.first)
    return after / before if kind and kind == other_kind and before != after else None


def _parts(run: Run) -> tuple[str, int]:
    """What the system is made of, and how many. A bare log may say `8xNVIDIA DGX H100`."""
    if run.system:
        return run.system.devices[0].name, len(run.system.devices)
    named = re.fullmatch(r"([1-9]\d{0,5})x(.+)", str(run.log.value("submission_platform")))
    return (named[2], int(named[1])) if named else ("", 0)


def side_by_side(title: str, entries: Sequence[Entry], values: Sequence[dict[str, str]]) -> Table:
    keys = dict.fromkeys(key for own in values for key in own)
    rows = [(key, *(own.get(key, "") for own in values)) for key in keys]
    return Table(title, ("", *(entry.label for entry in entries)), rows)


def published_table(entries: Sequence[Entry]) -> Table:
    rows: dict[tuple[str, ...], None] = {}
    for entry in entries:
        if entry.first.config is None:
            continue
        platform = entry.first.config.platform
        named = platform.get("name", ""), platform.get("device_name", "")
        for time in published_times(entry.score.benchmark, *named):
            caveats = f"{time.differs} {_own_caveat(entry, time)}".strip() or "Nothing."
            rows[time.hardware, f"{time.minutes:,} min", time.source, caveats] = None
    columns = ("GPUs", "Time", "Source", "What differs")
    return Table("Published MLPerf times", columns, list(rows), CITATION)


def _own_caveat(entry: Entry, time: PublishedTime) -> str:
    caveats = []
    if entry.results and entry.results[0].device_count != time.gpus:
        caveats.append(
            f"That had {counted(time.gpus, 'GPU')}, not {entry.results[0].device_count}."
        )
    if entry.score.division != "closed":
        caveats.append("This run is not in the closed division, so it cannot be compared.")
    return " ".join(caveats)


def rank_rates(entry: Entry) -> list[float]:
    per_run = [
        [rank.get("forward_samples_per_s") or 0 for rank in own.ranks] for own in entry.results
    ]
    return [statistics.fmean(rates) for rates in zip(*filter(None, per_run), strict=False)]


_TELEMETRY = {
    "utilization": ("GPU utilisation", "%"),
    "power_w": ("GPU power", "W"),
    "temperature_c": ("GPU temperature", "°C"),
}
_PNG = b"\x89PNG\r\n\x1a\n"


def run_sections(runs: Sequence[Run], pool: bool) -> list[Section]:
    given = {run: place for place, run in enumerate(runs)}
    scores = sorted(
        score_runs(runs, pool), key=lambda score: min(map(given.__getitem__, score.runs))
    )
    benchmarks = dict.fromkeys(score.benchmark for score in scores)
    return [_section([own for own in scores if own.benchmark == name]) for name in benchmarks]


def _section(scores: list[Score]) -> Section:
    counts = Counter(score.system for score in scores)
    entries = [
        Entry(score.system + f" #{number}" * (counts[score.system] > 1), score)
        for number, score in enumerate(scores, start=1)
    ]
    comparison = filled(
        comparison_table(entries),
        side_by_side("Settings that differ", entries, [own.differs for own in scores]),
    )
    return Section(
        benchmark=scores[0].benchmark,
        cards=[_card(entry) for entry in entries],
        comparison=comparison if len(entries) > 1 else [],
        draw=lambda: _charts(entries),
        details=filled(
            runs_table(entries),
            published_table(entries),
            *(table for entry in entries for table in _extras(entry.first)[0]),
            side_by_side("System", entries, [entry.system for entry in entries]),
        ),
        appendix=filled(
            side_by_side("Configuration", entries, [entry.settings for entry in entries]),
            commands_table(entries),
        ),
        csv_rows=[_csv_row(score, run) for score in scores for run in score.runs],
    )


def _card(entry: Entry) -> Card:
    is_good = bool(entry.score.minutes) and not entry.has_lowered_target
    return Card(entry.label, *verdict(entry), is_good)


def _csv_row(score: Score, run: Run) -> dict[str, object]:
    return (run.result.model_dump() if run.result else {}) | {
        "benchmark": score.benchmark,
        "system": score.system,
        "run": str(run.path),
        "status": run.flaw or "success",
        "dropped": run in score.dropped,
        "minutes": run.minutes,
        "score_minutes": score.minutes,
        "valid": not score.problems,
        "seed": run.log.value("seed"),
        "not_valid_because": "; ".join(score.problems),
        "not_submittable_because": "; ".join(departure.sentence for departure in run.departures),
    }


def _extras(run: Run) -> tuple[list[Table], list[Chart]]:
    path = RunFolder(run.path).appendix
    if not (run.is_own and path.exists()):
        return [], []
    contents, pictures = read_json(path), []
    for title, name in contents.get("pictures", {}).items():
        picture = read_bytes(run.path / Path(name).name, 16 * MEBIBYTE)
        if picture.startswith(_PNG):
            pictures.append(
                Chart(title, f"data:image/png;base64,{base64.b64encode(picture).decode()}")
            )
    return [Table(**table) for table in contents.get("tables", [])], pictures


def _charts(entries: list[Entry]) -> list[Chart]:
    curves = [(entry.label, series_of(run)) for entry in entries for run in entry.score.runs]
    drawn, unit = [], entries[0].unit
    for metric in dict.fromkeys(name for _, own in curves for name in own.quality):
        lines = [Line(label, own.quality.get(metric, [])) for label, own in curves]
        target = next((own.targets[metric] for _, own in curves if metric in own.targets), None)
        drawn += charts.line_chart(f"Quality: {metric}", metric, lines, target)
    drawn += charts.line_chart(
        "Training loss", "loss", [Line(label, own.loss) for label, own in curves]
    )
    rates = [Line(label, own.rate) for label, own in curves]
    drawn += charts.line_chart("Throughput", f"{unit}, total", rates, from_zero=True)
    phases = [
        (f"{entry.label}, {run.path.name}", run.result.phases_s)
        for entry in entries
        for run in entry.score.runs
        if run.result and run.result.wall_s
    ]
    drawn += charts.phase_chart("Where the time went", phases)
    by_rank = {entry.label: own for entry in entries if (own := rank_rates(entry))}
    drawn += charts.rank_chart(
        "Each rank's own speed, in the forward pass", f"{unit}, per device", by_rank
    )
    for quantity, (title, quantity_unit) in _TELEMETRY.items():
        lines = [
            Line(label if len(entries) > 1 else f"rank {rank}", points)
            for label, own in curves
            for rank, points in own.telemetry.get(quantity, {}).items()
        ]
        drawn += charts.line_chart(title, quantity_unit, lines, from_zero=True)
    return drawn + [picture for entry in entries for picture in _extras(entry.first)[1]]
