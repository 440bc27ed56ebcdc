"""The reasons that keep a run out of the closed division, each with a stable code."""

from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import NamedTuple

from trainmark.plan.benchmarks import Benchmark
from trainmark.plan.convergence import epochs_to_converge
from trainmark.plan.frozen import Record
from trainmark.plan.options import Options
from trainmark.plan.recipe import Recipe
from trainmark.wording import format_value


class DepartureCode(StrEnum):
    """The kinds of departure. Stored files hold these values, so they never change."""

    NOT_MLPERF = "not_mlperf"
    QUICK_RECIPE = "quick_recipe"
    CHANGED_RECIPE = "changed_recipe"
    MAX_STEPS = "max_steps"
    PROFILED = "profiled"
    CHOSEN_SEED = "chosen_seed"
    CACHES_NOT_CLEARED = "caches_not_cleared"
    TRAINED_WEIGHTS = "trained_weights"
    UNOFFICIAL_WEIGHTS = "unofficial_weights"
    UNOFFICIAL_DATA = "unofficial_data"
    UNVERIFIED_DATA = "unverified_data"
    RESUMED = "resumed"
    SLOW_SET_UP = "slow_set_up"
    UNSUCCESSFUL = "unsuccessful"
    THROUGHPUT_ONLY = "throughput_only"
    OTHER = "other"


class Departure(NamedTuple):
    """One reason against submitting a run. Programs test `code`, and people read `sentence`."""

    #: A `DepartureCode`, unless a later release stored one that this one does not know.
    code: str
    sentence: str


RESUMED = Departure(DepartureCode.RESUMED, "the run was resumed from a checkpoint")
TRAINED_WEIGHTS = Departure(DepartureCode.TRAINED_WEIGHTS, "the run starts from trained weights")

#: Recipe keys that the rules leave free in every benchmark.
ALWAYS_TUNABLE = {
    "global_batch_size",
    "eval_batch_size",
    "global_eval_batch_size",
    "train_samples",
}
#: These change how a step is carried out or reported, but not its mathematics.
ENGINE_TUNABLE = {
    "zero",
    "always_distribute",
    "find_unused_parameters",
    "backend",
    "cuda_graphs",
    "checkpoint_minutes",
    "report_every",
    "telemetry_interval_ms",
}


def as_departure(reason: Departure | str) -> Departure:
    """Give the code `other` to a plain sentence, which a benchmark may use instead."""
    return Departure(DepartureCode.OTHER, reason) if isinstance(reason, str) else reason


def describe_departures(departures: Sequence[Departure]) -> dict[str, list[str]]:
    """Return the two parallel lists in which plans and results store their departures."""
    return {
        "not_submittable_because": [departure.sentence for departure in departures],
        "not_submittable_codes": [str(departure.code) for departure in departures],
    }


def paired_departures(codes: Iterable[str], sentences: Iterable[str]) -> tuple[Departure, ...]:
    """Join the two lists that `describe_departures` returns."""
    return tuple(Departure(*pair) for pair in zip(codes, sentences, strict=True))


def departures(
    benchmark: Benchmark, recipe: Recipe, batch_size: int, options: Options
) -> list[Departure]:
    """Return the departures that are known before a run starts."""
    if benchmark.manifest.mlperf_name is None:
        found = _outside_mlperf(benchmark, recipe, options)
    else:
        found = _from_mlperf_recipe(benchmark, recipe, batch_size, options)
    if options.max_steps:
        found.append(Departure(DepartureCode.MAX_STEPS, "--max-steps cuts the recipe short"))
    # A full recipe may prescribe starting weights, and its workload then judges them.
    if options.weights and options.quick:
        found.append(TRAINED_WEIGHTS)
    return found


def _outside_mlperf(benchmark: Benchmark, recipe: Recipe, options: Options) -> list[Departure]:
    found = [Departure(DepartureCode.NOT_MLPERF, f"{benchmark.name} is not an MLPerf benchmark")]
    usual_targets = benchmark.recipe(options.quick).targets
    sets_targets = any(key.startswith("targets") for key in options.settings)
    if sets_targets and recipe.targets != usual_targets:
        change = _describe_change("targets", recipe.targets, usual_targets)
        found.append(Departure(DepartureCode.CHANGED_RECIPE, change))
    return found


def _from_mlperf_recipe(
    benchmark: Benchmark, recipe: Recipe, batch_size: int, options: Options
) -> list[Departure]:
    usual = benchmark.recipe(options.quick)
    changes = _changes(recipe, usual, {"engine", *recipe.tunable, *ALWAYS_TUNABLE})
    engine_changes = _changes(recipe.engine, usual.engine, ENGINE_TUNABLE)
    changes += [f"engine.{change}" for change in engine_changes]
    if not options.quick:
        changes += recipe.rule_violations(batch_size) or _beyond_ruleset(benchmark, recipe)
    found = [Departure(DepartureCode.CHANGED_RECIPE, change) for change in changes]
    if options.quick:
        quick = Departure(DepartureCode.QUICK_RECIPE, "the quick recipe is not the MLPerf recipe")
        return [quick, *found]
    return found + _from_options(options)


def _beyond_ruleset(benchmark: Benchmark, recipe: Recipe) -> list[str]:
    """Object to a global batch above the ruleset's largest reference convergence point.

    A recipe lists the points of its own ruleset, and another ruleset may have fewer.
    """
    largest = max(epochs_to_converge(benchmark.manifest), default=recipe.global_batch_size)
    if recipe.global_batch_size > largest:
        return [f"the rules have no convergence point above a global batch of {largest:,}"]
    return []


def _from_options(options: Options) -> list[Departure]:
    found = []
    if options.profile:
        found.append(Departure(DepartureCode.PROFILED, "--profile slows the run"))
    if options.seed is not None:
        sentence = "the seed was chosen (--seed), and the rules want it from entropy"
        found.append(Departure(DepartureCode.CHOSEN_SEED, sentence))
    if not options.clear_caches:
        sentence = "the page cache is not cleared (--clear-caches)"
        found.append(Departure(DepartureCode.CACHES_NOT_CLEARED, sentence))
    return found


def _changes(chosen: Record, usual: Record, free: set[str]) -> list[str]:
    return [
        _describe_change(key, value, getattr(usual, key))
        for key, value in chosen
        if key not in free and value != getattr(usual, key)
    ]


def _describe_change(key: str, value: object, usual: object) -> str:
    if isinstance(usual, tuple) and any(isinstance(part, Record) for part in usual):
        return f"{key} is changed"
    return f"{key} is {format_value(value)}, not {format_value(usual)}"
