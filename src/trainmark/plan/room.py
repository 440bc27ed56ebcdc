"""How much disk a benchmark's checkpoints and weights take."""

from trainmark.plan.benchmarks import Benchmark
from trainmark.plan.frozen import Precision
from trainmark.plan.plan import Plan
from trainmark.plan.recipe import Footprint, Recipe


def known_footprint(benchmark: Benchmark, recipe: Recipe, precision: Precision) -> Footprint | None:
    """Without building the model. Unless the recipe has a formula, only for the usual model."""
    if by_formula := recipe.estimate_footprint(precision):
        return by_formula
    disk = benchmark.manifest.disk
    if disk is None or recipe.model != benchmark.recipe(quick=False).model:
        return None
    return Footprint(round(disk.checkpoint_gb * 1e9), round(disk.weights_gb * 1e9))


def peak_bytes(footprint: Footprint, runs: int) -> int:
    """The last run's good checkpoint and the one that it is writing, and the others' weights."""
    return 2 * footprint.checkpoint_bytes + (runs - 1) * footprint.weights_bytes


def saves_periodically(plan: Plan) -> bool:
    return bool(plan.recipe.engine.checkpoint_minutes or plan.options.checkpoint_every)


def disk_gb(plan: Plan, runs: int) -> float | None:
    footprint = known_footprint(plan.benchmark, plan.recipe, plan.base_precision)
    if footprint is None or plan.options.quick:
        return None
    return round(peak_bytes(footprint, runs) / 1e9, 1)
