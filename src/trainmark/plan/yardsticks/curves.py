"""Reads the scores of MLPerf's published runs at each evaluation, and finds those of a recipe."""

import itertools
import json
import math
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from trainmark.plan.catalogue import PLATFORMS_FOLDER
from trainmark.plan.recipe import Recipe

CURVES_FILE = "gpus/curves.jsonl"
#: Positions that differ by less than this factor are one. Rounding to steps and packing move them.
SAME_POSITION = 1.04
#: Curves within this factor of a recipe always count. Those up to `_FARTHEST` make up the numbers.
_ALIKE, _FARTHEST = 1.2, 1.5
#: Fewer runs than one set say too little, and no more curves are sought once there are many.
_FEWEST_RUNS, MANY_RUNS = 5, 30
_MOMENTUM_KEYS = ("momentum", "beta_1")
#: The most by which the steps that two optimizers remember, 1 / (1 - momentum), may differ.
_MEMORY_FACTOR = 2
_PROBES_PER_INTERVAL = 8


class Scores(NamedTuple):
    """One metric of a curve's runs, at each evaluation."""

    least: list[float]
    median: list[float]
    greatest: list[float]


class PublishedCurve(NamedTuple):
    """The published runs that share a recipe, and evaluated at the same positions."""

    #: A built-in benchmark's name.
    benchmark: str
    #: The hyperparameters, under the keys of that benchmark's recipe.
    recipe: dict[str, Any]
    rounds: list[str]
    submitters: list[str]
    #: The samples trained at each evaluation.
    samples: list[int]
    #: The runs at each evaluation. They get fewer, as a run ends when it meets the target.
    runs: list[int]
    scores: dict[str, Scores]

    def has_begun(self, samples: float) -> bool:
        return self.samples[0] <= samples * SAME_POSITION

    def evaluation_at(self, samples: float) -> int | None:
        """Return the index of the evaluation that came after this many samples, if one did."""
        factors = [_factor(samples, position) for position in self.samples]
        return factors.index(min(factors)) if min(factors) <= SAME_POSITION else None

    def next_evaluation(self, samples: float) -> float:
        """Return the position of the first evaluation from here on, or else of the last."""
        return next((each for each in self.samples if each >= samples), self.samples[-1])

    def range_at(self, metric: str, samples: float) -> tuple[float, float]:
        """Return the least and the greatest score, interpolated. Past either end, it is held."""
        least, _, greatest = self.scores[metric]
        return (
            float(np.interp(samples, self.samples, least)),
            float(np.interp(samples, self.samples, greatest)),
        )

    def median_at(self, metric: str, samples: float) -> float:
        """Return the median score, interpolated. Past either end, it is held."""
        return float(np.interp(samples, self.samples, self.scores[metric].median))

    def range_between(self, metric: str, first: float, last: float) -> tuple[float, float]:
        """Return the least and the greatest score from `first` to `last` samples."""
        positions = [first, last, *(each for each in self.samples if first < each < last)]
        return widest(self.range_at(metric, each) for each in positions)

    def to_line(self) -> str:
        scores = {metric: each._asdict() for metric, each in self.scores.items()}
        return json.dumps(self._asdict() | {"scores": scores}, separators=(",", ":"))


class Match(NamedTuple):
    """The curves that speak for a recipe."""

    curves: list[PublishedCurve]
    #: The `distance` of the nearest, which is 1 if it has this very recipe.
    distance: float


@cache
def published_curves() -> tuple[PublishedCurve, ...]:
    """Return the curves that `scripts/write_published.py` has derived from MLCommons' logs."""
    text = (PLATFORMS_FOLDER / CURVES_FILE).read_text(encoding="utf-8")
    curves = []
    for values in map(json.loads, text.splitlines()):
        scores = {metric: Scores(**each) for metric, each in values["scores"].items()}
        curves.append(PublishedCurve(**values | {"scores": scores}))
    return tuple(curves)


def distance(recipe: Recipe, curve: PublishedCurve) -> float:
    """Return the greatest factor by which a curve's batch or schedule differs from the recipe's.

    The schedules are compared by the learning rate summed over all samples so far, at each of the
    curve's evaluations. That one figure covers the peak, the warm-up and the decay.
    """
    by_batch = _factor(recipe.global_batch_size, curve.recipe["global_batch_size"])
    if by_batch > _FARTHEST or not _has_optimizer(recipe, curve):
        return math.inf
    ours = _summed_learning_rates(recipe, curve.samples)
    theirs = _summed_learning_rates(recipe.replace(**curve.recipe), curve.samples)
    return max(by_batch, *map(_factor, ours, theirs))


def nearest(curves: Iterable[tuple[float, PublishedCurve]]) -> Match | None:
    """Choose, of curves and their distances, the nearest that together show how runs scatter."""
    by_distance = sorted(curves, key=lambda pair: pair[0])
    chosen: list[PublishedCurve] = []
    for factor, curve in by_distance:
        if factor > (_ALIKE if _are_many(chosen) else _FARTHEST):
            break
        chosen.append(curve)
    return Match(chosen, by_distance[0][0]) if count_runs(chosen) >= _FEWEST_RUNS else None


def count_runs(curves: Iterable[PublishedCurve]) -> int:
    return sum(curve.runs[0] for curve in curves)


def median_over_runs(curves: Sequence[PublishedCurve], scores: Sequence[float]) -> float:
    """Return the median of one score for each curve, which counts once for each of its runs."""
    return float(np.median(np.repeat(scores, [curve.runs[0] for curve in curves])))


def widest(ranges: Iterable[tuple[float, float]]) -> tuple[float, float]:
    """Return the range that holds all of these."""
    least, greatest = zip(*ranges, strict=True)
    return min(least), max(greatest)


def _are_many(curves: Sequence[PublishedCurve]) -> bool:
    submitters = {submitter for curve in curves for submitter in curve.submitters}
    return count_runs(curves) >= MANY_RUNS and len(submitters) > 1


def _has_optimizer(recipe: Recipe, curve: PublishedCurve) -> bool:
    if getattr(recipe, "optimizer", None) != curve.recipe.get("optimizer"):
        return False
    return all(
        _factor(1 - getattr(recipe, key), 1 - curve.recipe[key]) <= _MEMORY_FACTOR
        for key in _MOMENTUM_KEYS
        if key in curve.recipe
    )


def _summed_learning_rates(recipe: Recipe, positions: Sequence[int]) -> list[float]:
    schedule, areas = recipe.schedule(recipe.train_samples), []
    for start, end in itertools.pairwise([0, *positions]):
        width = (end - start) / _PROBES_PER_INTERVAL
        probes = (start + (number + 0.5) * width for number in range(_PROBES_PER_INTERVAL))
        steps = (int(samples / recipe.global_batch_size) for samples in probes)
        areas.append(width * sum(recipe.learning_rate_at(step, schedule) for step in steps))
    return list(itertools.accumulate(areas))


def _factor(one: float, other: float) -> float:
    """Return how many times the greater is the lesser."""
    lesser, greater = sorted((one, other))
    return greater / lesser if lesser > 0 else math.inf
