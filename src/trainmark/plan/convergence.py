"""Reads how long MLPerf's reference needed at each global batch, and plans by that."""

import bisect
import json
import math
import statistics
from collections.abc import Mapping
from functools import cache
from importlib import resources

import numpy as np

from trainmark.plan.benchmarks import Benchmark, Manifest
from trainmark.plan.options import Options
from trainmark.plan.recipe import Direction, Recipe

# The reference's own runs scatter by more than this, and a smaller batch is the safer one.
AS_FAST = 1.02
_MOST_STEPS = 2**40
#: A run is given up at this multiple of the reference's mean, which is twice its slowest run.
_TIMES_THE_REFERENCE = 3
LIMIT_IN_WORDS = f"about {_TIMES_THE_REFERENCE} times what MLPerf's reference needs"
#: Whoever sets one of these has said how long to train.
_LENGTH_KEYS = {"training_steps", "epochs"}


def epochs_to_converge(manifest: Manifest) -> dict[int, float]:
    """Return the reference's mean `epoch_num` at its target, by global batch, if it has any."""
    return dict(_read_points(manifest.ruleset, manifest.mlperf_name))


@cache
def _read_points(ruleset: str, mlperf_name: str | None) -> dict[int, float]:
    rules = resources.files("mlperf_logging") / "rcp_checker" / f"training_{ruleset}"
    listing = rules / f"rcps_{mlperf_name}.json"
    points = json.loads(listing.read_bytes()).values() if listing.is_file() else ()
    # The rules leave out the fastest and the slowest reference run.
    return {point["BS"]: statistics.fmean(sorted(_run_lengths(point))[1:-1]) for point in points}


def _run_lengths(point: Mapping[str, list[float]]) -> list[float]:
    """Return how long each reference run took. Llama 2 70B LoRA's file has a key of its own."""
    return point.get("samples to converge") or point["Epochs to converge"]


def nearest_batch(points: dict[int, float], global_batch_size: int) -> int:
    return min(points, key=lambda size: abs(math.log(size / global_batch_size)))


def reference_steps(manifest: Manifest, recipe: Recipe, train_samples: int) -> int | None:
    """Return the reference's mean to converge at the nearest batch, in this recipe's steps."""
    points = epochs_to_converge(manifest)
    if not points:
        return None
    epochs = points[nearest_batch(points, recipe.global_batch_size)]
    schedule = recipe.schedule(train_samples)
    return 1 + bisect.bisect_left(
        range(1, _MOST_STEPS), epochs, key=lambda step: recipe.epoch_number(step, schedule)
    )


def relative_time(manifest: Manifest, global_batch_size: int, batch_size: float) -> float:
    """Return the work to reach the target, with each micro-batch's fixed cost, for ratios only."""
    points = epochs_to_converge(manifest)
    sizes = sorted(points)
    # The rules, too, interpolate between their points.
    needed = [points[size] for size in sizes]
    epochs = float(np.interp(global_batch_size, sizes, needed)) if points else 1
    return epochs * (1 + manifest.pass_cost_samples / batch_size)


def fastest_global_batch(manifest: Manifest, world_size: int, fits: int) -> int:
    """Return the batch, at or just past a convergence point, that should converge soonest."""
    points = epochs_to_converge(manifest)
    # Just below a point, its hyperparameters may not be allowed.
    shares = {min(math.ceil(size / world_size), max(points) // world_size) for size in points}
    times = {
        share: relative_time(manifest, share * world_size, min(share, fits)) for share in shares
    }
    soonest = min(times.values())
    return world_size * min(share for share, time in times.items() if time <= AS_FAST * soonest)


def step_limit(
    benchmark: Benchmark,
    recipe: Recipe,
    options: Options,
    better: Mapping[str, Direction],
    train_samples: int,
) -> int | None:
    """Return the evaluation step at which a run that has missed its target is given up.

    Return None if the run may use its whole schedule.
    """
    if options.quick or options.max_steps or _LENGTH_KEYS & options.settings.keys():
        return None
    official = benchmark.recipe(quick=False)
    # On a smaller data set, an epoch is so short that the reference's epochs would be too few.
    samples = max(train_samples, official.train_samples)
    needed = reference_steps(benchmark.manifest, recipe, samples)
    if needed is None or not _is_within_reach(recipe, official, better):
        return None
    schedule = recipe.schedule(train_samples)
    late = (step for step in schedule.evaluation_steps if step >= _TIMES_THE_REFERENCE * needed)
    limit = next(late, schedule.max_steps)
    return limit if limit < schedule.max_steps else None


def _is_within_reach(recipe: Recipe, official: Recipe, better: Mapping[str, Direction]) -> bool:
    """Return whether the reference met this recipe's targets. It says nothing of harder ones."""
    if not recipe.targets.keys() <= official.targets.keys():
        return False
    return Recipe.meets_targets(recipe, official.targets, better)
