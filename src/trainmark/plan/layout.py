"""Lays a model out on GPUs: its shards, its context parallelism, its activation checkpointing."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from trainmark.errors import InputError
from trainmark.plan.batching import Batching, choose_batching, most_per_device
from trainmark.plan.benchmarks import Manifest
from trainmark.plan.convergence import AS_FAST, relative_time
from trainmark.plan.frozen import Precision
from trainmark.plan.options import Options
from trainmark.plan.platforms import Platform, PlatformConfig
from trainmark.plan.recipe import Recipe, ShardingSpec

#: For each parameter: the weight, its gradient and AdamW's two moments, in 32 bits each.
STATE_BYTES = 16
#: For CUDA's context, NCCL's buffers and the allocator's gaps.
_OVERHEAD_GB = 3
_USABLE_SHARE = 0.95
_CPU_MEMORY_GB = 16
#: An allowance for the all-to-alls around attention.
_CONTEXT_PARALLEL_COST = 1.05


@dataclass(frozen=True)
class Layout:
    """How a plan spreads its model and its batch over the ranks. Every plan has one."""

    #: Whether the benchmark can shard its model, even if this plan has only one rank.
    is_shardable: bool
    #: Whether FSDP holds the model in this plan.
    is_sharded: bool
    #: How many ranks share one copy of the weights.
    shard_size: int
    #: How many ranks share each sample.
    context_parallel_size: int
    #: How many different batches the ranks have. Ranks that share a sample count as one.
    data_parallel_size: int
    #: How many layers are under activation checkpointing.
    checkpointed_layers: int
    #: The type in which gradients are reduced across ranks.
    reduce_precision: Literal["fp32", "fp16", "bf16"]
    #: An estimate for each GPU, or None if the benchmark gives no means to make one.
    memory_gb: float | None


@dataclass(frozen=True)
class Site:
    """The hardware on which a model is laid out, and the precision in which it trains."""

    platform: Platform
    nodes: int
    devices: int
    precision: Precision

    @property
    def world_size(self) -> int:
        return self.nodes * self.devices

    @property
    def nodes_in_a_domain(self) -> int:
        """The most neighbouring nodes that can share shards, with no group in two NVLink domains.

        Such groups must divide the job, and also a domain if the job needs more than one.
        """
        domain = self.platform.nvlink_nodes
        return self.nodes if self.nodes <= domain else math.gcd(self.nodes, domain)

    @property
    def domain_size(self) -> int:
        """The ranks of those nodes."""
        return self.nodes_in_a_domain * self.devices

    def holds(self, recipe: Recipe, batch_size: int) -> bool:
        """Return whether a shardable model fits, by estimate. Any other is taken to fit."""
        needed_gb = sharded_memory_gb(recipe, batch_size, self.precision)
        usable_gb = _USABLE_SHARE * (self.platform.memory_gb or _CPU_MEMORY_GB)
        return needed_gb is None or needed_gb <= usable_gb


def layout_of(recipe: Recipe, site: Site, batch_size: int, unsharded_gb: float | None) -> Layout:
    """Return the layout that a resolved recipe's keys describe."""
    keys, engine = recipe.get_layout_keys(), recipe.engine
    is_shardable = recipe.describe_sharding() is not None
    context_parallel_size = keys.context_parallelism or 1
    usual_reduction: Literal["fp32", "fp16"] = "fp16" if engine.half_weights else "fp32"
    return Layout(
        is_shardable=is_shardable,
        is_sharded=is_shardable and (site.world_size > 1 or engine.always_distribute),
        shard_size=keys.shard_devices or 1,
        context_parallel_size=context_parallel_size,
        data_parallel_size=site.world_size // context_parallel_size,
        checkpointed_layers=keys.recomputed_layers or 0,
        reduce_precision="bf16" if keys.narrow_exchange else usual_reduction,
        memory_gb=sharded_memory_gb(recipe, batch_size, site.precision) or unsharded_gb,
    )


