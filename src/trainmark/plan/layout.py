"""Lays a sharded model out on devices: its batch, its shards, and what it recomputes."""

from dataclasses import dataclass

from trainmark.errors import InputError
from trainmark.plan.batching import Batching, choose_batching, most_per_device
from trainmark.plan.benchmarks import Manifest
from trainmark.plan.convergence import AS_FAST, relative_time
from trainmark.plan.frozen import Precision
from trainmark.plan.options import Options
from trainmark.plan.platforms import Platform, PlatformConfig
from trainmark.plan.sharded_recipe import ShardedRecipe

_USABLE_SHARE = 0.95
_CPU_MEMORY_GB = 16
# An allowance for trading tokens around attention.
_SPLIT_COST = 1.05


@dataclass(frozen=True)
class Site:
    platform: Platform
    nodes: int
    devices: int
    precision: Precision

    @property
    def world_size(self) -> int:
        return self.nodes * self.devices

    def holds(self, recipe: ShardedRecipe, batch_size: int) -> bool:
        usable_gb = _USABLE_SHARE * (self.platform.memory_gb or _CPU_MEMORY_GB)
        return recipe._memory_gb(batch_size, self.precision) <= usable_gb


def choose_split_batching(
    recipe: ShardedRecipe,
    site: Site,
    options: Options,
    config: PlatformConfig,
    manifest: Manifest,
    points: dict[int, float],
) -> tuple[int, Batching]:
    """How many devices share each sample, and the batch of each such group."""
    _check_engine(recipe)
    splits, largest = _allowed_splits(recipe, site), max(points, default=None)
    is_pinned = options.scaling or options.batch_size or options.global_batch_size
    is_configured = (
        config.scaling or config.global_batch_size or "global_batch_size" in config.recipe
    )
    if points and not (is_pinned or is_configured):
        split, fastest = _fastest(manifest, points, site.world_size, splits)
        groups = site.world_size // split
        fits = config.batch_size or _batch_that_fits(recipe, site, split)
        asked = options.replace(global_batch_size=fastest)
        return split, choose_batching(asked, groups, fits, fastest, "rescale")

    wanted = options.global_batch_size or recipe.global_batch_size
    is_kept = options.global_batch_size or (options.scaling or config.scaling) != "rescale"

    def suits(split: int) -> bool:
        groups = site.world_size // split
        if options.global_batch_size or (is_kept and not options.batch_size):
            return wanted % (groups * (options.batch_size or 1)) == 0
        return groups <= (largest or groups)

    split = next(filter(suits, splits), splits[0])
    fits = config.batch_size or _batch_that_fits(recipe, site, split)
    groups = site.world_size // split
    least = recipe._least_known_batch()
    return split, choose_batching(options, groups, fits, wanted, config.scaling, largest, least)


def _check_engine(recipe: ShardedRecipe) -> None:
    for key in ("zero", "data_parallel", "half_weights"):
        if getattr(recipe.engine, key):
            raise InputError(f"engine.{key} does not go with a sharded model. Leave it out.")


def _allowed_splits(recipe: ShardedRecipe, site: Site) -> list[int]:
    if (asked := recipe.context_parallelism) is None:
        return [split for split in recipe._splits() if site.devices % split == 0]
    possible = [split for split in recipe._splits() if site.world_size % split == 0]
    if asked not in possible:
        raise InputError(
            f"context_parallelism is {asked}, but it must divide the devices, the key heads and "
            f"the sequence. Choose from: {', '.join(map(str, possible))}."
        )
    return [asked]


def _fastest(
    manifest: Manifest, points: dict[int, float], world_size: int, splits: list[int]
) -> tuple[int, int]:
    """The split and global batch that should reach the target soonest."""
    most_per_device(max(points), world_size // splits[-1])
    times = {
        (batch, split): relative_time(manifest, batch, batch / world_size)
        * (_SPLIT_COST if split > 1 else 1)
        for split in splits
        for batch in range(min(points), max(points) + 1)
        if batch % (world_size // split) == 0
    }
    soonest = min(times.values())
    near = [choice for choice, time in times.items() if time <= AS_FAST * soonest]
    # The reference's hyperparameters are known only at its own points.
    batch, split = min(near, key=lambda choice: (choice[0] not in points, choice))
    return split, batch


def _batch_that_fits(recipe: ShardedRecipe, site: Site, split: int) -> int:
    """More than one sample only where that costs no recomputing, and no wider sharding."""
    narrowest = _shard_counts(recipe, site)[0]
    plain = recipe.replace(context_parallelism=split, shard_devices=narrowest)
    sizes = range(recipe._largest_pass(split), 1, -1)
    return next((size for size in sizes if site.holds(plain, size)), 1)


def _shard_counts(recipe: ShardedRecipe, site: Site) -> list[int]:
    if asked := recipe.shard_devices:
        if site.world_size % asked:
            raise InputError(
                f"shard_devices is {asked}, which does not divide the {site.world_size} devices. "
                "Choose a number that does."
            )
        return [asked]
    counts = (nodes * site.devices for nodes in range(1, site.nodes + 1) if site.nodes % nodes == 0)
    return [count for count in counts if count > 1] or [1]


def laid_out(recipe: ShardedRecipe, site: Site, split: int, batch_size: int) -> ShardedRecipe:
    """With the fewest recomputed layers, and then the fewest shards. It may still not fit."""
    if recipe.narrow_exchange and site.precision not in ("bf16", "fp8"):
        raise InputError("narrow_exchange needs --precision bf16 or fp8.")
    asked, layers = recipe.recomputed_layers, recipe._needs(batch_size, split, 2).layers
    layouts = [
        recipe.replace(
            context_parallelism=split, shard_devices=shards, recomputed_layers=recomputed
        )
        for recomputed in (range(layers + 1) if asked is None else [asked])
        for shards in _shard_counts(recipe, site)
    ]
    return next((own for own in layouts if site.holds(own, batch_size)), layouts[-1])


def largest_model_that_fits(recipe: ShardedRecipe, site: Site) -> str | None:
    """With one sample on each device."""
    for model in recipe._models():
        free = recipe.replace(model=model, shard_devices=None, recomputed_layers=None)
        if site.holds(laid_out(free, site, 1, 1), 1):
            return model
    return None
