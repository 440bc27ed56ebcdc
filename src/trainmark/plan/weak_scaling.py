"""Plans for `accept` and `selftest`, in which each device has the same batch size at any scale."""

from trainmark.plan.benchmarks import find_benchmark
from trainmark.plan.detection import detect_platform
from trainmark.plan.layout import Site, laid_out, largest_model_that_fits, model_sizes
from trainmark.plan.options import Options
from trainmark.plan.plan import Plan
from trainmark.plan.platforms import find_platform
from trainmark.plan.recipe import Recipe
from trainmark.plan.resolve import resolve

_QUICK_BATCH = 32


def is_cpu(locator: str, options: Options) -> bool:
    """Say whether the benchmark would train on a CPU with these options."""
    if options.platform:
        return find_platform(options.platform, find_benchmark(locator))[0].accelerator == "cpu"
    return detect_platform().accelerator == "cpu"


def plan_for(locator: str, options: Options, nodes: int = 1, devices: int = 1) -> Plan:
    """Plan the benchmark for one device, and repeat that work on each of `nodes` x `devices`."""
    # One step of a full model takes a CPU minutes.
    quick = options.quick or is_cpu(locator, options)
    options = options.replace(quick=quick, nodes=1, devices=1, scaling="rescale", loader="torch")
    alone = resolve(locator, options)
    if quick and alone.batch_size > _QUICK_BATCH:
        alone = resolve(locator, options.replace(batch_size=_QUICK_BATCH))
    count = nodes * devices
    recipe = alone.recipe
    if alone.layout.is_shardable:
        if not quick:
            alone = resolve(locator, options.replace(batch_size=1))
        recipe = _sharded_within_a_node(alone, devices)
    # The learning rate stays that of one device, since one scaled to thousands would diverge.
    recipe = recipe.replace(
        global_batch_size=recipe.global_batch_size * count,
        train_samples=recipe.train_samples * count,
    )
    return alone.replace(nodes=nodes, devices=devices, recipe=recipe)


def _sharded_within_a_node(alone: Plan, devices: int) -> Recipe:
    """Shard the model over one node, at the largest size that fits unless the user set one."""
    site = Site(alone.platform, 1, devices, alone.precision)
    recipe = alone.recipe.replace(shard_devices=None, recomputed_layers=None)
    if not (alone.options.quick or "model" in alone.options.settings):
        recipe = recipe.replace(
            model=largest_model_that_fits(recipe, site) or model_sizes(recipe)[-1]
        )
    return laid_out(recipe, site, 1, alone.batch_size)