def sharded_memory_gb(recipe: Recipe, batch_size: int, precision: Precision) -> float | None:
    """Estimate each GPU's memory. tests/null_cuda holds this against the allocator's count."""
    spec, keys = recipe.describe_sharding(), recipe.get_layout_keys()
    if spec is None:
        return None
    value_bytes = 4 if precision in ("fp32", "tf32") else 2
    shard_size = keys.shard_devices or 1
    state = STATE_BYTES * spec.trained_parameters / shard_size
    if spec.frozen_parameters:
        frozen_bytes = 1 if precision == "fp8" else value_bytes
        # A gathered block, and what FSDP has received of it and of the next. Without shards, it
        # is the embeddings' further bits, and the copy of a matrix that is transposed or widened.
        passing = (3 if shard_size > 1 else 2) * spec.largest_block
        state += frozen_bytes * (spec.frozen_parameters / shard_size + passing)
    elif shard_size > 1:
        # A gathered block and its gradient, and the gradient's two copies for the reduce-scatter.
        state += spec.largest_block * (2 * value_bytes + 8)
    elif value_bytes == 2:
        state += 2 * spec.parameters
    sizes = spec.activations(batch_size, keys.context_parallelism or 1, value_bytes)
    uncheckpointed = max(0, spec.layers - (keys.recomputed_layers or 0))
    # The layer that is being recomputed has all its activations too.
    whole_layers = min(spec.layers, uncheckpointed + 1)
    activations = spec.layers * sizes.kept_per_layer + whole_layers * sizes.recomputable_per_layer
    return round((state + activations + sizes.loss) / 2**30 + _OVERHEAD_GB, 1)


def choose_sharded_batching(
    recipe: Recipe,
    spec: ShardingSpec,
    site: Site,
    options: Options,
    config: PlatformConfig,
    manifest: Manifest,
    points: dict[int, float],
) -> tuple[int, Batching]:
    """Return the context-parallel size, and the batch of each group that shares its samples."""
    for key in ("zero", "data_parallel", "half_weights"):
        if getattr(recipe.engine, key):
            raise InputError(f"engine.{key} does not go with a sharded model. Leave it out.")
    splits, largest = _context_parallel_sizes(recipe, spec, site), max(points, default=None)
    is_configured = (
        config.scaling or config.global_batch_size or "global_batch_size" in config.recipe
    )
    if points and options.leaves_batch_free and not is_configured:
        split, fastest = _fastest(manifest, points, site.world_size, splits)
        groups = site.world_size // split
        fits = config.batch_size or _batch_that_fits(recipe, spec, site, split)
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
    fits = config.batch_size or _batch_that_fits(recipe, spec, site, split)
    groups = site.world_size // split
    least = recipe.get_least_converged_batch()
    return split, choose_batching(options, groups, fits, wanted, config.scaling, largest, least)


def _context_parallel_sizes(recipe: Recipe, spec: ShardingSpec, site: Site) -> list[int]:
    asked = recipe.get_layout_keys().context_parallelism
    if asked is None:
        # Frozen weights need few shards, which leaves the links between nodes to the samples.
        near = site.domain_size if spec.frozen_parameters else site.devices
        sizes = [size for size in spec.context_parallel_sizes if near % size == 0]
        # Sharing a sample also shares its activations, which may be the only way to fit.
        return [size for size in sizes if site.holds(laid_out(recipe, site, size, 1), 1)] or sizes
    possible = [size for size in spec.context_parallel_sizes if site.world_size % size == 0]
    if asked not in possible:
        raise InputError(
            f"context_parallelism is {asked}, but it must divide the devices, and the model must "
            f"be able to split a sample so. Choose from: {', '.join(map(str, possible))}."
        )
    return [asked]


