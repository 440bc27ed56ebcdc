"""What keeps a plan out of the closed division."""

import re

from trainmark.plan.benchmarks import Benchmark
from trainmark.plan.convergence import epochs_to_converge
from trainmark.plan.frozen import Record
from trainmark.plan.options import Options
from trainmark.plan.recipe import Recipe
from trainmark.wording import format_stored_value, format_value

#: Stored results and logs are searched for these words, so they must stay as they are.
QUICK = "the quick recipe is not the MLPerf recipe"
RESUMED = "the run was resumed from a checkpoint"
TRAINED_WEIGHTS = "the run starts from trained weights"
CHOSEN_SEED = "the seed was chosen (--seed), and the rules want it from entropy"
ALWAYS_TUNABLE = {
    "global_batch_size",
    "eval_batch_size",
    "global_eval_batch_size",
    "train_samples",
}
# These change how a step is carried out or reported, but not its mathematics.
ENGINE_TUNABLE = {
    *("zero", "always_distribute", "find_unused_parameters", "backend", "cuda_graphs"),
    *("checkpoint_minutes", "report_every", "telemetry_interval_ms"),
}


def departures(
    benchmark: Benchmark, recipe: Recipe, batch_size: int, options: Options
) -> list[str]:
    usual = benchmark.recipe(options.quick)
    if benchmark.manifest.mlperf_name is None:
        has_own_target = any(key.startswith("targets") for key in options.settings)
        reasons = [f"{benchmark.name} is not an MLPerf benchmark"]
        if has_own_target and recipe.targets != usual.targets:
            reasons.append(_change("targets", recipe.targets, usual.targets))
    else:
        reasons = [QUICK] if options.quick else []
        reasons += _changes(recipe, usual, {"engine", *recipe.tunable, *ALWAYS_TUNABLE})
        reasons += [
            f"engine.{own}" for own in _changes(recipe.engine, usual.engine, ENGINE_TUNABLE)
        ]
        if not options.quick:
            reasons += recipe.rule_violations(batch_size) or _beyond_ruleset(benchmark, recipe)
            reasons += _ways_of_running(options)
    if options.max_steps:
        reasons.append("--max-steps cuts the recipe short")
    # A full recipe may prescribe starting weights, and its workload then judges them.
    if options.weights and options.quick:
        reasons.append(TRAINED_WEIGHTS)
    return reasons


def _beyond_ruleset(benchmark: Benchmark, recipe: Recipe) -> list[str]:
    """A recipe lists the convergence points of its own ruleset, and another may have fewer."""
    largest = max(epochs_to_converge(benchmark.manifest), default=recipe.global_batch_size)
    if recipe.global_batch_size > largest:
        return [f"the rules have no convergence point above a global batch of {largest:,}"]
    return []


def _ways_of_running(options: Options) -> list[str]:
    broken = {
        "--profile slows the run": options.profile,
        CHOSEN_SEED: options.seed is not None,
        "the page cache is not cleared (--clear-caches)": not options.clear_caches,
    }
    return [reason for reason, is_broken in broken.items() if is_broken]


def _changes(chosen: Record, usual: Record, free: set[str]) -> list[str]:
    return [
        _change(key, value, getattr(usual, key))
        for key, value in chosen
        if key not in free and value != getattr(usual, key)
    ]


def _change(key: str, value: object, usual: object) -> str:
    if isinstance(usual, tuple) and any(isinstance(part, Record) for part in usual):
        return f"{key} is changed"
    return f"{key} is {format_value(value)}, not {format_value(usual)}"


def reworded(reason: str) -> str:
    """Return a stored reason as it is worded today. Earlier releases used Python's notation."""
    key, _, values = reason.partition(" is ")
    value, is_change, usual = values.rpartition(", not ")
    if not (is_change and re.fullmatch(r"[\w.]+", key)):
        return reason
    is_tuple_of_records = re.match(r"\(\w+\(", usual)
    if is_tuple_of_records:
        return f"{key} is changed"
    return f"{key} is {format_stored_value(value)}, not {format_stored_value(usual)}"
