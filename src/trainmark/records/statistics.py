"""The judgements on throughputs: scaling efficiency, stragglers, slowdown, and change over time."""

import math
import statistics
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from trainmark.records.likeness import differences

Key = TypeVar("Key", bound=Hashable)
#: Unless the user sets a tolerance, a straggler or a slowdown must fall short by this fraction.
DEFAULT_TOLERANCE = 0.15
#: A slowdown is judged on medians of this many repeats in a row, so that one hiccup is none.
SLOWDOWN_WINDOW = 3
#: One measurement shows nothing of how the next would differ, so at least this is assumed.
_ASSUMED_SPREAD = 0.015
_CONFIDENCE = 0.95

Change = Literal["same", "faster", "slower", "inconclusive"]
Side = Literal["old", "new", "both"]
MISSING = "missing"
DIFFERENT_WORK = "different work"


def scaling_efficiency(speed_up: float, devices: int, base_devices: int) -> float:
    """Return what fraction of a linear speed-up was reached from `base_devices` to `devices`."""
    return speed_up * base_devices / devices


def ratios_to_peers(throughputs: Mapping[Key, float]) -> dict[Key, float]:
    """Divide each throughput by the median one. Of two, the faster counts as the median."""
    median = statistics.median_high(throughputs.values())
    return {key: value / median if median else 1.0 for key, value in throughputs.items()}


def is_straggler(ratio_to_peers: float, tolerance: float = DEFAULT_TOLERANCE) -> bool:
    """Say whether a rank, GPU or node falls short of its peers by more than `tolerance`."""
    return ratio_to_peers < 1 - tolerance


def find_stragglers(
    throughputs: Mapping[Key, float], tolerance: float = DEFAULT_TOLERANCE
) -> dict[Key, float]:
    """Return each straggler's ratio to its peers, from throughputs measured side by side."""
    ratios = ratios_to_peers(throughputs)
    return {key: ratio for key, ratio in ratios.items() if is_straggler(ratio, tolerance)}


def ratios_to_start(repeats: Sequence[float]) -> list[float]:
    """Divide the median of each `SLOWDOWN_WINDOW` repeats in a row by that of the first ones."""
    starts = range(len(repeats) - SLOWDOWN_WINDOW + 1)
    medians = [statistics.median(repeats[start : start + SLOWDOWN_WINDOW]) for start in starts]
    return [median / medians[0] for median in medians]


def throughput_after_warmup(
    steps: Iterable[Mapping[str, Any]], warmup_steps: int, global_batch: int, epoch_samples: int
) -> float | None:
    """Return samples over wall time, leaving out the first steps of each epoch.

    `steps` are the training lines of `metrics.jsonl`.
    """
    step_ends_by_epoch: dict[int, list[float]] = {}
    for step in steps:
        epoch = (step["samples"] - global_batch) // epoch_samples
        step_ends_by_epoch.setdefault(epoch, []).append(step["elapsed_s"])
    timed_steps, seconds = 0, 0.0
    for step_ends in step_ends_by_epoch.values():
        # The timing starts where the warm-up's last step ends.
        if timed := step_ends[max(0, warmup_steps - 1) :]:
            timed_steps += len(timed) - 1
            seconds += timed[-1] - timed[0]
    return timed_steps * global_batch / seconds if seconds else None


def slowdown(repeats: Sequence[float]) -> float | None:
    """Return how far throughput fell below its start at worst, or `None` for too few repeats."""
    if len(repeats) < 2 * SLOWDOWN_WINDOW:
        return None
    return 1 - min(ratios_to_start(repeats))


def spread(repeats: Sequence[float]) -> float | None:
    """Return the range of the repeats over their median, or `None` for fewer than two."""
    if len(repeats) < 2:
        return None
    return (max(repeats) - min(repeats)) / statistics.median(repeats)


def relative_error(repeats: Sequence[float]) -> float:
    """Return the standard error of the repeats' mean, as a fraction of it."""
    if len(repeats) < 2:
        return _ASSUMED_SPREAD
    return statistics.stdev(map(math.log, repeats)) / math.sqrt(len(repeats))


class PooledThroughput(NamedTuple):
    """One benchmark's throughput at one size, pooled from like runs, measurements or nodes."""

    benchmark: str
    size: str
    throughput: float
    unit: str
    repeats: Sequence[float]
    traits: dict[str, str]
    #: The traits that say what was computed. Throughputs are compared only if these agree.
    work: Mapping[str, str] = {}
    #: How much the steps varied, as a fraction. It counts where there are no repeats.
    step_jitter: float = 0