def _fastest(
    manifest: Manifest, points: dict[int, float], world_size: int, splits: list[int]
) -> tuple[int, int]:
    """Return the context-parallel size and global batch that should reach the target soonest."""
    most_per_device(max(points), world_size // splits[-1])
    times = {}
    for split in splits:
        cost = _CONTEXT_PARALLEL_COST if split > 1 else 1
        for batch in range(min(points), max(points) + 1):
            if batch % (world_size // split) == 0:
                times[batch, split] = cost * relative_time(manifest, batch, batch / world_size)
    soonest = min(times.values())
    near = [choice for choice, time in times.items() if time <= AS_FAST * soonest]
    # The reference's hyperparameters are known only at its own points.
    at_points = [(batch, split) for batch, split in near if batch in points]
    batch, split = min(at_points or near)
    return split, batch


def _batch_that_fits(recipe: Recipe, spec: ShardingSpec, site: Site, split: int) -> int:
    """Return the largest micro-batch that needs no activation checkpointing or wider sharding."""
    narrowest = _shard_sizes(recipe, site)[0]
    simplest = recipe.replace(context_parallelism=split, shard_devices=narrowest)
    sizes = range(int(spec.saturating_batch * split), 1, -1)
    return next((size for size in sizes if site.holds(simplest, size)), 1)


def _shard_sizes(recipe: Recipe, site: Site) -> list[int]:
    if asked := recipe.get_layout_keys().shard_devices:
        if site.world_size % asked:
            raise InputError(
                f"shard_devices is {asked}, which does not divide the {site.world_size} devices. "
                "Choose a number that does."
            )
        return [asked]
    # NVLink makes one node of a domain. Shards leave it only if the model needs their memory.
    least = site.nodes_in_a_domain
    node_counts = [
        nodes for nodes in range(least, site.nodes + 1, least) if site.nodes % nodes == 0
    ]
    sizes = [nodes * site.devices for nodes in node_counts]
    return [size for size in sizes if size > 1] or [1]


def laid_out(recipe: Recipe, site: Site, context_parallel_size: int, batch_size: int) -> Recipe:
    """Return `recipe` with its layout keys filled in, if its model is shardable.

    It gets the fastest layout that fits, or else the one that takes the least memory.
    """
    spec, keys = recipe.describe_sharding(), recipe.get_layout_keys()
    if spec is None:
        return recipe
    if keys.narrow_exchange and site.precision not in ("bf16", "fp8"):
        raise InputError("narrow_exchange needs --precision bf16 or fp8.")
    for checkpointed, shard_size in _by_preference(recipe, spec, site):
        candidate = recipe.replace(
            context_parallelism=context_parallel_size,
            shard_devices=shard_size,
            recomputed_layers=checkpointed,
        )
        if site.holds(candidate, batch_size):
            break
    return candidate


def _by_preference(recipe: Recipe, spec: ShardingSpec, site: Site) -> Iterator[tuple[int, int]]:
    """Yield pairs of checkpointed layers and shard size, from the fastest to the smallest."""
    keys, sizes = recipe.get_layout_keys(), _shard_sizes(recipe, site)
    counts = range(spec.layers + 1) if keys.recomputed_layers is None else [keys.recomputed_layers]
    if spec.frozen_parameters and not keys.shard_devices:
        # Gathering frozen weights is all but the whole of the traffic. So it is best left out, and
        # over the network it would cost more than any activation checkpointing.
        within = [size for size in range(1, site.domain_size + 1) if site.domain_size % size == 0]
        yield from itertools.product(counts, within)
    yield from itertools.product(counts, sizes)


def model_sizes(recipe: Recipe) -> tuple[str, ...]:
    """Return the models that can stand in for the recipe's, from the largest to the smallest."""
    spec = recipe.describe_sharding()
    return spec.model_sizes if spec and spec.model_sizes else (recipe.model,)


def largest_model_that_fits(recipe: Recipe, site: Site) -> str | None:
    """Return the largest size of a shardable model that fits with one sample on each GPU."""
    for model in model_sizes(recipe):
        unpinned = recipe.replace(model=model, shard_devices=None, recomputed_layers=None)
        if site.holds(laid_out(unpinned, site, 1, 1), 1):
            return model
    return None
