"""Plans the rows of `throughput`, so that bad input is refused before anything is timed."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from trainmark.errors import InputError, MissingPackageError
from trainmark.launch.job import placement_for, refuse_unstartable
from trainmark.launch.model_lookup import looked_up_by_first
from trainmark.plan.benchmarks import Benchmark, builtin_folders, find_benchmark, is_benchmark
from trainmark.plan.estimates import memory_warnings
from trainmark.plan.launcher import host_name
from trainmark.plan.options import Options
from trainmark.plan.plan import Plan
from trainmark.plan.resolve import resolve
from trainmark.records.measurement import Cause, FailedMeasurement
from trainmark.records.result import Status


class Selection(NamedTuple):
    """The benchmarks that the command line names."""

    benchmarks: list[Benchmark]
    #: Whether `all` chose them, so that nobody asked for one that this machine cannot train.
    is_all: bool


class Combination(NamedTuple):
    """One choice of devices, precision and batch size."""

    options: Options
    #: Use the largest batch that fits.
    finds_batch: bool


class Variant(NamedTuple):
    """One row that is to be timed."""

    plan: Plan
    #: Use the largest batch that fits, instead of the plan's.
    finds_batch: bool


#: A row that is known to be impossible already has its outcome.
PlannedRow = Variant | FailedMeasurement


def select_benchmarks(text: str) -> Selection:
    """Read names, folders and `all`, which commas separate."""
    names = list(_split(text))
    if not names:
        raise InputError("No benchmark is named. Name one, several such as bert,resnet50, or all.")
    benchmarks: list[Benchmark] = []
    for name in names:
        benchmarks += map(find_benchmark, builtin_folders() if name.lower() == "all" else [name])
    distinct = {benchmark.locator: benchmark for benchmark in benchmarks}
    return Selection(list(distinct.values()), "all" in map(str.lower, names))


def _split(text: str) -> Iterator[str]:
    """Split at each comma, except for those in the path of a benchmark's folder."""
    parts = text.split(",")
    while parts:
        counts = range(len(parts), 0, -1)
        count = next((count for count in counts if is_benchmark(",".join(parts[:count]))), 0)
        name = ",".join(parts[:count]) if count else parts[0].strip()
        if name:
            yield name
        parts = parts[count or 1 :]


def plan_rows(
    benchmarks: Sequence[Benchmark], combinations: Sequence[Combination]
) -> list[list[PlannedRow]]:
    """Return each benchmark's rows. Among several, what one of them cannot do costs its row."""
    if len(benchmarks) == 1:
        return [[_variant(benchmarks[0], combination) for combination in combinations]]
    attempts = [
        [_attempt(benchmark, combination) for combination in combinations]
        for benchmark in benchmarks
    ]
    every_attempt = [attempt for row in attempts for attempt in row]
    variants = [attempt for attempt in every_attempt if isinstance(attempt, Variant)]
    if not variants:
        raise InputError(str(every_attempt[0]))
    for variant in variants:
        refuse_unstartable(variant.plan)
    return [
        [
            _planned_row(benchmark, combination, attempt, variants[0].plan)
            for combination, attempt in zip(combinations, tried, strict=True)
        ]
        for benchmark, tried in zip(benchmarks, attempts, strict=True)
    ]


def check_rows(benchmarks: Sequence[Benchmark], combinations: Sequence[Combination]) -> Plan:
    """Return the first row's plan for a job that is to run elsewhere, or refuse if none has one."""
    refusals = []
    for benchmark, combination in itertools.product(benchmarks, combinations):
        try:
            return resolve(benchmark.locator, combination.options)
        except InputError as error:
            refusals.append(error)
    raise refusals[0]


def _resolve(benchmark: Benchmark, options: Options) -> Plan:
    placement = placement_for(options.devices)
    return resolve(benchmark.locator, looked_up_by_first(benchmark, options), placement)


def _variant(benchmark: Benchmark, combination: Combination) -> Variant:
    plan = _resolve(benchmark, combination.options)
    refuse_unstartable(plan)
    return Variant(plan, combination.finds_batch)


def _attempt(benchmark: Benchmark, combination: Combination) -> Variant | str:
    """Return the variant, or the reason why this benchmark has none."""
    options = combination.options
    try:
        return Variant(_resolve(benchmark, options), combination.finds_batch)
    except ModuleNotFoundError as error:
        return str(MissingPackageError.of(error))
    except InputError as error:
        if options.settings and _can_resolve(benchmark, options.replace(settings={})):
            raise InputError(
                f"{benchmark.name}: {error} With several benchmarks, --set applies to each."
            ) from None
        return str(error)


def _can_resolve(benchmark: Benchmark, options: Options) -> bool:
    with suppress(InputError):
        _resolve(benchmark, options)
        return True
    return False


def _planned_row(
    benchmark: Benchmark, combination: Combination, attempt: Variant | str, other_plan: Plan
) -> PlannedRow:
    """Return a row. One that has no plan takes what the options leave open from `other_plan`."""
    if isinstance(attempt, str):
        options = combination.options
        ranks = other_plan.nodes * (options.devices or other_plan.devices)
        return not_timed(other_plan, attempt, "unsupported").replace(
            benchmark=benchmark.name,
            model=None,
            world_size=ranks,
            device_count=ranks,
            precision=options.precision or other_plan.precision,
            batch_size=options.batch_size,
        )
    plan = attempt.plan
    if plan.should_fit(plan.batch_size):
        return attempt
    return not_timed(plan, memory_warnings(plan)[0].removeprefix("Warning: "), "does_not_fit")


def not_timed(
    plan: Plan, message: str, cause: Cause = "error", status: Status = "failed"
) -> FailedMeasurement:
    """Return the row of a plan that gave no throughput."""
    return FailedMeasurement(
        benchmark=plan.benchmark.name,
        status=status,
        message=message,
        cause=cause,
        device_name=plan.platform.device_name,
        gpu=plan.platform.gpu.name if plan.platform.gpu else None,
        hosts=host_name() if plan.nodes == 1 else "",
        model=plan.recipe.model,
        quick=plan.options.quick,
        settings=plan.options.settings,
        world_size=plan.world_size,
        device_count=plan.device_count,
        precision=plan.precision,
        batch_size=plan.batch_size,
    )
