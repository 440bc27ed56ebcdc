"""Measures how well the curves tell healthy runs from broken ones, on runs that they leave out."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from published.curves import PublishedRun, curve_of, group_runs
from trainmark.plan.benchmarks import find_benchmark
from trainmark.plan.yardsticks.course import Course
from trainmark.plan.yardsticks.curves import PublishedCurve, distance, nearest

#: Turns a healthy run's scores, and whether more is better, into those of a broken run.
Fault = Callable[[list[float], bool], list[float]]
FAULTS: dict[str, Fault] = {
    "halved": lambda scores, more: [score / 2 if more else score * 2 for score in scores],
    "a tenth worse": lambda scores, more: [score * (0.9 if more else 1.1) for score in scores],
    "3% worse": lambda scores, more: [score * (0.97 if more else 1.03) for score in scores],
    "stuck at the first score": lambda scores, more: scores[:1] * len(scores),
}


class Replay(NamedTuple):
    """The index of the first evaluation at which a run was off course, as it was and by fault."""

    run: PublishedRun
    alarm: int | None
    caught: dict[str, int | None]


def replay(run: PublishedRun, course: Course) -> Replay:
    bands = {
        metric: [course.band(metric, samples) for samples in run.samples]
        for metric in course.targets
    }

    def first_alarm(fault: Fault) -> int | None:
        alarms = []
        for metric in bands:
            better = course.better[metric]
            scores = fault([each[metric] for each in run.scores], better == "more")
            for index, (band, score) in enumerate(zip(bands[metric], scores, strict=True)):
                if band and band.verdict(score, better) != "on_course":
                    alarms.append(index)
        return min(alarms, default=None)

    caught = {name: first_alarm(fault) for name, fault in FAULTS.items()}
    return Replay(run, first_alarm(lambda scores, more: scores), caught)


class _Judge:
    """Replays one benchmark's runs against the curves of the other runs."""

    def __init__(self, benchmark: str, runs: Sequence[PublishedRun]) -> None:
        self._benchmark = find_benchmark(benchmark)
        self._official = self._benchmark.recipe(quick=False)
        self._groups = group_runs(runs)
        self._curves = [curve_of(group) for group in self._groups]
        self._distances: dict[str, list[float]] = {}

    def leaving_out(self, runs: Sequence[PublishedRun]) -> Iterator[Replay]:
        """Replay those of `runs` that the curves of all other runs would watch."""
        left_out = {id(run) for run in runs}
        curves: dict[int, PublishedCurve] = {}
        for index, group in enumerate(self._groups):
            if kept := [run for run in group if id(run) not in left_out]:
                curves[index] = curve_of(kept) if len(kept) < len(group) else self._curves[index]
        for run in runs:
            distances = self._distances_from(run)
            if match := nearest((distances[index], curve) for index, curve in curves.items()):
                better = self._benchmark.manifest.better
                yield replay(run, Course(match, self._official.targets, better))

    def _distances_from(self, run: PublishedRun) -> list[float]:
        if (key := repr(run.recipe)) not in self._distances:
            recipe = self._official.replace(**run.recipe)
            self._distances[key] = [distance(recipe, curve) for curve in self._curves]
        return self._distances[key]


def _figures(benchmark: str, runs: Sequence[PublishedRun]) -> dict[str, str]:
    judge = _Judge(benchmark, runs)
    by_run = [each for run in runs for each in judge.leaving_out([run])]
    by_submitter = [
        each
        for submitter in {run.submitter for run in runs}
        for each in judge.leaving_out([run for run in runs if run.submitter == submitter])
    ]
    healthy = [each for each in by_run if not each.run.has_diverged]
    diverged = [each.alarm is not None for each in by_run if each.run.has_diverged]
    halved = [each.caught["halved"] for each in healthy]
    return {
        "False alarms, leaving out the run": _false_alarms(by_run),
        "False alarms, leaving out its submitter": _false_alarms(by_submitter),
        "Halved, caught at the first evaluation": _share_caught(halved, within=1),
        "Halved, caught by the second": _share_caught(halved, within=2),
        **{
            f"{fault.capitalize()}, caught": _caught([each.caught[fault] for each in healthy])
            for fault in FAULTS
        },
        "Published runs that failed, caught": f"{sum(diverged)} of {len(diverged)}",
    }


def _false_alarms(replays: Sequence[Replay]) -> str:
    alarms = [each.alarm is not None for each in replays if not each.run.has_diverged]
    return f"{sum(alarms)} of {len(alarms):,}"


def _share_caught(indices: Sequence[int | None], within: float = math.inf) -> str:
    caught = sum(index is not None and index < within for index in indices)
    # Rounded down, so that 100% means all.
    return f"{100 * caught // len(indices)}%"


def _caught(indices: Sequence[int | None]) -> str:
    """Give the share of runs that was caught, and the median evaluation at which they were."""
    numbers = [index + 1 for index in indices if index is not None]
    return f"{_share_caught(indices)} ({statistics.median_high(numbers)})" if numbers else "0%"


def print_held_out(runs: Sequence[PublishedRun]) -> None:
    """Print the table of docs/yardsticks.md."""
    columns = {
        find_benchmark(name).manifest.title: _figures(
            name, [run for run in runs if run.benchmark == name]
        )
        for name in sorted({run.benchmark for run in runs})
    }
    print(f"| | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for row in next(iter(columns.values())):
        print(f"| {row} | {' | '.join(column[row] for column in columns.values())} |")
