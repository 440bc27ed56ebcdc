"""Resolves a benchmark, a platform and options into a plan. Later ones take precedence.

This is where each option is decided, once: `--devices` in `nodes_and_devices`, `--precision` in
`_choose_site`, `--batch-size` in `_choose_batching`, and `--model` and `--set` in `_final_recipe`.
"""

import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

from trainmark.errors import InputError, suggest
from trainmark.files import with_home
from trainmark.plan.batching import Batching, batching_near, choose_batching, most_per_device
from trainmark.plan.benchmarks import Benchmark, find_benchmark
from trainmark.plan.convergence import epochs_to_converge, fastest_global_batch
from trainmark.plan.departures import departures
from trainmark.plan.detection import detect_platform, with_hidden_gpus
from trainmark.plan.estimates import convergence_warnings, memory_warnings
from trainmark.plan.frozen import Loader
from trainmark.plan.launcher import Placement
from trainmark.plan.layout import Site, choose_sharded_batching, laid_out
from trainmark.plan.options import Options
from trainmark.plan.own_model import OwnModelRecipe, found_facts, with_model_looked_up
from trainmark.plan.plan import Plan
from trainmark.plan.platform_names import counted_gpus
from trainmark.plan.platforms import Platform, PlatformConfig, find_platform, system_with_config
from trainmark.plan.recipe import Recipe
from trainmark.wording import counted

_MEMORY_HEADROOM = 0.85
_CPU_MEMORY_GB = 8
# A small model of the user's could fit many more, but would get no faster.
_LARGEST_OWN_BATCH = {"cuda": 512, "cpu": 32}
# On larger GPUs, the least batch would only shrink the micro-batch.
_SMALL_GPU_GB = 24


def resolve(name: str | Path, options: Options, placement: Placement | None = None) -> Plan:
    """Return the plan of a new run. `placement` is this process's, if a launcher started it."""
    return with_warnings(resolve_without_warnings(name, options, placement))


def with_warnings(plan: Plan) -> Plan:
    """Add to a finished plan's notes what its estimates give cause to warn of."""
    return plan.replace(notes=(*plan.notes, *memory_warnings(plan), *convergence_warnings(plan)))


def resolve_without_warnings(
    name: str | Path, options: Options, placement: Placement | None
) -> Plan:
    """Make all the choices of a plan. `resume.py` then puts a stored run's in their place."""
    benchmark = find_benchmark(name).under(options.ruleset)
    options = with_model_looked_up(benchmark, _normalised(options, benchmark))
    site, config, is_configured_size = _choose_site(benchmark, options, placement)
    compile = config.compile if options.compile is None else options.compile
    _check_site(benchmark, site, compile)

    base = _configured_recipe(benchmark, options, site.platform, config)
    base, context_parallel_size, batching = _choose_batching(
        benchmark, base, site, config, options, is_configured_size
    )
    recipe = _final_recipe(benchmark, base, batching.global_batch_size, options)
    _check_engine(benchmark, recipe, site, batching)

    loader, loader_notes = _choose_loader(benchmark, site.platform, options)
    is_published = (
        config.source == "published"
        and is_configured_size
        and recipe == base
        and site.precision == config.precision
        and batching.batch_size == config.batch_size
    )
    placed = laid_out(recipe, site, context_parallel_size, batching.batch_size)
    notes = _notes(base, recipe, site, placement) + _platform_notes(
        benchmark, placed, site, options
    )
    return Plan(
        locator=benchmark.locator,
        options=options,
        platform=site.platform,
        recipe=placed,
        better=benchmark.manifest.better,
        nodes=site.nodes,
        devices=site.devices,
        batch_size=batching.batch_size,
        accumulation=batching.accumulation,
        scaling=batching.scaling,
        precision=site.precision,
        loader=loader,
        compile=compile,
        may_compile=options.compile is None and "compile" not in config.model_fields_set,
        source="published" if is_published else "derived",
        reference=config.reference if recipe == base else "",
        notes=(*notes, *loader_notes),
        departures=tuple(departures(benchmark, recipe, batching.batch_size, options)),
    )


