"""Judges a run's evaluations by those of the published runs with its recipe."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from trainmark.plan.departures import Departure, DepartureCode
from trainmark.plan.estimates import CLEARLY_LONGER, end_of_decay, schedule_stretch
from trainmark.plan.frozen import Record
from trainmark.plan.plan import Plan
from trainmark.plan.recipe import Direction, Recipe
from trainmark.plan.yardsticks.curves import (
    MANY_RUNS,
    Match,
    PublishedCurve,
    count_runs,
    distance,
    median_over_runs,
    nearest,
    published_curves,
    widest,
)
from trainmark.wording import counted

Verdict = Literal["on_course", "worse", "better"]
# docs/yardsticks.md gives the false alarms and the misses that these limits cause.
#: A healthy run may need this many times the samples of the slowest published run for its score.
_LAG = 1.15
#: It may be worse still by these shares of the way that is left to the target, and of the target.
_SHARE_OF_WAY, _SHARE_OF_TARGET = 0.15, 0.02
#: Far from the target, those would excuse any score.
_MOST_SHARE_OF_SCORE = 0.35
_LEAST_SHARE_OF_TARGET = 0.005
#: A score that is too good comes from a leak, whose effect is large.
_SHARE_OF_WAY_IF_BETTER = 0.3
#: Curves are flat if they begin within this share of the target, as those of fine-tuning do.
_FLAT = 0.15
#: On flat curves, a healthy score lies within these shares of the target from the median.
_FLAT_SHARE_IF_WORSE, _FLAT_SHARE_IF_BETTER = 0.025, 0.006
#: These make a run learn something else than the published runs did.
_OTHER_WORK = {
    DepartureCode.QUICK_RECIPE,
    DepartureCode.CHANGED_RECIPE,
    DepartureCode.TRAINED_WEIGHTS,
    DepartureCode.UNOFFICIAL_WEIGHTS,
    DepartureCode.UNOFFICIAL_DATA,
}


class Band(NamedTuple):
    """The published runs' scores after some number of samples, and the limits of a healthy run."""

    least: float
    greatest: float
    runs: int
    #: They `evaluated` here, are `interpolated` between two evaluations, or had all `ended`.
    basis: str
    lower_limit: float
    upper_limit: float

    def verdict(self, score: float, better: Direction) -> Verdict:
        if self.lower_limit <= score <= self.upper_limit:
            return "on_course"
        is_better = score > self.upper_limit if better == "more" else score < self.lower_limit
        return "better" if is_better and math.isfinite(score) else "worse"


class Standing(Record):
    """One score of one evaluation, beside the published runs. docs/run-folder.md has the fields."""

    samples: int
    elapsed_s: float
    metric: str
    score: float | None
    least: float
    greatest: float
    runs: int
    basis: str
    verdict: str

    @property
    def is_off_course(self) -> bool:
        return self.verdict != "on_course"


@dataclass(frozen=True)
class Course:
    """The published curves that a run should follow."""

    match: Match
    targets: Mapping[str, float]
    better: Mapping[str, Direction]

    def band(self, metric: str, samples: int) -> Band | None:
        """Return None if none of the published runs had evaluated by then."""
        begun = [curve for curve in self.match.curves if curve.has_begun(samples)]
        if not begun:
            return None
        evaluated = [
            (curve, index) for curve in begun if (index := curve.evaluation_at(samples)) is not None
        ]
        # Interpolation blurs the limits, so it is avoided where most runs evaluated here.
        exact = [curve for curve, _ in evaluated]
        are_enough = count_runs(exact) >= max(MANY_RUNS, count_runs(begun) / 2)
        limits = self._limits(exact if are_enough else begun, metric, samples)

        if evaluated:
            ranges = (curve.range_at(metric, curve.samples[index]) for curve, index in evaluated)
            runs = sum(curve.runs[index] for curve, index in evaluated)
            return Band(*widest(ranges), runs, "evaluated", *limits)
        running = [curve for curve in begun if samples < curve.samples[-1]]
        shown = running or begun
        ranges = (curve.range_at(metric, samples) for curve in shown)
        basis = "interpolated" if running else "ended"
        return Band(*widest(ranges), count_runs(shown), basis, *limits)

    def _limits(
        self, curves: Sequence[PublishedCurve], metric: str, samples: int
    ) -> tuple[float, float]:
        """Return the least and the greatest score of a healthy run."""
        # A schedule that differs from the published ones moves the curve by about as much.
        lag = _LAG * self.match.distance
        least, greatest = widest(
            curve.range_between(metric, samples / lag, curve.next_evaluation(samples * lag))
            for curve in curves
        )
        target, runs = self.targets[metric], count_runs(curves)
        if self.better.get(metric) == "less":
            limits = least - _if_better(least, target), greatest + _if_worse(greatest, target, runs)
        else:
            limits = least - _if_worse(least, target, runs), greatest + _if_better(greatest, target)
        if any(abs(curve.scores[metric].median[0] / target - 1) > _FLAT for curve in curves):
            return limits
        # One spike among hundreds of runs is many times the whole way, and would excuse any score.
        lower, upper = self._limits_around_median(curves, metric, samples, lag)
        return max(limits[0], lower), min(limits[1], upper)

    def _limits_around_median(
        self, curves: Sequence[PublishedCurve], metric: str, samples: int, lag: float
    ) -> tuple[float, float]:
        behind = [curve.median_at(metric, samples / lag) for curve in curves]
        ahead = [curve.median_at(metric, curve.next_evaluation(samples * lag)) for curve in curves]
        step_if_worse = self.targets[metric] * (1 if self.better.get(metric) == "less" else -1)
        worst = median_over_runs(curves, behind) + _FLAT_SHARE_IF_WORSE * step_if_worse
        best = median_over_runs(curves, ahead) - _FLAT_SHARE_IF_BETTER * step_if_worse
        return min(worst, best), max(worst, best)

    def judge(self, samples: int, elapsed_s: float, scores: Mapping[str, float]) -> list[Standing]:
        """Return the standing of each score that has a target, after this many samples."""
        return [
            Standing(
                samples=samples,
                elapsed_s=round(elapsed_s, 4),
                metric=metric,
                score=scores[metric] if math.isfinite(scores[metric]) else None,
                least=band.least,
                greatest=band.greatest,
                runs=band.runs,
                basis=band.basis,
                verdict=band.verdict(scores[metric], self.better.get(metric, "more")),
            )
            for metric in self.targets
            if (band := self.band(metric, samples))
        ]


