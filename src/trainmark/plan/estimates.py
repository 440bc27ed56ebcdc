"""Estimates what a plan needs before anything has run: disk, steps and memory."""

from dataclasses import replace
from typing import NamedTuple

from trainmark.plan.benchmarks import Benchmark
from trainmark.plan.convergence import epochs_to_converge, nearest_batch, reference_steps
from trainmark.plan.frozen import Precision
from trainmark.plan.layout import largest_model_that_fits
from trainmark.plan.own_model import LAYERS, OwnModelRecipe
from trainmark.plan.plan import Plan
from trainmark.plan.recipe import Footprint, Recipe
from trainmark.wording import counted

#: Published schedules differ from the reference's by less, and converge no later for it.
CLEARLY_LONGER = 1.25


def known_footprint(benchmark: Benchmark, recipe: Recipe, precision: Precision) -> Footprint | None:
    """Return the sizes of a run's files, if a formula or the manifest gives them for its model."""
    if by_formula := recipe.estimate_footprint(precision):
        return by_formula
    disk = benchmark.manifest.disk
    if disk is None or recipe.model != benchmark.recipe(quick=False).model:
        return None
    return Footprint(round(disk.checkpoint_gb * 1e9), round(disk.weights_gb * 1e9))


def peak_bytes(footprint: Footprint, runs: int) -> int:
    """Return the most that a set takes: two checkpoints of its last run, and earlier weights."""
    return 2 * footprint.checkpoint_bytes + (runs - 1) * footprint.weights_bytes


def saves_periodically(plan: Plan) -> bool:
    return bool(plan.recipe.engine.checkpoint_minutes or plan.options.checkpoint_every)


def disk_gb(plan: Plan, runs: int) -> float | None:
    """Estimate the room that a set of runs takes on the disk."""
    footprint = known_footprint(plan.benchmark, plan.recipe, plan.base_precision)
    if footprint is None or plan.options.quick:
        return None
    return round(peak_bytes(footprint, runs) / 1e9, 1)


class ReferenceMean(NamedTuple):
    """When the reference converged on average, in the steps of one plan."""

    steps: int
    #: The batch of the convergence point nearest to the plan.
    global_batch_size: int
    #: The plan's last evaluation that counts, or 0 if there is none.
    last_counted_step: int

    @property
    def is_out_of_reach(self) -> bool:
        return self.last_counted_step < self.steps


def reference_mean(plan: Plan, train_samples: int) -> ReferenceMean | None:
    """Return when the reference converged, or None if the rules do not say so of this recipe."""
    recipe, official = plan.recipe, plan.benchmark.recipe(quick=False)
    is_official_goal = recipe.targets == official.targets and recipe.model == official.model
    manifest = plan.benchmark.manifest
    if plan.options.quick or not is_official_goal:
        return None
    if (steps := reference_steps(manifest, recipe, train_samples)) is None:
        return None
    nearest = nearest_batch(epochs_to_converge(manifest), recipe.global_batch_size)
    schedule = recipe.schedule(train_samples)
    # A run also evaluates at its last step, but the rules count only the scheduled evaluations.
    last_step = plan.schedule(train_samples).max_steps
    counted = [step for step in schedule.evaluation_steps if step <= last_step]
    return ReferenceMean(steps, nearest, max(counted, default=0))


def convergence_warnings(plan: Plan) -> list[str]:
    """Warn of a global batch or a schedule with which the reference would not converge."""
    mean = reference_mean(plan, plan.recipe.train_samples)
    if mean is None:
        return []
    warnings, batch = [], plan.recipe.global_batch_size
    least = plan.benchmark.recipe(quick=False).get_least_converged_batch()
    if least and batch < least:
        warnings.append(
            f"Warning: no run is known to have converged at a global batch of {batch:,}. The least "
            f"known is {least:,}, which gradient accumulation gives in the same memory."
        )
    if mean.is_out_of_reach:
        last = mean.last_counted_step
        ending = (
            f"the last evaluation that counts is at step {last:,}"
            if last
            else "the run ends before the first evaluation that counts"
        )
        warnings.append(
            f"Warning: {ending}, but the reference's mean to converge is at step {mean.steps:,}. "
            "The run will probably miss its target. Train for longer."
        )
    return warnings