def _normalised(options: Options, benchmark: Benchmark) -> Options:
    """Give each key one spelling, and make paths absolute so that a saved plan works anywhere."""
    aliases = benchmark.manifest.aliases
    settings = {aliases.get(key, key): value for key, value in options.settings.items()}
    for key in settings.keys() & {*benchmark.recipe_class.keys_naming_files, "engine.start_from"}:
        if settings[key] and isinstance(settings[key], str | Path):
            settings[key] = str(with_home(settings[key]).absolute())
    changes: dict[str, Any] = {
        key: settings.pop(key) for key in ("batch_size", "global_batch_size") if key in settings
    }
    for key in ("data", "out", "predictions", "resume", "weights", "platform"):
        value = getattr(options, key)
        if value is not None:
            path = with_home(value).absolute()
            if key == "platform":
                changes[key] = str(path if path.is_file() else value)
            elif key == "weights":
                changes[key] = str(path if path.exists() else value)
            elif key == "data":
                changes[key] = _existing_data(path)
            else:
                changes[key] = path
    if options.ruleset:
        changes["ruleset"] = benchmark.manifest.ruleset
    return options.replace("--set", settings=settings, **changes)


def _existing_data(data: Path) -> Path:
    """Return `data`, or the `.idx` or `.bin` file that it is a prefix of, as in Megatron."""
    candidates = (data, Path(f"{data}.idx"), Path(f"{data}.bin"))
    return next(filter(os.path.exists, candidates), data)


def _choose_site(
    benchmark: Benchmark, options: Options, placement: Placement | None
) -> tuple[Site, PlatformConfig, bool]:
    """Return the site, its config, and whether that config was made for so many nodes and GPUs."""
    platform, config = _platform_and_config(benchmark, options)
    nodes, devices = nodes_and_devices(platform, options, placement)
    if placement and placement.may_have_own_gpu and not options.platform:
        platform = with_hidden_gpus(platform, devices)
    is_configured_size = (nodes, devices) == (platform.nodes, platform.devices)
    if options.leaves_batch_free and devices == platform.devices and nodes in config.on_nodes:
        config, is_configured_size = config.on_nodes[nodes], True
    precision = options.precision or config.precision or platform.fastest_precision
    return Site(platform, nodes, devices, precision), config, is_configured_size


def _platform_and_config(benchmark: Benchmark, options: Options) -> tuple[Platform, PlatformConfig]:
    if options.platform:
        platform, config = find_platform(options.platform, benchmark)
    elif (platform := detect_platform()).accelerator == "cpu":
        platform, config = find_platform("CPU", benchmark)
    else:
        config = PlatformConfig()
    if options.quick:
        config = PlatformConfig(precision=config.precision)
    return platform, config


def nodes_and_devices(
    platform: Platform, options: Options, placement: Placement | None
) -> tuple[int, int]:
    """Return the number of nodes, and of devices on each. A launcher's ranks decide both."""
    if placement is None:
        gpus = counted_gpus(options.platform)
        default_nodes = gpus.nodes if gpus else platform.nodes
        return options.nodes or default_nodes, options.devices or platform.devices
    for flag, asked, started in (
        ("--nodes", options.nodes, placement.nodes),
        ("--devices", options.devices, placement.local_size),
    ):
        if asked not in (None, started):
            ranks = counted(placement.world_size, "rank")
            raise InputError(
                f"{flag} is {asked}, but the launcher started {ranks} "
                f"on {counted(placement.nodes, 'node')}. Start one rank per device, or drop {flag}."
            )
    return placement.nodes, placement.local_size


def _check_site(benchmark: Benchmark, site: Site, compile: bool) -> None:
    site.platform.check_supports(site.precision, compile)
    if site.precision == "fp8" and not benchmark.manifest.fp8:
        raise InputError(
            f"{benchmark.name} has no layers that run in fp8. "
            f"Use --precision {site.platform.fastest_precision}."
        )


def _configured_recipe(
    benchmark: Benchmark, options: Options, platform: Platform, config: PlatformConfig
) -> Recipe:
    """Return the benchmark's recipe as the platform's config changes it."""
    recipe = benchmark.recipe(options.quick)
    if config.global_batch_size:
        recipe = recipe.rescaled(config.global_batch_size)
    return recipe.with_settings(config.recipe, f"The config for {platform.name}")