def _if_worse(worst: float, target: float, runs: int) -> float:
    """Return the margin beyond the worst score. More runs have shown more of their scatter."""
    way = abs(target - worst)
    margin = _SHARE_OF_WAY * way * math.sqrt(MANY_RUNS / runs) + _SHARE_OF_TARGET * target
    return min(margin, _MOST_SHARE_OF_SCORE * worst, way) + _LEAST_SHARE_OF_TARGET * target


def _if_better(best: float, target: float) -> float:
    """Return the margin beyond the best score."""
    return _SHARE_OF_WAY_IF_BETTER * abs(target - best) + _SHARE_OF_TARGET * target


class Watch(NamedTuple):
    """Whether a run is compared with published runs."""

    course: Course | None
    #: Says with which, or why not. It is empty for a benchmark that nobody has published.
    words: str

    def given(self, departures: Iterable[Departure]) -> "Watch":
        """Take in what a plan could not know, such as that the data is not the official one."""
        return (self.course and _other_work(departures)) or self


def _other_work(departures: Iterable[Departure]) -> Watch | None:
    reasons = (departure.sentence for departure in departures if departure.code in _OTHER_WORK)
    return next(map(_unwatched, reasons), None)


def _unwatched(reason: str) -> Watch:
    return Watch(None, f"not compared with published runs, as {reason}")


def watch(plan: Plan) -> Watch:
    """Find the course that a plan's runs should follow."""
    # By the locator, since a copy of a built-in benchmark may train anything.
    published = [curve for curve in published_curves() if curve.benchmark == plan.locator]
    if not published:
        return Watch(None, "")
    if unwatched := _other_work(plan.departures):
        return unwatched
    if schedule_stretch(plan, plan.recipe.train_samples) >= CLEARLY_LONGER:
        published = [curve for curve in published if _decays_as_late(curve, plan.recipe)]
    match = nearest((distance(plan.recipe, curve), curve) for curve in published)
    if match is None:
        return _unwatched("too few had such a global batch, optimizer and learning-rate schedule")
    sizes = [curve.recipe["global_batch_size"] for curve in match.curves]
    batches = " to ".join(f"{size:,}" for size in sorted({min(sizes), max(sizes)}))
    runs = count_runs(match.curves)
    words = f"compared with {runs:,} published runs at a global batch of {batches}"
    return Watch(Course(match, plan.recipe.targets, plan.better), words)


def _decays_as_late(curve: PublishedCurve, recipe: Recipe) -> bool:
    """Return whether the curve's schedule is about as long as the recipe's.

    Scores rise as the learning rate falls, so a healthy run lags behind a shorter schedule.
    """
    ours, theirs = (
        each.global_batch_size * end_of_decay(each, each.train_samples)
        for each in (recipe, recipe.replace(**curve.recipe))
    )
    return ours < CLEARLY_LONGER * theirs


def describe_course(standings: Sequence[Standing]) -> str:
    """Sum up a run's standings. The words are empty if it has none."""
    evaluations = {standing.samples for standing in standings}
    off_course = {standing.samples for standing in standings if standing.is_off_course}
    judged = counted(len(evaluations), "evaluation")
    if not off_course:
        return f"on the course of published runs, in {judged}" if evaluations else ""
    last = "including" if max(evaluations) in off_course else "but not"
    return f"OFF the course of published runs in {len(off_course):,} of {judged}, {last} the last"
