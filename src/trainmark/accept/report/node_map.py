"""Sums up each device's checks in one box of the report's map."""

from collections import defaultdict
from typing import NamedTuple

from trainmark.records.acceptance import Acceptance, CheckResult

#: Shade, mark and meaning, from the worst to the best. Marks survive a black-and-white printer.
KEY = (
    ("failed", "X", "failed"),
    ("inconclusive", "?", "inconclusive"),
    ("warning", "!", "warning"),
    ("behind", "-", "behind by over half the tolerance"),
    ("passed", "", "passed"),
    ("unmeasured", ".", "not compared"),
)
_MARKS = {shade: mark for shade, mark, _ in KEY}
_ROOMY_UP_TO = 128


class Cell(NamedTuple):
    shade: str
    text: str
    title: str


def is_roomy(acceptance: Acceptance) -> bool:
    """Whether each box has room for its figure."""
    return sum(len(node.devices) for node in acceptance.nodes.values()) <= _ROOMY_UP_TO


def node_map(acceptance: Acceptance) -> dict[str, list[Cell]]:
    checks: dict[tuple[str, int | None], list[CheckResult]] = defaultdict(list)
    for check in acceptance.checks:
        for host in check.hosts:
            checks[host, check.device].append(check)
    width = max((len(node.devices) for node in acceptance.nodes.values()), default=1)
    # A node's own failure is left off its other devices where one device explains it.
    as_a_whole = {own.host for own in acceptance.suspects if own.device is None}
    explained = {own.host for own in acceptance.suspects} - as_a_whole
    shows_ratio, rows = is_roomy(acceptance), {}
    for host in acceptance.hosts:
        shared = [] if host in explained else checks[host, None]
        rows[host] = [
            _cell(index, checks[host, index], shared, acceptance.tolerance, shows_ratio)
            for index in range(width)
        ]
    return rows


def _cell(
    index: int,
    own: list[CheckResult],
    shared: list[CheckResult],
    tolerance: float,
    shows_ratio: bool,
) -> Cell:
    ratios = [each.ratio for each in own if each.ratio] or [
        each.ratio for each in shared if each.ratio
    ]
    ratio, checks = min(ratios, default=None), [*own, *shared]
    for status in ("failed", "inconclusive", "warning"):
        if names := [each.name for each in checks if each.status == status]:
            shade, remark = status, f", {status}: {names[0]}"
            break
    else:
        shade = (
            "unmeasured" if ratio is None else "behind" if ratio < 1 - tolerance / 2 else "passed"
        )
        remark = ""
    share = "" if ratio is None else f"{ratio:.0%}"
    text = _MARKS[shade] + (share if shows_ratio else "")
    return Cell(shade, text, f"device {index} {share}".strip() + remark)
