"""Rough, generous estimates of what a plan needs, to ask of a queue before anything has run."""

import math

from trainmark.plan.convergence import relative_time
from trainmark.plan.layout import largest_model_that_fits
from trainmark.plan.plan import Plan
from trainmark.plan.platforms import Platform, PlatformConfig, find_platform, walltime_yardstick

DEFAULT_MINUTES = 60
_SET_UP_MINUTES = 15
# A generation's smaller GPUs, such as the L4 or the T4, are that much slower than its largest.
_UNKNOWN_GPU_FACTOR = 3


def memory_gb(plan: Plan) -> float | None:
    """Going away in a moment."""
    return plan.layout.memory_gb


def memory_warnings(plan: Plan) -> list[str]:
    needed, there = plan.layout.memory_gb, plan.platform.memory_gb
    if not plan.should_fit(plan.batch_size):
        has = (
            f"Each GPU has {there:g}, which is too little." if there else "That is much for a CPU."
        )
        needs = f"{plan.recipe.model} needs an estimated {needed:g} GB on each device."
        return [f"Warning: {needs} {has} {memory_advice(plan)}"]
    if needed is None or there is None or needed <= there:
        return []
    return [
        f"Warning: a batch of {plan.batch_size} needs an estimated {needed:g} GB, and each GPU has "
        f"{there:g}. Give --global-batch-size instead of --batch-size, for gradient accumulation."
    ]


def memory_advice(plan: Plan) -> str:
    """Say what to do about a shardable model that does not fit."""
    model = largest_model_that_fits(plan.recipe, plan.site)
    if model is None:
        return "Use more devices, or --quick."
    if model == plan.recipe.model:
        return "It fits if you leave the batch, shard_devices and recomputed_layers to trainmark."
    return f"Use more devices, or a size that fits: --model {model}."


def trial_minutes(plan: Plan) -> int:
    """A platform's own allowance, scaled to this plan's GPUs and batch."""
    if plan.options.quick or plan.platform.accelerator == "cpu":
        return DEFAULT_MINUTES
    platform, config, factor = _yardstick(plan)
    if config.walltime_minutes is None:
        return DEFAULT_MINUTES
    manifest, gpus = plan.benchmark.manifest, platform.nodes * platform.devices
    if (gpus, factor) == (plan.device_count, 1):
        return config.walltime_minutes
    batch = config.recipe.get("global_batch_size") or config.global_batch_size
    batch = batch or plan.benchmark.recipe(quick=False).global_batch_size
    theirs = relative_time(manifest, batch, min(config.batch_size or batch, batch / gpus)) / gpus
    per_device = plan.batch_size / plan.layout.context_parallel_size
    ours = relative_time(manifest, plan.recipe.global_batch_size, per_device)
    minutes = factor * config.walltime_minutes * ours / plan.device_count / theirs
    return _SET_UP_MINUTES + math.ceil(minutes)


def _yardstick(plan: Plan) -> tuple[Platform, PlatformConfig, int]:
    if plan.options.platform:
        platform, config = find_platform(plan.options.platform, plan.benchmark)
        if config.walltime_minutes:
            return platform, config, 1
    name = walltime_yardstick(plan.platform)
    return *find_platform(name, plan.benchmark), _UNKNOWN_GPU_FACTOR
