"""Writes an acceptance's files: for people, spreadsheets, CI servers and Prometheus."""

import io
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, get_args

from junitparser import Error, Failure, JUnitXml, Skipped, TestCase, TestSuite
from prometheus_client import CollectorRegistry, Gauge, generate_latest

from trainmark.accept import tables
from trainmark.accept.evidence import ALL_REDUCE, efficiency_of
from trainmark.errors import InputError
from trainmark.files import make_folder
from trainmark.records.acceptance import ACCEPTANCE_FILE, Acceptance, CheckResult, Figure, Status
from trainmark.records.reader import read_acceptance
from trainmark.report.charts import Chart, Line, line_chart, size_chart
from trainmark.report.formats import csv_text, filled, html_page, write_text
from trainmark.report.pages import report_target

REPORT_FILE = "report.html"
#: All that is written beside `accept.json`.
SUMMARY_FILES = (REPORT_FILE, "checks.csv", "inventory.csv", "junit.xml", "metrics.prom")
_CHECK_COLUMNS = ("name", "status", "hosts", "device", "value", "unit", "ratio", "cause", "detail")
_DEVICE_COLUMNS = ("host", "index", "name", "serial", "pci_address", "firmware", "driver")
_JUNIT_RESULTS = {"failed": Failure, "inconclusive": Error, "not checked": Skipped}
#: The map's shades, marks and meanings, from the worst to the best. Marks survive a printer
#: without colour.
_MAP_KEY = (
    ("failed", "X", "failed"),
    ("inconclusive", "?", "inconclusive"),
    ("warning", "!", "warning"),
    ("behind", "-", "behind by over half the tolerance"),
    ("passed", "", "passed"),
    ("unmeasured", ".", "not compared"),
)
_MARKS = {shade: mark for shade, mark, _ in _MAP_KEY}
#: With up to this many devices, each box of the map has room for its ratio.
_ROOMY_UP_TO = 128
_LONGEST_NAME = 24


def write_acceptance(acceptance: Acceptance, out: Path) -> None:
    """Write `accept.json` and all summaries into the folder `out`."""
    write_text(out / REPORT_FILE, acceptance_page(acceptance))
    checks = (vars(check) | {"hosts": " ".join(check.hosts)} for check in acceptance.checks)
    write_text(out / "checks.csv", csv_text(_CHECK_COLUMNS, checks))
    devices = (
        vars(device) | {"host": host, "driver": node.versions.get("driver")}
        for host, node in acceptance.nodes.items()
        for device in node.devices
    )
    write_text(out / "inventory.csv", csv_text(_DEVICE_COLUMNS, devices))
    write_text(out / "junit.xml", _junit(acceptance))
    write_text(out / "metrics.prom", _prometheus(acceptance))
    # It comes last, as it marks the acceptance as ended.
    write_text(out / ACCEPTANCE_FILE, acceptance.model_dump_json())


def rewrite_page(paths: Sequence[Path], out: Path) -> Path:
    """Write the page of a stored acceptance again, as `trainmark report` does."""
    out, suffix = report_target(out)
    if len(paths) > 1 or suffix != ".html":
        raise InputError(
            "An acceptance has an HTML page to itself. Name it alone, or use `trainmark compare`."
        )
    page = acceptance_page(read_acceptance(paths[0]))
    make_folder(out.parent)
    write_text(out, page)
    return out


def acceptance_page(acceptance: Acceptance) -> str:
    """Return the text of `report.html`."""
    is_roomy = sum(len(node.devices) for node in acceptance.nodes.values()) <= _ROOMY_UP_TO
    return html_page(
        "acceptance.html",
        package="trainmark.accept",
        verdict=acceptance.verdict,
        is_rehearsal=bool(acceptance.rehearsal_because),
        headline=tables.headline(acceptance),
        sentences=tables.sentences(acceptance),
        exclude=acceptance.exclude,
        findings=filled(
            tables.promises_table(acceptance),
            tables.suspects_table(acceptance),
            tables.remarks_table(acceptance),
        ),
        key=_MAP_KEY,
        node_map=_node_map(acceptance, shows_ratios=is_roomy),
        is_roomy=is_roomy,
        name_length=min(_LONGEST_NAME, max(map(len, acceptance.hosts), default=1)),
        charts=_scaling_chart(acceptance)
        + _bandwidth_chart(acceptance)
        + _burn_in_chart(acceptance),
        details=filled(tables.throughput_table(acceptance), tables.inventory_table(acceptance)),
        appendix=[tables.settings_table(acceptance), tables.checks_table(acceptance)],
    )


class _Box(NamedTuple):
    """One device on the map."""

    shade: str
    text: str
    title: str


def _node_map(acceptance: Acceptance, shows_ratios: bool) -> dict[str, list[_Box]]:
    """Sum up each device's checks in one box, with a row of boxes for each host."""
    by_place: dict[tuple[str, int | None], list[CheckResult]] = defaultdict(list)
    for check in acceptance.checks:
        for host in check.hosts:
            by_place[host, check.device].append(check)
    # A node's failure is left off its other devices where one device explains it.
    suspected_whole = {suspect.host for suspect in acceptance.suspects if suspect.device is None}
    explained = {suspect.host for suspect in acceptance.suspects} - suspected_whole
    width = max((len(node.devices) for node in acceptance.nodes.values()), default=1)
    rows = {}
    for host in acceptance.hosts:
        of_node = [] if host in explained else by_place[host, None]
        rows[host] = [
            _box(index, by_place[host, index], of_node, acceptance.tolerance, shows_ratios)
            for index in range(width)
        ]
    return rows