class Forecast(NamedTuple):
    """How many steps a run is expected to take."""

    steps: int
    #: What that rests on, in words.
    basis: str


def steps_to_converge(plan: Plan, train_samples: int) -> Forecast:
    """Expect the whole schedule, unless the rules say when this recipe reaches its target."""
    max_steps, mean = plan.schedule(train_samples).max_steps, reference_mean(plan, train_samples)
    if mean is None:
        return Forecast(max_steps, "the whole schedule; a run that meets its target stops sooner")
    if mean.is_out_of_reach:
        return Forecast(max_steps, "the whole schedule, which ends before the reference converged")
    basis = f"the reference's mean to converge at a global batch of {mean.global_batch_size:,}"
    stretch = schedule_stretch(plan, train_samples)
    if stretch < CLEARLY_LONGER:
        return Forecast(mean.steps, basis)
    # The target is met only once the learning rate has fallen.
    stretched = min(max_steps, round(stretch * mean.steps))
    return Forecast(stretched, f"{basis}, stretched to a schedule {stretch:.1f} times as long")


def schedule_stretch(plan: Plan, train_samples: int) -> float:
    """Return how many times as long the plan's schedule is as the default one at its batch."""
    usual = plan.benchmark.recipe(quick=False).rescaled(plan.recipe.global_batch_size)
    return end_of_decay(plan.recipe, train_samples) / end_of_decay(usual, train_samples)


def end_of_decay(recipe: Recipe, train_samples: int) -> int:
    """Return the step at which the learning rate has finished falling."""
    schedule = recipe.schedule(train_samples)
    if isinstance(schedule.decay_steps, int):
        return max(1, min(schedule.max_steps, schedule.warmup_steps + schedule.decay_steps))
    return max((1, *schedule.decay_steps))


def memory_warnings(plan: Plan) -> list[str]:
    """Warn of a plan whose estimated memory exceeds the device's."""
    needed, there = plan.layout.memory_gb, plan.platform.memory_gb
    if not plan.should_fit(plan.batch_size):
        has = (
            f"Each GPU has {there:g}, which is too little." if there else "That is much for a CPU."
        )
        needs = f"{plan.recipe.model} needs an estimated {needed:g} GB on each device."
        return [f"Warning: {needs} {has} {memory_advice(plan)}"]
    if needed is None or there is None or needed <= there:
        return []
    if plan.batch_size == 1:
        return [
            f"Warning: {plan.recipe.model} needs an estimated {needed:g} GB for one sample, and "
            f"each GPU has {there:g}. Choose a smaller model, or a smaller input."
        ]
    return [
        f"Warning: a batch of {plan.batch_size} needs an estimated {needed:g} GB, and each GPU has "
        f"{there:g}. Give --global-batch-size instead of --batch-size, for gradient accumulation."
    ]


def memory_advice(plan: Plan) -> str:
    """Say what to do about a shardable model that does not fit."""
    model = largest_model_that_fits(plan.recipe, plan.site)
    if model is None and isinstance(plan.recipe, OwnModelRecipe):
        return _advice_on_own_model(plan)
    if model is None:
        return "Use more devices, or --quick."
    if model == plan.recipe.model:
        return "It fits if you leave the batch, shard_devices and recomputed_layers to trainmark."
    return f"Use more devices, or a size that fits: --model {model}."


def _advice_on_own_model(plan: Plan) -> str:
    otherwise = f"lower --set max_length, or time its first layers with --set {LAYERS}=N"
    devices = max(plan.devices, plan.platform.devices)
    for nodes in (2**power for power in range(9)) if plan.platform.accelerator == "cuda" else ():
        if largest_model_that_fits(plan.recipe, replace(plan.site, nodes=nodes, devices=devices)):
            size = f"{counted(nodes, 'node')} of {counted(devices, 'GPU')}"
            return f"It should fit on {size}. Otherwise {otherwise}."
    return f"Use larger devices, {otherwise}."
