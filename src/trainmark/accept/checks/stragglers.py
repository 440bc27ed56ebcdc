"""Tells a slow member from noise, by measuring all members side by side as often as it takes."""

import math
import statistics
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeVar

from scipy import special

from trainmark.accept.evidence import sizeable

Key = TypeVar("Key", bound=Hashable)
MOST_ATTEMPTS = 5
#: The chance that noise alone makes any of the members look slower than its peers.
_FALSE_ALARM = 0.002
#: A member that is this many tolerances behind must not be missed.
_MUST_FIND = 1.6
_CLEARING_ERRORS = 3.2
#: From this many members on, their differences in one attempt give a first idea of the noise.
_CROWD = 8
#: A group sets the standard if it has this share of the members, and leads by this many
#: tolerances. Like devices differ a little, so a smaller group needs a clearer lead.
_LEADING_GROUPS = ((0.2, 1), (0.1, 2))
#: Chance gives no member a lead of this many tolerances, so all the others may be slow.
_UNEXPLAINED_LEAD = 4
_MAD_TO_DEVIATION, _ERROR_OF_MEDIAN = 1.4826, 1.2533


#: A member that is `unsure` or far `ahead` calls for another attempt, if any is left.
Verdict = Literal["fine", "slow", "unsure", "ahead"]


class Standing(NamedTuple):
    #: Its rate over the median of the best sizeable group.
    ratio: float
    verdict: Verdict
    #: The standard error of the ratio.
    noise: float


def standings(
    attempts: Sequence[Mapping[Key, Sequence[float]]], tolerance: float
) -> dict[Key, Standing]:
    """Each attempt has the rates of each member's repeats. Lone members have no standing."""
    is_last = len(attempts) >= MOST_ATTEMPTS
    attempts = [own for own in attempts if len(own) > 1]
    history = _relative_log_rates(attempts)
    if not history:
        return {}
    centres = {key: _centre(values) for key, values in history.items()}
    usual = _standard(centres.values(), tolerance)
    deviation, freedom = _noise(attempts, history)
    certain = -float(special.stdtrit(freedom, _FALSE_ALARM / len(history)))
    limit, must_find = _log_gap(tolerance), _log_gap(_MUST_FIND * tolerance)

    def judged(key: Key) -> Standing:
        gap, count = centres[key] - usual, len(history[key])
        error = deviation / math.sqrt(count)
        verdict: Verdict = "unsure"
        if is_far_ahead(math.exp(gap), tolerance):
            verdict = "ahead"
        elif gap >= limit:
            is_clear = gap - _CLEARING_ERRORS * error > must_find
            verdict = "fine" if is_clear or (is_last and 2 * error < tolerance) else "unsure"
        elif count > 1 and sorted(history[key])[count // 2] - usual < limit / 2:
            # Before the last attempt, it must be surely past the limit, and not only behind.
            is_sure = gap + certain * error < 0 and (is_last or gap + 3 * error < limit)
            verdict = "slow" if is_sure else "unsure"
        return Standing(math.exp(gap), verdict, error)

    return {key: judged(key) for key in history}


def is_far_ahead(ratio: float, tolerance: float) -> bool:
    return -math.log(ratio) < _log_gap(_UNEXPLAINED_LEAD * tolerance)


def _log_gap(shortfall: float) -> float:
    """The logarithm of a ratio that falls short of 1 by this share."""
    return math.log1p(-min(0.9, shortfall))


def _standard(centres: Collection[float], tolerance: float) -> float:
    """The median of all, unless a sizeable group is clearly faster; then that group's median."""
    standard = statistics.median_high(centres)
    for share, tolerances in _LEADING_GROUPS:
        gap, least = _log_gap(tolerances * tolerance), sizeable(len(centres), share)
        while len(leaders := [centre for centre in centres if standard - centre < gap]) >= least:
            standard = statistics.median_low(leaders)
    return standard


def _relative_log_rates(
    attempts: Sequence[Mapping[Key, Sequence[float]]],
) -> dict[Key, list[float]]:
    """Against each attempt's own median, so that what changes for all members cancels."""
    history: dict[Key, list[float]] = {}
    for attempt in attempts:
        logs = {key: math.log(statistics.median(rates)) for key, rates in attempt.items()}
        middle = statistics.median(logs.values())
        for key, value in logs.items():
            history.setdefault(key, []).append(value - middle)
    return history


def _centre(values: list[float]) -> float:
    """One disturbed attempt does not count."""
    return statistics.fmean(sorted(values)[1:-1] or values)


def _noise(
    attempts: Sequence[Mapping[Key, Sequence[float]]], history: Mapping[Key, list[float]]
) -> tuple[float, int]:
    """How far one attempt's ratio lies from the truth, and the estimate's degrees of freedom."""
    members = len(history)
    # Among few members, the median that each is measured against is noisy too.
    inflation = members / (members - 1)
    repeats = [[*map(math.log, rates)] for attempt in attempts for rates in attempt.values()]
    within = statistics.median(map(_error_of_median, repeats)) * math.sqrt(inflation)
    retried = [_variance(values) for values in history.values() if len(values) > 1]
    if retried:
        between = math.sqrt(statistics.fmean(retried)) * inflation
        return max(within, between), (members - 1) * (len(attempts) - 1)
    firsts = [abs(values[0]) for values in history.values()]
    apart = _MAD_TO_DEVIATION * statistics.median(firsts) if members >= _CROWD else 0
    return max(within, apart), members - 1


def _error_of_median(values: list[float]) -> float:
    return _ERROR_OF_MEDIAN * math.sqrt(_variance(values) / len(values))


def _variance(values: list[float]) -> float:
    """For thousands of short lists, this is ten times as fast as NumPy or `statistics`."""
    mean = sum(values) / len(values)
    return sum((value - mean) ** 2 for value in values) / max(1, len(values) - 1)
