"""What `doctor` reports. Imports no torch."""

import statistics
from collections.abc import Mapping
from typing import NamedTuple

from trainmark.records.statistics import find_stragglers


class Finding(NamedTuple):
    check: str
    #: `ok`, `warning` or `failed`.
    status: str
    where: str
    detail: str
    fix: str = ""
    #: What was measured, for each rank or node, in `unit`.
    values: Mapping[str, float] | None = None
    unit: str = ""


def laggards(check: str, rates: Mapping[str, float], unit: str, fix: str) -> list[Finding]:
    """A slow member is a warning, not a failure: a run on it is slow, but its time is true."""
    usual = statistics.median_high(rates.values())
    stragglers = find_stragglers(rates)
    slow = [
        Finding(
            check, "warning", name, f"slow: {rate:.3g} {unit}, where others reach {usual:.3g}", fix
        )
        for name, rate in rates.items()
        if name in stragglers
    ]
    span = f"{min(rates.values()):.3g} to {max(rates.values()):.3g} {unit}"
    first, *others = slow or [Finding(check, "ok", "all", span)]
    return [first._replace(values=rates, unit=unit), *others]
