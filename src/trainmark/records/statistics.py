"""Says whether a rate has changed by more than noise and a tolerance, and what has no match."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from scipy import special

from trainmark.records.likeness import differences

#: One measurement shows nothing of how the next would differ, so at least this is assumed.
_ASSUMED_SPREAD = 0.015
_CONFIDENCE = 0.95
Verdict = Literal["same", "faster", "slower", "inconclusive"]
Side = Literal["old", "new", "both"]
MISSING, DIFFERENT_WORK = "missing", "different work"


class Subject(NamedTuple):
    """One benchmark's rate at one size."""

    benchmark: str
    size: str
    rate: float
    unit: str
    repeats: Sequence[float]
    traits: dict[str, str]
    #: The traits that say what was computed. Rates are compared only if these agree.
    work: Mapping[str, str] = {}
    #: How much the steps varied, as a share. It counts where there are no repeats.
    unsteadiness: float = 0


class Row(NamedTuple):
    benchmark: str
    size: str
    old: float
    new: float
    unit: str
    ratio: float
    #: The range in which the true ratio lies, with 95% confidence.
    low: float
    high: float
    verdict: Verdict
    changed: list[str]
    #: False if one side had no repeats.
    spread_is_measured: bool


class Problem(NamedTuple):
    """Something that failed, or that could not be compared."""

    side: Side
    benchmark: str
    size: str
    #: `missing`, `different work`, or how a run ended, such as `diverged`.
    status: str
    detail: str


def relative_error(repeats: Sequence[float]) -> float:
    if len(repeats) < 2:
        return _ASSUMED_SPREAD
    return statistics.stdev(map(math.log, repeats)) / math.sqrt(len(repeats))


def compare_subjects(
    old: Sequence[Subject], new: Sequence[Subject], tolerance: float, any_size: bool = False
) -> list[Row]:
    """With `any_size`, a benchmark that each side has only once is compared whatever its sizes."""
    pairs = _pairs(old, new, any_size)
    return [_row(before, after, tolerance) for before, after in pairs if before.work == after.work]


def unmatched(
    old: Sequence[Subject], new: Sequence[Subject], any_size: bool = False
) -> Iterator[Problem]:
    """All that `compare_subjects` gives no row for."""
    pairs = _pairs(old, new, any_size)
    for before, after in pairs:
        if changes := _changes(before.work, after.work):
            yield Problem("both", after.benchmark, after.size, DIFFERENT_WORK, "; ".join(changes))
    for lone in (subject for subject in old if all(subject is not first for first, _ in pairs)):
        yield Problem("new", lone.benchmark, lone.size, MISSING, "only the old side has it")
    for lone in (subject for subject in new if all(subject is not last for _, last in pairs)):
        yield Problem("old", lone.benchmark, lone.size, MISSING, "only the new side has it")


def _pairs(
    old: Sequence[Subject], new: Sequence[Subject], any_size: bool
) -> list[tuple[Subject, Subject]]:
    counts = Counter(subject.benchmark for subject in (*old, *new))
    return [
        (before, after)
        for before in old
        for after in new
        if (before.benchmark, before.unit) == (after.benchmark, after.unit)
        and (before.size == after.size or (any_size and counts[before.benchmark] == 2))
    ]


def _changes(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    return [
        f"{key}: {old.get(key, 'none')} -> {new.get(key, 'none')}"
        for key in differences([old, new])
    ]


def _row(old: Subject, new: Subject, tolerance: float) -> Row:
    ratio, margin = new.rate / old.rate, _margin(old, new)
    low, high = ratio * math.exp(-margin), ratio * math.exp(margin)
    verdict: Verdict = "inconclusive"
    if ratio < 1 - tolerance and high < 1:
        verdict = "slower"
    elif ratio > 1 + tolerance and low > 1:
        verdict = "faster"
    elif abs(ratio - 1) <= tolerance and low >= 1 - 2 * tolerance:
        verdict = "same"
    is_measured = min(len(old.repeats), len(new.repeats)) > 1
    return Row(
        benchmark=new.benchmark,
        size=new.size,
        old=old.rate,
        new=new.rate,
        unit=new.unit,
        ratio=ratio,
        low=low,
        high=high,
        verdict=verdict,
        changed=_changes(old.traits, new.traits),
        spread_is_measured=is_measured,
    )


def _margin(*sides: Subject) -> float:
    """Half the width of Welch's interval for the logarithm of the ratio."""
    variance = doubt = 0.0
    for side in sides:
        if len(side.repeats) > 1:
            own = relative_error(side.repeats) ** 2
            variance, doubt = variance + own, doubt + own**2 / (len(side.repeats) - 1)
        else:
            variance += max(_ASSUMED_SPREAD, side.unsteadiness) ** 2
    freedom = variance**2 / doubt if doubt else math.inf
    return float(special.stdtrit(freedom, (1 + _CONFIDENCE) / 2)) * math.sqrt(variance)
