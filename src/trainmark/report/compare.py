"""Reads runs, `throughput` results or an acceptance, and compares their throughputs."""

import statistics
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from trainmark.errors import InputError, abridge
from trainmark.records.acceptance import Acceptance, is_acceptance, pooled_throughputs
from trainmark.records.likeness import differences, group_alike
from trainmark.records.measurement import Measurement, size_of
from trainmark.records.reader import read_acceptance, read_measurements
from trainmark.records.statistics import (
    ComparisonProblem,
    PooledThroughput,
    Side,
    ThroughputChange,
    compare_throughputs,
    unmatched,
)
from trainmark.report.curves import curves_of
from trainmark.report.runs import Run, find_runs, group_runs

#: In standard deviations: a normal distribution's 90th percentile, and its median deviation.
_P90, _MAD = 1.2816, 0.6745
_RESIZED = "it was resumed on another number of ranks, so its throughput is that of neither"


class _Contents(NamedTuple):
    """What one side of the comparison holds."""

    #: What kind of thing the path holds.
    kind: str
    throughputs: list[PooledThroughput]
    failures: list[ComparisonProblem]


def compare_paths(
    old: Path, new: Path, tolerance: float
) -> tuple[list[ThroughputChange], list[ComparisonProblem]]:
    """Return how each throughput has changed, and all that failed or could not be compared."""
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
    rows = compare_throughputs(before.throughputs, after.throughputs, tolerance, any_size)
    return rows, [*failures, *unmatched(before.throughputs, after.throughputs, any_size)]


def _benchmarks(contents: _Contents) -> set[str]:
    return {pooled.benchmark for pooled in contents.throughputs}


def _read_side(path: Path, side: Side) -> _Contents:
    if not path.exists():
        raise InputError(f"{path} does not exist. Name runs, throughput results or an acceptance.")
    if is_acceptance(path):
        acceptance = read_acceptance(path)
        throughputs = pooled_throughputs(acceptance.figures, acceptance.nodes)
        return _Contents("an acceptance", throughputs, _failed_checks(acceptance, side))
    timed, not_timed = read_measurements(path)
    if timed or not_timed:
        failures = [
            ComparisonProblem(
                side, failed.benchmark, size_of(failed), failed.status, failed.message
            )
            for failed in not_timed
        ]
        found = _Contents("throughput results", _pool_measurements(timed), failures)
    else:
        found = _side_of_runs(find_runs([path]), side)
    _refuse_unlike_sets(path, found.throughputs)
    return found


def _refuse_unlike_sets(path: Path, throughputs: list[PooledThroughput]) -> None:
    by_size = defaultdict(list)
    for pooled in throughputs:
        by_size[pooled.benchmark, pooled.size].append(pooled.traits)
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


def _side_of_runs(runs: list[Run], side: Side) -> _Contents:
    throughputs = [
        _pool_runs(sound)
        for group in group_runs(runs, pool=True)
        if (sound := [run for run in group if not _has_failed(run) and not run.was_resized])
    ]
    failures = [
        ComparisonProblem(side, _name(run), _size(run), run.flaw.replace("_", " "), _ending(run))
        for run in filter(_has_failed, runs)
    ]
    failures += [
        ComparisonProblem(side, _name(run), _size(run), "resized", f"{run.path.name}: {_RESIZED}")
        for run in runs
        if run.was_resized and not _has_failed(run)
    ]
    return _Contents("runs", throughputs, failures)


def _has_failed(run: Run) -> bool:
    """Say whether a run ended badly. One that `--max-steps` cut short did all that was asked."""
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


def _pool_measurements(measurements: list[Measurement]) -> list[PooledThroughput]:
    pooled = []
    for group in group_alike(measurements, lambda measured: (measured.benchmark, measured.traits)):
        first = group[0]
        throughputs = [measured.samples_per_s for measured in group]
        p50, p90 = first.step_time_s.p50, first.step_time_s.p90
        pooled.append(
            PooledThroughput(
                benchmark=first.benchmark,
                size=size_of(first),
                throughput=statistics.harmonic_mean(throughputs),
                unit=first.unit,
                # Separate starts differ more than the repeats of one.
                repeats=throughputs if len(group) > 1 else first.repeat_samples_per_s,
                traits=first.traits.merged,
                work=first.traits.work,
                step_jitter=(p90 / p50 - 1) / _P90 if p50 and p90 else 0,
            )
        )
    return pooled


def _pool_runs(runs: list[Run]) -> PooledThroughput:
    first = runs[0]
    if results := [run.result for run in runs if run.result]:
        repeats = [result.samples_per_s for result in results]
        samples = sum(result.samples_trained for result in results)
        throughput = samples / sum(result.wall_s for result in results)
        unit = f"{results[0].sample_unit}/s"
    else:
        # A bare log has no throughput, but the inverse of its time is one.
        repeats = [60 / run.minutes for run in runs if run.minutes]
        throughput = statistics.harmonic_mean(repeats)
        unit = "runs/hour"
    return PooledThroughput(
        benchmark=_name(first),
        size=_size(first),
        throughput=throughput,
        unit=unit,
        repeats=repeats,
        traits=first.traits.merged,
        # Each system keeps the starting weights at a different path.
        work={key: value for key, value in first.traits.work.items() if key != "weights"},
        step_jitter=_step_jitter(first) if results else 0,
    )


def _step_jitter(run: Run) -> float:
    """Estimate the standard deviation of the throughput within a run, as a fraction of it."""
    throughputs = [throughput for _, throughput in curves_of(run).throughput]
    if not (median := statistics.median(throughputs or [0])):
        return 0
    return statistics.median(abs(throughput / median - 1) for throughput in throughputs) / _MAD
