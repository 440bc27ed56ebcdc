"""Writes an acceptance's files: for people, spreadsheets, CI servers and Prometheus."""

import io
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from junitparser import Error, Failure, JUnitXml, Skipped, TestCase, TestSuite
from prometheus_client import CollectorRegistry, Gauge, generate_latest

from trainmark.accept.report.page import acceptance_page
from trainmark.errors import InputError
from trainmark.files import make_folder
from trainmark.records.acceptance import (
    ACCEPTANCE_FILE,
    Acceptance,
    CheckResult,
    Status,
    read_acceptance,
)
from trainmark.report.formats import csv_text, write_text
from trainmark.report.pages import report_target

REPORT_FILE = "report.html"
#: All that is written beside `accept.json`.
SUMMARY_FILES = (REPORT_FILE, "checks.csv", "inventory.csv", "junit.xml", "metrics.prom")
_CHECK_COLUMNS = ("name", "status", "hosts", "device", "value", "unit", "ratio", "cause", "detail")
_DEVICE_COLUMNS = ("host", "index", "name", "serial", "pci_address", "firmware", "driver")
_JUNIT_RESULTS = {"failed": Failure, "inconclusive": Error, "not checked": Skipped}


def write_acceptance(acceptance: Acceptance, out: Path) -> None:
    write_text(out / REPORT_FILE, acceptance_page(acceptance))
    checks = (vars(own) | {"hosts": " ".join(own.hosts)} for own in acceptance.checks)
    write_text(out / "checks.csv", csv_text(_CHECK_COLUMNS, checks))
    devices = (
        vars(device) | {"host": host, "driver": node.versions.get("driver")}
        for host, node in acceptance.nodes.items()
        for device in node.devices
    )
    write_text(out / "inventory.csv", csv_text(_DEVICE_COLUMNS, devices))
    write_text(out / "junit.xml", _junit(acceptance))
    write_text(out / "metrics.prom", _prometheus(acceptance))
    # Last, as it marks the acceptance as ended.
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


def _junit(acceptance: Acceptance) -> str:
    cases = defaultdict(list)
    for check in acceptance.checks:
        cases[check.name].append(_test_case(check))
    document = JUnitXml("trainmark accept")
    for name, own in cases.items():
        suite = TestSuite(_printable(name))
        suite.add_testcases(own)
        document.append(suite)
    document.update_statistics()
    buffer = io.BytesIO()
    document.write(buffer)
    return buffer.getvalue().decode()


def _test_case(check: CheckResult) -> TestCase:
    case, detail = (
        TestCase(_printable(check.where), _printable(check.name)),
        _printable(check.detail),
    )
    if result := _JUNIT_RESULTS.get(check.status):
        case.result = [result(detail, check.status)]
    elif check.status == "warning":
        case.system_out = f"warning: {detail}"
    return case


def _printable(text: str) -> str:
    """XML cannot hold a terminal's control codes, which a library's message may have."""
    if text.isprintable():
        return text
    return "".join(own if own.isprintable() else " " for own in text)


def _prometheus(acceptance: Acceptance) -> str:
    registry = CollectorRegistry()

    def gauge(name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"trainmark_accept_{name}", meaning, labels, registry=registry)

    gauge("passed", "1 if the verdict is pass").set(acceptance.verdict == "pass")
    gauge("end_time_seconds", "When it ended, in Unix time").set(acceptance.ended_ms / 1000)
    tally, counts = (
        gauge("checks", "Checks", "status"),
        Counter(own.status for own in acceptance.checks),
    )
    for status in get_args(Status):
        tally.labels(status).set(counts[status])
    suspect = gauge("suspect", "1 for each suspect", "host", "device", "cause")
    for own in acceptance.suspects:
        suspect.labels(own.host, _index(own.device), own.cause).set(1)
    ratio = gauge("ratio", "A figure over its peers' or its promise", "check", "host", "device")
    for check in acceptance.checks:
        if check.ratio is not None:
            ratio.labels(check.name, ",".join(check.hosts), _index(check.device)).set(check.ratio)
    rate = gauge("rate", "The median member's total rate", "work", "devices", "unit")
    efficiency = gauge("scaling_efficiency", "Against one node or device", "work", "devices")
    for figure in acceptance.figures:
        rate.labels(figure.benchmark, figure.device_count, figure.unit).set(figure.rate)
        if figure.scaling_efficiency is not None:
            efficiency.labels(figure.benchmark, figure.device_count).set(figure.scaling_efficiency)
    return generate_latest(registry).decode()


def _index(device: int | None) -> str:
    return "" if device is None else str(device)