def _choose_batching(
    benchmark: Benchmark,
    base: Recipe,
    site: Site,
    config: PlatformConfig,
    options: Options,
    is_configured_size: bool,
) -> tuple[Recipe, int, Batching]:
    """Return the recipe to rescale from, the context-parallel size, and the batching."""
    manifest, world_size = benchmark.manifest, site.world_size
    points = {} if options.quick else epochs_to_converge(manifest)
    # What fits depends on the model and the sizes that the options ask for.
    asked = base
    if base.describe_sharding():
        asked = _final_recipe(benchmark, base, base.global_batch_size, options)
    if spec := asked.describe_sharding():
        return base, *choose_sharded_batching(asked, spec, site, options, config, manifest, points)

    largest, least = max(points, default=None), base.get_least_converged_batch()
    fits = _batch_that_fits(benchmark, base, site, config, options)
    has_other_nodes = site.nodes > 1 and not is_configured_size
    if points and has_other_nodes and options.leaves_batch_free and not config.scaling:
        most_per_device(largest, world_size)
        fastest = fastest_global_batch(manifest, world_size, fits)
        return base, 1, batching_near(fastest, world_size, fits, largest, least)
    if least and _takes_least_batch(site, config, options, base.global_batch_size, fits, least):
        base = base.rescaled(least)
    batching = choose_batching(
        options, world_size, fits, base.global_batch_size, config.scaling, largest, least
    )
    return base, 1, batching


