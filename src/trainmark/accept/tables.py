"""The tables of what an acceptance measured and surveyed, for the page and the terminal."""

import shlex
from collections import Counter, defaultdict

from trainmark.accept.figures import model_of
from trainmark.accept.findings import STATUSES, percent
from trainmark.accept.jobs import OTHER_MODEL, OWN_MODEL
from trainmark.accept.titles import FLOOR, title_of
from trainmark.accept.works import ALL_REDUCE, COMPONENT_NAMED, name_of_work
from trainmark.plan.host_lists import compress_hosts
from trainmark.records.acceptance import Acceptance, Figure
from trainmark.records.inventory import Node, Port
from trainmark.report.formats import Table
from trainmark.wording import (
    format_estimate,
    format_span,
    format_throughput,
)


def work_of(figure: Figure) -> str:
    if OTHER_MODEL in figure.settings:
        return f"{figure.benchmark} as {figure.settings['model']}"
    if OWN_MODEL in figure.settings:
        return f"{figure.benchmark} with {model_of(figure)}"
    return name_of_work(figure.benchmark)


def throughput_table(acceptance: Acceptance) -> Table:
    rows = [
        (
            work_of(figure),
            figure.size,
            f"{format_throughput(figure.rate)} {figure.unit}",
            format_throughput(figure.rate_per_device),
            format_throughput(tokens) if (tokens := figure.tokens_per_s_per_device) else "",
            format_span(figure.expected_rate) if figure.nodes == 1 else "",
            percent(figure.scaling_efficiency),
            percent(figure.communication_share),
            format_estimate([figure.forecast_minutes]) if figure.forecast_minutes else "",
        )
        for figure in acceptance.figures
        if figure.benchmark != ALL_REDUCE
    ]
    columns = (
        *("Work", "Size", "Total", "Per device", "Tokens/s per device", "Expected total"),
        *("Scaling efficiency", "Communication", "Forecast time to train"),
    )
    note = (
        "Each throughput is the median over the devices, nodes or groups of nodes of that size, on "
        "synthetic data. Scaling efficiency is against one node, and for one node against one "
        "device. Communication is the share of a step that a device alone does not need."
    )
    if any(figure.expected_rate or figure.forecast_minutes for figure in acceptance.figures):
        note += " The expected range and the forecast are estimates."
    return Table("Throughput", columns, rows, note).without_empty_columns()


def components_table(acceptance: Acceptance) -> Table:
    order = list(COMPONENT_NAMED)
    figures = [*acceptance.figures, *acceptance.components]
    figures = [figure for figure in figures if figure.benchmark in order]
    rows = [
        (
            work_of(figure),
            figure.size,
            f"{format_throughput(figure.rate)} {figure.unit}",
            format_throughput(figure.floor) if figure.floor else "",
            figure.settings.get("transport") or figure.settings.get("folder", ""),
        )
        for figure in sorted(figures, key=lambda figure: order.index(figure.benchmark))
    ]
    note = (
        "Each is the median over the devices, nodes or groups of nodes of that size. A collective "
        "has its bus bandwidth with the largest message, and the storage the sum of all nodes."
    )
    columns = ("Component", "Size", "Measured", "Floor", "Through")
    return Table("Components", columns, rows, note).without_empty_columns()


def checks_table(acceptance: Acceptance) -> Table:
    by_name: dict[str, Counter[str]] = defaultdict(Counter)
    for check in acceptance.checks:
        by_name[check.name][check.status] += 1
    # Each floor has a check at every size, which one row sums up.
    by_title: dict[str, Counter[str]] = defaultdict(Counter)
    for name, counts in by_name.items():
        title = title_of(name)
        by_title[title.rpartition(" on ")[0] if name.startswith(f"{FLOOR}: ") else title] += counts
    rows = []
    for title, counts in by_title.items():
        cells = [f"{counts[status]:,}" if counts[status] else "" for status in STATUSES]
        rows.append([title, *cells])
    return Table("All checks", ["Check", *map(str.capitalize, STATUSES)], rows)


def inventory_table(acceptance: Acceptance) -> Table:
    by_part: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for host, node in acceptance.nodes.items():
        for part, value in _parts(node).items():
            by_part[part][value].append(host)
    rows = [
        (part, value, "all" if len(hosts) == len(acceptance.hosts) else compress_hosts(hosts))
        for part, by_value in by_part.items()
        for value, hosts in by_value.items()
    ]
    note = "inventory.csv lists each device with its serial number."
    return Table("Inventory", ("Part", "What", "On nodes"), rows, note)


def _parts(node: Node) -> dict[str, str]:
    ports = Counter(map(_describe_port, node.ports))
    setup = {part: text for part, text in node.setup.items() if part != "ports"}
    return {
        "devices": str(node.kind),
        "processor": node.processor,
        "memory": f"{node.memory_gb:,.0f} GiB",
        "fabric ports": "; ".join(f"{count} x {kind}" for kind, count in ports.items()) or "none",
        **{part.replace("_", " "): text for part, text in setup.items()},
    }


def _describe_port(port: Port) -> str:
    speed = f"{port.gbit_per_s:g} Gb/s" if port.gbit_per_s else None
    return ", ".join(filter(None, (port.network, speed, (port.state or "").lower())))


def settings_table(acceptance: Acceptance) -> Table:
    by_work = {work_of(figure): figure.settings for figure in acceptance.figures}
    rows = []
    for work, settings in by_work.items():
        parts = [f"{key} {value}" for key, value in settings.items()]
        rows.append((work, ", ".join(parts)))
    rows.append(("hosts", compress_hosts(acceptance.hosts)))
    rows.append(("command", shlex.join(acceptance.command)))
    return Table("Settings", ("Of", "Value"), rows)
