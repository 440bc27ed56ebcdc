"""An acceptance's `report.html`."""

from collections.abc import Callable

from trainmark.accept import tables
from trainmark.accept.evidence import ALL_REDUCE
from trainmark.accept.report import node_map
from trainmark.records.acceptance import Acceptance, Figure
from trainmark.report import charts
from trainmark.report.charts import Chart, Line
from trainmark.report.formats import filled, html_page

_LONGEST_NAME = 24


def acceptance_page(acceptance: Acceptance) -> str:
    findings = (tables.promises_table, tables.suspects_table, tables.remarks_table)
    details = (tables.rates_table, tables.inventory_table)
    return html_page(
        "acceptance.html",
        package="trainmark.accept",
        verdict=acceptance.verdict,
        is_rehearsal=bool(acceptance.rehearsal_because),
        headline=tables.headline(acceptance),
        sentences=tables.sentences(acceptance),
        exclude=acceptance.exclude,
        findings=filled(*(make(acceptance) for make in findings)),
        key=node_map.KEY,
        node_map=node_map.node_map(acceptance),
        is_roomy=node_map.is_roomy(acceptance),
        name_length=min(_LONGEST_NAME, max(map(len, acceptance.hosts), default=1)),
        charts=_charts(acceptance),
        details=filled(*(make(acceptance) for make in details)),
        appendix=[tables.settings_table(acceptance), tables.checks_table(acceptance)],
    )


def _charts(acceptance: Acceptance) -> list[Chart]:
    def by_benchmark(value: Callable[[Figure, Figure], float]) -> list[Line]:
        """`value` gets a figure, and the smallest with the same model."""
        sizes: dict[str, list[Figure]] = {}
        for own in acceptance.figures:
            if own.benchmark != ALL_REDUCE:
                sizes.setdefault(f"{own.benchmark}: {own.settings.get('model')}", []).append(own)
        return [
            Line(label, [(each.device_count, value(each, own[0])) for each in own])
            for label, own in sizes.items()
        ]

    kept = by_benchmark(
        lambda own, base: 100 * own.rate / base.rate * base.device_count / own.device_count
    )
    reductions = [own for own in acceptance.figures if own.bandwidths]
    bandwidths = [
        Line(own.size, sorted(own.bandwidths.items()))
        for own in reductions[:2] + reductions[2:][-1:]
    ]
    soak = [Line("", [(seconds, 100 * share) for seconds, share in acceptance.soak])]
    return [
        *charts.size_chart(
            "Scaling",
            "devices",
            "each device's rate, % of that at the start",
            kept,
            "{:,.0f}".format,
        ),
        *charts.size_chart("All-reduce", "message in bytes", "bus GB/s", bandwidths, _binary),
        *charts.line_chart("Soak", "slowest node, % of its first rate", soak, from_zero=True),
    ]


def _binary(size: float) -> str:
    power = min(3, (int(size).bit_length() - 1) // 10)
    return f"{size / 1024**power:g}{('', 'Ki', 'Mi', 'Gi')[power]}"
