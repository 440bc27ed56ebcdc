"""Turns runs, `throughput` results or an acceptance into the rates that `compare` compares."""

import statistics
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from trainmark.errors import InputError, abridge
from trainmark.records.acceptance import Acceptance, is_acceptance, read_acceptance, subjects_of
from trainmark.records.likeness import differences
from trainmark.records.measurement import Measurement, read_measurements, size_of
from trainmark.records.statistics import (
    ComparisonProblem,
    PooledThroughput,
    Side,
    ThroughputChange,
    compare_throughputs,
    unmatched,
)
from trainmark.report.curves import series_of
from trainmark.report.runs import Run, find_runs, group_runs

#: A normal distribution's 90th percentile, and its median distance from the middle.
_P90, _MAD = 1.2816, 0.6745


class _Side(NamedTuple):
    #: What kind of thing the path holds.
    kind: str
    subjects: list[PooledThroughput]
    failures: list[ComparisonProblem]


def compare_paths(
    old: Path, new: Path, tolerance: float
) -> tuple[list[ThroughputChange], list[ComparisonProblem]]:
    before, after = _read_side(old, "old"), _read_side(new, "new")
    if before.kind != after.kind:
        raise InputError(
            f"{old} holds {before.kind}, and {new} {after.kind}. Name two of one kind."
        )
    failures = [*before.failures, *after.failures]
    if not (failures or _benchmarks(before) & _benchmarks(after)):
        raise InputError(
            f"Nothing can be compared: {old} has {abridge(sorted(_benchmarks(before)))}, and {new} "
            f"has {abridge(sorted(_benchmarks(after)))}. Measure the same benchmark."
        )
    any_size = not is_acceptance(old)
    rows = compare_throughputs(before.subjects, after.subjects, tolerance, any_size)
    return rows, [*failures, *unmatched(before.subjects, after.subjects, any_size)]


def _benchmarks(side: _Side) -> set[str]:
    return {subject.benchmark for subject in side.subjects}


def _read_side(path: Path, side: Side) -> _Side:
    if not path.exists():
        raise InputError(f"{path} does not exist. Name runs, throughput results or an acceptance.")
    if is_acceptance(path):
        acceptance = read_acceptance(path)
        subjects = subjects_of(acceptance.figures, acceptance.nodes)
        return _Side("an acceptance", subjects, _failed_checks(acceptance, side))
    timed, untimed = read_measurements(path)
    if timed or untimed:
        failures = [
            ComparisonProblem(
                side, failed.benchmark, size_of(failed), failed.status, failed.message
            )
            for failed in untimed
        ]
        found = _Side("throughput results", _of_throughputs(timed), failures)
    else:
        found = _side_of_runs(find_runs([path]), side)
    _refuse_unlike_sets(path, found.subjects)
    return found


def _refuse_unlike_sets(path: Path, subjects: list[PooledThroughput]) -> None:
    by_size = defaultdict(list)
    for subject in subjects:
        by_size[subject.benchmark, subject.size].append(subject.traits)
    for (benchmark, _), traits in by_size.items():
        if len(traits) > 1:
            raise InputError(
                f"{path} holds {len(traits)} sets of {benchmark} that differ in "
                f"{', '.join(differences(traits)) or 'their dates'}. Name one of them."
            )


def _failed_checks(acceptance: Acceptance, side: Side) -> list[ComparisonProblem]:
    return [
        ComparisonProblem(
            side, name, abridge((check.where for check in same), 2), "failed", same[0].detail
        )
        for name, same in acceptance.checks_by_name("failed").items()
    ]


def _side_of_runs(runs: list[Run], side: Side) -> _Side:
    subjects = [
        _of_runs(sound)
        for group in group_runs(runs, pool=True)
        if (sound := [run for run in group if not _has_failed(run)])
    ]
    failures = [
        ComparisonProblem(side, _name(run), _size(run), run.flaw.replace("_", " "), _ending(run))
        for run in filter(_has_failed, runs)
    ]
    return _Side("runs", subjects, failures)


def _has_failed(run: Run) -> bool:
    """A run that `--max-steps` has cut short did all that was asked of it."""
    if not run.result:
        return bool(run.flaw)
    max_steps = run.config.options.max_steps if run.config else None
    is_cut_short = run.result.status == "not_converged" and run.result.steps == max_steps
    return not (run.result.status == "success" or is_cut_short)


def _name(run: Run) -> str:
    return run.result.benchmark if run.result else run.benchmark


def _size(run: Run) -> str:
    return size_of(run.result) if run.result else run.system_name


def _ending(run: Run) -> str:
    return f"{run.path.name}: {run.result.message}" if run.result else run.path.name


def _of_throughputs(results: list[Measurement]) -> list[PooledThroughput]:
    alike: dict[object, list[Measurement]] = {}
    for own in results:
        alike.setdefault((own.benchmark, *own.traits.items()), []).append(own)
    subjects = []
    for first, *others in alike.values():
        # Separate starts differ more than the repeats of one.
        rates = [own.samples_per_s for own in (first, *others)]
        repeats, times = rates if others else first.repeat_samples_per_s, first.step_time_s
        subjects.append(
            PooledThroughput(
                first.benchmark,
                size_of(first),
                statistics.harmonic_mean(rates),
                f"{first.sample_unit}/s",
                repeats,
                first.traits,
                first.work,
                (times.p90 / times.p50 - 1) / _P90 if times.p50 and times.p90 else 0,
            )
        )
    return subjects


def _of_runs(runs: list[Run]) -> PooledThroughput:
    first = runs[0]
    traits = first.traits.merged
    # Each system keeps the starting weights at a path of its own.
    work = {key: value for key, value in first.traits.work.items() if key != "weights"}
    if results := [run.result for run in runs if run.result]:
        rates = [result.samples_per_s for result in results]
        samples = sum(result.samples_trained for result in results)
        rate = samples / sum(result.wall_s for result in results)
        unit, unsteadiness = f"{results[0].sample_unit}/s", _unsteadiness(first)
        return PooledThroughput(
            _name(first), _size(first), rate, unit, rates, traits, work, unsteadiness
        )
    # A bare log has no rate, but the inverse of its time is one.
    rates = [60 / run.minutes for run in runs if run.minutes]
    rate = statistics.harmonic_mean(rates)
    return PooledThroughput(_name(first), _size(first), rate, "runs/hour", rates, traits, work)


def _unsteadiness(run: Run) -> float:
    rates = [rate for _, rate in series_of(run).rate]
    if not (middle := statistics.median(rates or [0])):
        return 0
    return statistics.median(abs(rate / middle - 1) for rate in rates) / _MAD