def _box(
    index: int,
    of_device: list[CheckResult],
    of_node: list[CheckResult],
    tolerance: float,
    shows_ratio: bool,
) -> _Box:
    ratio = _lowest_ratio(of_device) or _lowest_ratio(of_node)
    percent = "" if ratio is None else f"{ratio:.0%}"
    title = f"device {index} {percent}".strip()
    if worst := _worst_result(of_device + of_node):
        shade: str = worst.status
        title += f", {worst.status}: {worst.name}"
    elif ratio is None:
        shade = "unmeasured"
    else:
        shade = "behind" if ratio < 1 - tolerance / 2 else "passed"
    return _Box(shade, _MARKS[shade] + (percent if shows_ratio else ""), title)


def _lowest_ratio(checks: list[CheckResult]) -> float | None:
    return min((check.ratio for check in checks if check.ratio), default=None)


def _worst_result(checks: list[CheckResult]) -> CheckResult | None:
    for status in ("failed", "inconclusive", "warning"):
        for check in checks:
            if check.status == status:
                return check
    return None


def _scaling_chart(acceptance: Acceptance) -> list[Chart]:
    by_model: dict[str, list[Figure]] = defaultdict(list)
    for figure in acceptance.figures:
        if figure.benchmark != ALL_REDUCE:
            by_model[f"{figure.benchmark}: {figure.settings.get('model')}"].append(figure)
    lines = []
    for label, sizes in by_model.items():
        line = Line(
            label, [(size.device_count, 100 * efficiency_of(size, sizes[0])) for size in sizes]
        )
        lines.append(line)
    unit = "efficiency against the smallest size, %"
    return size_chart("Scaling", "devices", unit, lines, "{:,.0f}".format)


def _bandwidth_chart(acceptance: Acceptance) -> list[Chart]:
    """Draw the all-reduce of the two smallest groups of devices, and of the largest."""
    figures = [figure for figure in acceptance.figures if figure.bandwidths]
    del figures[2:-1]
    lines = [Line(figure.size, sorted(figure.bandwidths.items())) for figure in figures]
    return size_chart("All-reduce", "message in bytes", "bus GB/s", lines, _with_binary_prefix)


def _with_binary_prefix(size: float) -> str:
    prefixes = ("", "Ki", "Mi", "Gi")
    power = min(len(prefixes) - 1, (int(size).bit_length() - 1) // 10)
    return f"{size / 1024**power:g}{prefixes[power]}"


def _burn_in_chart(acceptance: Acceptance) -> list[Chart]:
    line = Line("", [(seconds, 100 * ratio) for seconds, ratio in acceptance.soak])
    return line_chart("Burn-in", "slowest node, % of its first throughput", [line], from_zero=True)


def _junit(acceptance: Acceptance) -> str:
    cases_by_check = defaultdict(list)
    for check in acceptance.checks:
        cases_by_check[check.name].append(_test_case(check))
    document = JUnitXml("trainmark accept")
    for name, cases in cases_by_check.items():
        suite = TestSuite(_printable(name))
        suite.add_testcases(cases)
        document.append(suite)
    document.update_statistics()
    buffer = io.BytesIO()
    document.write(buffer)
    return buffer.getvalue().decode()


def _test_case(check: CheckResult) -> TestCase:
    case = TestCase(_printable(check.where), _printable(check.name))
    detail = _printable(check.detail)
    if result := _JUNIT_RESULTS.get(check.status):
        case.result = [result(detail, check.status)]
    elif check.status == "warning":
        case.system_out = f"warning: {detail}"
    return case


def _printable(text: str) -> str:
    """Blank out a terminal's control codes, which a library's message may have but XML cannot."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else " " for character in text)


def _prometheus(acceptance: Acceptance) -> str:
    registry = CollectorRegistry()

    def gauge(name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"trainmark_accept_{name}", meaning, labels, registry=registry)

    gauge("passed", "1 if the verdict is pass").set(1 if acceptance.verdict == "pass" else 0)
    gauge("end_time_seconds", "When it ended, in Unix time").set(acceptance.ended_ms / 1000)
    tally = gauge("checks", "Checks", "status")
    counts = Counter(check.status for check in acceptance.checks)
    for status in get_args(Status):
        tally.labels(status).set(counts[status])
    suspects = gauge("suspect", "1 for each suspect", "host", "device", "cause")
    for suspect in acceptance.suspects:
        suspects.labels(suspect.host, _label(suspect.device), suspect.cause).set(1)
    ratio = gauge("ratio", "A figure over its peers' or its promise", "check", "host", "device")
    for check in acceptance.checks:
        if check.ratio is not None:
            ratio.labels(check.name, ",".join(check.hosts), _label(check.device)).set(check.ratio)
    throughput = gauge("rate", "The median total throughput", "work", "devices", "unit")
    efficiency = gauge("scaling_efficiency", "Against one node or device", "work", "devices")
    for figure in acceptance.figures:
        throughput.labels(figure.benchmark, figure.device_count, figure.unit).set(figure.rate)
        if figure.scaling_efficiency is not None:
            efficiency.labels(figure.benchmark, figure.device_count).set(figure.scaling_efficiency)
    return generate_latest(registry).decode()


def _label(device: int | None) -> str:
    return "" if device is None else str(device)