def _batch_that_fits(
    benchmark: Benchmark, recipe: Recipe, site: Site, config: PlatformConfig, options: Options
) -> int:
    """Return the largest micro-batch of an unsharded model: the config's, or else an estimate."""
    platform, memory = site.platform, benchmark.manifest.memory
    most = sys.maxsize
    if found_facts(options):
        asked = _final_recipe(benchmark, recipe, recipe.global_batch_size, options)
        assert isinstance(asked, OwnModelRecipe)
        memory, most = asked.get_memory() or memory, _LARGEST_OWN_BATCH[platform.accelerator]
    if config.batch_size:
        wide = ("fp32", "tf32")
        configured_precision = config.precision or platform.fastest_precision
        is_wider = site.precision in wide and configured_precision not in wide
        return max(1, config.batch_size // 2) if is_wider else config.batch_size
    if options.quick or not memory.per_sample_gb:
        return recipe.global_batch_size
    free_gb = (platform.memory_gb or _CPU_MEMORY_GB) * _MEMORY_HEADROOM - memory.fixed_gb
    count = min(most, int(free_gb / memory.gb_per_sample(site.precision)))
    return count - count % 8 if count >= 16 else max(1, count)


def _takes_least_batch(
    site: Site, config: PlatformConfig, options: Options, recipe_batch: int, fits: int, least: int
) -> bool:
    """Return whether to train at the least known global batch instead of the recipe's.

    Small GPUs without a config do, if their micro-batches together do not exceed it.
    """
    if config.batch_size or config.global_batch_size or config.recipe or options.global_batch_size:
        return False
    has_small_gpus = (site.platform.memory_gb or _CPU_MEMORY_GB) <= _SMALL_GPU_GB
    unit = site.world_size * (options.batch_size or 1)
    divides_only_recipe_batch = least % unit != 0 and recipe_batch % unit == 0
    return has_small_gpus and site.world_size * fits <= least and not divides_only_recipe_batch


def _final_recipe(
    benchmark: Benchmark, base: Recipe, global_batch_size: int, options: Options
) -> Recipe:
    """Rescale `base` to a global batch, and apply `--model`, `--weights` and `--set`."""
    unchanged = global_batch_size == base.global_batch_size
    recipe = base if unchanged else base.rescaled(global_batch_size)
    if options.model:
        recipe = recipe.replace("--model", model=options.model)
    elif options.weights:
        recipe = recipe.for_weights(str(options.weights))
    recipe = recipe.with_settings(options.settings | found_facts(options), "--set")
    for metric in recipe.targets:
        if metric not in benchmark.manifest.metrics:
            raise InputError(
                f"{benchmark.name} has no metric {metric} to set a target on. "
                + suggest(metric, benchmark.manifest.metrics)
            )
    return recipe


def _check_engine(benchmark: Benchmark, recipe: Recipe, site: Site, batching: Batching) -> None:
    engine = recipe.engine
    if engine.half_weights and site.precision != "fp16":
        raise InputError("engine.half_weights needs --precision fp16.")
    if engine.data_parallel and site.world_size > 1:
        raise InputError("engine.data_parallel drives its GPUs from one process. Use --devices 1.")
    if (engine.data_parallel or 1) > 1 and site.platform.accelerator == "cpu":
        raise InputError("engine.data_parallel needs GPUs. On a CPU, use --devices instead.")
    if recipe.targets and (engine.synthetic_samples or not engine.evaluate):
        raise InputError("A run that does not evaluate has no target. Add --set 'targets={}'.")
    if engine.cuda_graphs and (batching.accumulation > 1 or not benchmark.manifest.static_shapes):
        raise InputError(
            "engine.cuda_graphs needs a model of static shapes (resnet50, classifier), and no "
            "gradient accumulation, since a replay overwrites the gradients. Leave it out."
        )


def _notes(base: Recipe, recipe: Recipe, site: Site, placement: Placement | None) -> list[str]:
    notes, platform = list(recipe.warnings()), site.platform
    if recipe.global_batch_size != base.global_batch_size:
        notes.append(
            f"The global batch is {recipe.global_batch_size}, not {base.global_batch_size}; "
            "the learning rate and schedule are rescaled."
        )
    if site.precision == "fp16" and platform.accelerator == "cpu":
        notes.append("Most CPUs only emulate fp16; bf16 or fp32 will be far faster.")
    if placement and platform.accelerator == "cuda" and site.devices < platform.devices:
        notes.append(
            f"The launcher started {counted(site.devices, 'rank')} on each node, though "
            f"{platform.name} has {platform.devices} GPUs. To use them all, start one rank for "
            f"each, or one process on each node with --devices {platform.devices}."
        )
    return notes


def _platform_notes(
    benchmark: Benchmark, recipe: Recipe, site: Site, options: Options
) -> list[str]:
    """Say what the plan takes for granted about the hardware, and if a named system suits it."""
    notes, platform = [], site.platform
    gpus = counted_gpus(options.platform)
    if gpus and gpus.nodes > 1 and site.world_size != gpus.nodes * gpus.devices:
        notes.append(
            f"--platform {options.platform} means {gpus.nodes} nodes of {gpus.devices} GPUs, but "
            f"this plan has {counted(site.nodes, 'node')} of {site.devices}."
        )
    keys = recipe.get_layout_keys()
    shard_nodes = (keys.shard_devices or 1) // site.devices
    sharing_nodes = (keys.context_parallelism or 1) // site.devices
    if max(1, shard_nodes) < sharing_nodes <= platform.nvlink_nodes:
        notes.append(
            f"Each sample is shared by {sharing_nodes} nodes, which should share an NVLink domain, "
            f"as sbatch --segment={sharing_nodes} ensures. If NVLink does not join your nodes, add "
            f"--set context_parallelism={site.devices}."
        )
    elif 1 < shard_nodes <= platform.nvlink_nodes:
        notes.append(
            f"The weights are sharded over {shard_nodes} nodes, which should share an NVLink "
            f"domain, as sbatch --segment={shard_nodes} ensures. If NVLink does not join your "
            f"nodes, add --set shard_devices={site.devices}."
        )
    is_default = options.leaves_batch_free and not (options.quick or options.model)
    is_whole_node = not options.platform and site.devices == platform.devices
    if is_default and is_whole_node and (system := system_with_config(platform, benchmark)):
        notes.append(
            f"These GPUs are those of {system.name}. With --platform {system.name}, the batch and "
            "the precision are its config's, which may be faster."
        )
    return notes


def _choose_loader(
    benchmark: Benchmark, platform: Platform, options: Options
) -> tuple[Loader, list[str]]:
    """Return the loader, and a note if DALI would have been the default but cannot be used."""
    if not benchmark.manifest.dali:
        if options.loader == "dali":
            raise InputError(f"{benchmark.name} has nothing for DALI to do. Leave out --loader.")
        return "torch", []
    if options.loader:
        return options.loader, []
    if platform.accelerator == "cuda" and platform.compute_capability is None:
        subject = platform.gpu.name if platform.gpu else "With no compute_capability the GPU"
        obstacle = f"{subject} is not NVIDIA's"
    elif not dali_is_installed():
        obstacle = "DALI is not installed"
    else:
        return "dali", []
    return "torch", [f"{obstacle}, so the torch loader is used."]


def dali_is_installed() -> bool:
    try:
        return importlib.util.find_spec("nvidia.dali") is not None
    except ModuleNotFoundError:
        return False
