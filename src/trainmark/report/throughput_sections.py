"""The report's sections for `throughput` results."""

import shlex
from collections.abc import Sequence

from trainmark.records.likeness import differences
from trainmark.records.measurement import Measurement, size_of
from trainmark.report import charts
from trainmark.report.charts import Chart, Line
from trainmark.report.formats import Card, Section, Table, filled
from trainmark.wording import describe_tokens, format_moment, format_rate


def throughput_sections(results: Sequence[Measurement]) -> list[Section]:
    benchmarks = dict.fromkeys(own.benchmark for own in results)
    return [_section([own for own in results if own.benchmark == name]) for name in benchmarks]


def _section(results: list[Measurement]) -> Section:
    labels = [f"#{number}" for number in range(1, len(results) + 1)]
    traits = [own.traits for own in results]

    def side_by_side(title: str, keys: Sequence[str]) -> Table:
        rows = [(key, *(own.get(key, "") for own in traits)) for key in keys]
        return Table(title, ("", *labels), rows)

    commands = [
        (label, shlex.join(own.command)) for label, own in zip(labels, results, strict=True)
    ]
    return Section(
        benchmark=f"{results[0].benchmark} throughput",
        cards=[_card(max(results, key=lambda own: own.samples_per_s), len(results))],
        comparison=[_rates_table(labels, results)],
        draw=lambda: _charts(labels, results),
        details=filled(side_by_side("What differs", list(differences(traits)))),
        appendix=[
            side_by_side("Settings", list(dict.fromkeys(key for own in traits for key in own))),
            Table("Commands", ("", "Command"), commands),
        ],
        csv_rows=[
            own.model_dump() | {"system": own.device_name, "run": f"throughput {label}"}
            for label, own in zip(labels, results, strict=True)
        ],
    )


def _card(best: Measurement, count: int) -> Card:
    sentences = [f"This is the fastest of {count} measurements."] if count > 1 else []
    if tokens := describe_tokens(best.tokens_per_s, best.tokens_per_s_per_device):
        sentences.append(f"That is {tokens}.")
    sentences.append("A rate is not a time to train, and not an MLPerf result.")
    if best.started_ms:
        sentences.append(f"It began at {format_moment(best.started_ms)} on {best.traits['hosts']}.")
    headline = f"{format_rate(best.samples_per_s)} {best.sample_unit}/s in total"
    return Card(f"{best.device_count} x {best.device_name}", headline, sentences, True)


def _efficiency(result: Measurement, results: Sequence[Measurement]) -> float | None:
    """Against the fewest devices that did the same work."""
    keys = ("model", "device_name", "batch_size", "accumulation", "precision", "loader", "settings")
    alike = [
        own for own in results if all(getattr(own, key) == getattr(result, key) for key in keys)
    ]
    fewest = min(alike, key=lambda own: own.device_count)
    if fewest.device_count == result.device_count:
        return None
    return result.efficiency_against(fewest)


def _rates_table(labels: list[str], results: list[Measurement]) -> Table:
    rows = []
    for label, own in zip(labels, results, strict=True):
        rates = map(format_rate, (own.samples_per_s, own.samples_per_s / own.device_count))
        shares = (own.spread, own.slowdown, own.share_of_peak, _efficiency(own, results))
        percents = ("" if share is None else f"{share:.1%}" for share in shares)
        rows.append((label, size_of(own), *rates, *percents))
    columns = ("", "Devices x batch", f"Total {results[0].sample_unit}/s", "Per device", "Spread")
    return Table("Rates", (*columns, "Slowdown", "Of peak", "Scaling efficiency"), rows)


def _charts(labels: list[str], results: list[Measurement]) -> list[Chart]:
    unit = f"{results[0].sample_unit}/s, total"
    over_time = [
        Line(label, list(zip(own.repeat_ends_s, own.repeat_samples_per_s, strict=False)))
        for label, own in zip(labels, results, strict=True)
        if len(own.repeat_ends_s) > 1
    ]
    by_setting: dict[str, list[tuple[float, float]]] = {}
    for own in sorted(results, key=lambda own: own.device_count):
        setting = f"{own.model}, {own.batch_size} in {own.precision}, {own.device_name}"
        by_setting.setdefault(setting, []).append((own.device_count, own.samples_per_s))
    growing = [Line(name, own) for name, own in by_setting.items() if own[0][0] < own[-1][0]]
    return [
        *charts.size_chart("Scaling", "devices", unit, growing, "{:.0f}".format),
        *charts.line_chart("Each repeat's rate", unit, over_time, from_zero=True),
    ]
