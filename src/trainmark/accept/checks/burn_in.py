"""Checks that each node keeps its rate under a long load, and gets no new error."""

import statistics
from collections.abc import Iterator

from trainmark.accept.evidence import Evidence, Measurement, Member, NewError
from trainmark.accept.verdicts import Finding
from trainmark.records.acceptance import CheckResult
from trainmark.wording import format_duration, format_moment

#: A rate is the median of this many repeats in a row, so that one hiccup is no slowdown.
_WINDOW = 3
_CURVE_POINTS = 300
#: The time in milliseconds, and the rate over the first one.
Curve = list[tuple[int, float]]


def soak_checks(evidence: Evidence, tolerance: float) -> Iterator[CheckResult]:
    for member, parts in _by_node(evidence).items():
        curve = _curve(parts)
        lowest = min((share for _, share in curve), default=None)
        yield _steadiness(parts, curve, tolerance).on("soak", member, ratio=lowest)
        firsts: dict[int | None, NewError] = {}
        for error in (own for part in parts for own in part.new_errors):
            firsts.setdefault(error.device, error)
        for device, error in firsts.items():
            detail = f"{error.what} at {format_moment(error.time_ms)}"
            finding = Finding("failed", detail, "link" if device is None else "memory")
            yield finding.on("new errors in the soak", Member(member.hosts, device))


def _by_node(evidence: Evidence) -> dict[Member, list[Measurement]]:
    return next((evidence.by_member("soak", work) for work in evidence.works("soak")), {})


def _curve(parts: list[Measurement]) -> Curve:
    rates = [rate for part in parts for rate in part.rates]
    times = [time for part in parts for time in part.rate_times_ms]
    starts = range(len(rates) - _WINDOW + 1)
    medians = [statistics.median(rates[start : start + _WINDOW]) for start in starts]
    return [(times[start + _WINDOW // 2], medians[start] / medians[0]) for start in starts]


def _steadiness(parts: list[Measurement], curve: Curve, tolerance: float) -> Finding:
    if failed := next((part for part in parts if part.failure), None):
        return Finding("failed", f"at {format_moment(failed.ended_ms)}: {failed.failure}", "host")
    if len(curve) <= _WINDOW:
        return Finding("inconclusive", "too few steps fit in the time; soak for longer")
    lowest = min(share for _, share in curve)
    began_ms = next((time for time, share in curve if share < 1 - tolerance), None)
    if began_ms is None:
        return Finding("passed", f"never below {lowest:.0%} of its first rate")
    after = format_duration((began_ms - parts[0].rate_times_ms[0]) / 1000)
    detail = f"it slowed at {format_moment(began_ms)}, after {after}, to {lowest:.0%} at worst"
    reasons = {own for part in parts for each in part.readings for own in each.throttled_by}
    if any("thermal" in reason for reason in reasons):
        return Finding("failed", f"{detail}, and reached its temperature limit", "temperature")
    return Finding("failed", detail, "power" if "power brake" in reasons else "host")


def lowest_curve(evidence: Evidence) -> list[tuple[float, float]]:
    """Seconds since the start, and the lowest share of any node around then."""
    points = sorted(point for parts in _by_node(evidence).values() for point in _curve(parts))
    size = len(points) // _CURVE_POINTS + 1
    groups = (points[first : first + size] for first in range(0, len(points), size))
    return [((own[0][0] - points[0][0]) / 1000, min(share for _, share in own)) for own in groups]
