"""The report's sections for runs."""

import base64
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from trainmark.files import MEBIBYTE, read_bytes, read_json
from trainmark.records.run_folder import RunFolder
from trainmark.report import charts, tables
from trainmark.report.charts import Chart, Line
from trainmark.report.formats import Table
from trainmark.report.runs import Run
from trainmark.report.scores import Score, score_runs
from trainmark.report.sections import Card, Section, filled
from trainmark.report.series import series_of
from trainmark.report.tables import Entry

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
        tables.comparison_table(entries),
        tables.side_by_side("Settings that differ", entries, [own.differs for own in scores]),
    )
    return Section(
        benchmark=scores[0].benchmark,
        cards=[_card(entry) for entry in entries],
        comparison=comparison if len(entries) > 1 else [],
        draw=lambda: _charts(entries),
        details=filled(
            tables.runs_table(entries),
            tables.published_table(entries),
            *(table for entry in entries for table in _extras(entry.first)[0]),
            tables.side_by_side("System", entries, [entry.system for entry in entries]),
        ),
        appendix=filled(
            tables.side_by_side("Configuration", entries, [entry.settings for entry in entries]),
            tables.commands_table(entries),
        ),
        csv_rows=[_csv_row(score, run) for score in scores for run in score.runs],
    )


def _card(entry: Entry) -> Card:
    is_good = bool(entry.score.minutes) and not entry.has_lowered_target
    return Card(entry.label, *tables.verdict(entry), is_good)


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
    by_rank = {entry.label: own for entry in entries if (own := tables.rank_rates(entry))}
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