class ThroughputChange(NamedTuple):
    """How one throughput has changed. The fields are the keys of a row of `compare --json`."""

    benchmark: str
    size: str
    old: float
    new: float
    unit: str
    ratio: float
    #: The range in which the true ratio lies, with 95% confidence.
    low: float
    high: float
    verdict: Change
    changed: list[str]
    #: False if one side had no repeats.
    spread_is_measured: bool


class ComparisonProblem(NamedTuple):
    """Something that failed, or that could not be compared."""

    side: Side
    benchmark: str
    size: str
    #: `missing`, `different work`, or how a run ended, such as `diverged`.
    status: str
    detail: str


def compare_throughputs(
    old: Sequence[PooledThroughput],
    new: Sequence[PooledThroughput],
    tolerance: float,
    any_size: bool = False,
) -> list[ThroughputChange]:
    """Judge each pair of throughputs that did the same work at the same size.

    With `any_size`, a benchmark that each side has only once is compared whatever its sizes.
    """
    return [
        _judge_change(before, after, tolerance)
        for before, after in _pairs(old, new, any_size)
        if before.work == after.work
    ]


def unmatched(
    old: Sequence[PooledThroughput], new: Sequence[PooledThroughput], any_size: bool = False
) -> Iterator[ComparisonProblem]:
    """Yield a problem for each throughput that `compare_throughputs` leaves out."""
    pairs = _pairs(old, new, any_size)
    for before, after in pairs:
        if changes := _describe_changes(before.work, after.work):
            detail = "; ".join(changes)
            yield ComparisonProblem("both", after.benchmark, after.size, DIFFERENT_WORK, detail)
    for lone in old:
        if not any(lone is before for before, _ in pairs):
            detail = "only the old side has it"
            yield ComparisonProblem("new", lone.benchmark, lone.size, MISSING, detail)
    for lone in new:
        if not any(lone is after for _, after in pairs):
            detail = "only the new side has it"
            yield ComparisonProblem("old", lone.benchmark, lone.size, MISSING, detail)


def _pairs(
    old: Sequence[PooledThroughput], new: Sequence[PooledThroughput], any_size: bool
) -> list[tuple[PooledThroughput, PooledThroughput]]:
    counts = Counter(pooled.benchmark for pooled in (*old, *new))

    def is_pair(before: PooledThroughput, after: PooledThroughput) -> bool:
        if before.benchmark != after.benchmark or before.unit != after.unit:
            return False
        is_once_on_each_side = counts[before.benchmark] == 2
        return before.size == after.size or (any_size and is_once_on_each_side)

    return [(before, after) for before in old for after in new if is_pair(before, after)]


def _describe_changes(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    return [
        f"{key}: {old.get(key, 'none')} -> {new.get(key, 'none')}"
        for key in differences([old, new])
    ]


def _judge_change(
    old: PooledThroughput, new: PooledThroughput, tolerance: float
) -> ThroughputChange:
    ratio = new.throughput / old.throughput
    margin = _welch_margin(old, new)
    low, high = ratio * math.exp(-margin), ratio * math.exp(margin)
    verdict: Change = "inconclusive"
    if ratio < 1 - tolerance and high < 1:
        verdict = "slower"
    elif ratio > 1 + tolerance and low > 1:
        verdict = "faster"
    elif abs(ratio - 1) <= tolerance and low >= 1 - 2 * tolerance:
        verdict = "same"
    return ThroughputChange(
        benchmark=new.benchmark,
        size=new.size,
        old=old.throughput,
        new=new.throughput,
        unit=new.unit,
        ratio=ratio,
        low=low,
        high=high,
        verdict=verdict,
        changed=_describe_changes(old.traits, new.traits),
        spread_is_measured=len(old.repeats) > 1 and len(new.repeats) > 1,
    )


def _welch_margin(*sides: PooledThroughput) -> float:
    """Return half the width of Welch's interval for the logarithm of the ratio."""
    # Every command loads this module, and SciPy would add a third of a second to its start.
    from scipy import special

    variance = 0.0
    satterthwaite_sum = 0.0
    for side in sides:
        if len(side.repeats) > 1:
            side_variance = relative_error(side.repeats) ** 2
            satterthwaite_sum += side_variance**2 / (len(side.repeats) - 1)
        else:
            side_variance = max(_ASSUMED_SPREAD, side.step_jitter) ** 2
        variance += side_variance
    degrees_of_freedom = variance**2 / satterthwaite_sum if satterthwaite_sum else math.inf
    return float(special.stdtrit(degrees_of_freedom, (1 + _CONFIDENCE) / 2)) * math.sqrt(variance)
