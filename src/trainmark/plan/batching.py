"""Splits a global batch over devices and gradient accumulation."""

import sys
from dataclasses import dataclass
from math import ceil

from trainmark.errors import InputError
from trainmark.plan.frozen import Scaling
from trainmark.plan.options import Options
from trainmark.wording import counted


@dataclass(frozen=True)
class Batching:
    """How a global batch is made of each device's micro-batches."""

    batch_size: int
    accumulation: int
    global_batch_size: int
    scaling: Scaling


def choose_batching(
    options: Options,
    world_size: int,
    fits: int,
    recipe_batch: int,
    policy: Scaling | None,
    largest: int | None = None,
    least: int | None = None,
) -> Batching:
    """Choose the micro-batch, the gradient accumulation and the global batch.

    What the user pinned is honoured or refused. Otherwise the recipe's global batch is kept
    where the devices divide it, because its convergence is known. `fits` is the largest
    micro-batch for one device, and `policy` is the config's preference. No global batch that is
    chosen here exceeds `largest`, or lies below `least`.
    """
    # A platform file may name a smaller batch, and `--scaling rescale` asks for no accumulation.
    least = 1 if options.scaling == "rescale" else min(least or 1, recipe_batch)
    scaling = options.scaling or policy or "keep-batch"
    wanted = options.global_batch_size or recipe_batch
    unit = world_size * (options.batch_size or 1)
    if options.global_batch_size or scaling == "keep-batch":
        if wanted % unit == 0:
            return _split(wanted, world_size, options.batch_size or fits, scaling)
        if options.global_batch_size or options.scaling:
            raise InputError(_indivisible(wanted, world_size, options))
        if not options.batch_size:
            return batching_near(wanted, world_size, fits, largest, least)
    batch_size = options.batch_size or min(fits, most_per_device(largest, world_size))
    accumulation = ceil(least / (batch_size * world_size))
    if accumulation > 1 and not options.batch_size:
        return choose_batching(options, world_size, fits, least, "keep-batch", largest, least)
    return Batching(batch_size, accumulation, batch_size * accumulation * world_size, "rescale")


def batching_near(
    wanted: int, world_size: int, fits: int, largest: int | None, least: int | None
) -> Batching:
    """Return the batching nearest to a global batch that the devices may not divide."""
    least_per_device = ceil((least or 1) / world_size)
    nearest = max(least_per_device, round(wanted / world_size))
    accumulation = ceil(nearest / fits)
    most = most_per_device(largest, world_size) // accumulation
    batch_size = max(
        ceil(least_per_device / accumulation), min(round(nearest / accumulation), most)
    )
    return Batching(batch_size, accumulation, batch_size * accumulation * world_size, "rescale")


def most_per_device(largest: int | None, world_size: int) -> int:
    """Return each device's share of the largest global batch, which must be a sample or more."""
    if largest is None:
        return sys.maxsize
    if world_size > largest:
        raise InputError(
            f"The rules have no convergence point above a global batch of {largest:,}, which is "
            f"less than a sample for each of {world_size:,} devices. Use at most {largest:,} "
            f"devices, or ask for an open run with --global-batch-size {world_size}."
        )
    return largest // world_size


def _split(global_batch_size: int, world_size: int, largest: int, scaling: Scaling) -> Batching:
    per_device = global_batch_size // world_size
    batch_size = largest_divisor(per_device, largest)
    return Batching(batch_size, per_device // batch_size, global_batch_size, scaling)


def largest_divisor(number: int, limit: int) -> int:
    """Return the largest divisor of `number` that does not exceed `limit`."""
    return next(size for size in range(min(number, limit), 0, -1) if number % size == 0)


def _indivisible(wanted: int, world_size: int, options: Options) -> str:
    unit = world_size * (options.batch_size or 1)
    parts = counted(world_size, "device")
    if options.batch_size:
        parts += f" at {options.batch_size} each"
    fix = f"Use --global-batch-size {max(1, round(wanted / unit)) * unit}"
    if options.batch_size and wanted % world_size == 0:
        fix += f", or --batch-size {largest_divisor(wanted // world_size, options.batch_size)}"
    if not options.global_batch_size:
        fix += ", or --scaling rescale"
    return f"A global batch of {wanted} does not divide over {parts}. {fix}."
