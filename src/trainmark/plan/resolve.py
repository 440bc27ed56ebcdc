"""Resolves benchmark, platform and options, in that order of rising precedence."""

import importlib.util
import os
from pathlib import Path
from typing import Any, TypeVar

from trainmark.errors import InputError, suggest
from trainmark.plan.batching import batching_near, choose_batching, most_per_device
from trainmark.plan.benchmarks import Benchmark, find_benchmark
from trainmark.plan.convergence import epochs_to_converge, fastest_global_batch
from trainmark.plan.departures import departures
from trainmark.plan.detection import detect_platform
from trainmark.plan.estimates import convergence_warnings, memory_warnings
from trainmark.plan.frozen import Loader, Precision
from trainmark.plan.launcher import Placement
from trainmark.plan.layout import Site, choose_sharded_batching, laid_out
from trainmark.plan.options import Options
from trainmark.plan.plan import Plan
from trainmark.plan.platforms import Platform, PlatformConfig, find_platform
from trainmark.plan.recipe import Recipe
from trainmark.wording import counted

RecipeT = TypeVar("RecipeT", bound=Recipe)
_MEMORY_HEADROOM = 0.85
_CPU_MEMORY_GB = 8
# On larger GPUs, the least batch would only shrink each pass.
_SMALL_GPU_GB = 24


def resolve(name: str | Path, options: Options, placement: Placement | None = None) -> Plan:
    benchmark = find_benchmark(name).under(options.ruleset)
    options = _normalised(options, benchmark)
    platform, config = _platform_and_config(benchmark, options)
    nodes, devices = _topology(platform, options, placement)
    made_for = platform.nodes, platform.devices
    is_batch_free = not (options.scaling or options.batch_size or options.global_batch_size)
    if is_batch_free and devices == platform.devices and nodes in config.on_nodes:
        config, made_for = config.on_nodes[nodes], (nodes, devices)
    precision = options.precision or config.precision or platform.fastest_precision
    compile = config.compile if options.compile is None else options.compile
    platform.check_supports(precision, compile)
    if precision == "fp8" and not benchmark.manifest.fp8:
        raise InputError(
            f"{benchmark.name} has no layers that run in fp8. "
            f"Use --precision {platform.fastest_precision}."
        )

    base = benchmark.recipe(options.quick)
    if config.global_batch_size:
        base = base.rescaled(config.global_batch_size)
    base = base.with_settings(config.recipe, f"The config for {platform.name}")
    points = {} if options.quick else epochs_to_converge(benchmark.manifest)
    largest, world_size = max(points, default=None), nodes * devices
    least = base.get_least_converged_batch()
    fits = _batch_that_fits(benchmark, platform, config, precision, base, options)
    has_other_nodes = nodes > 1 and (nodes, devices) != made_for
    site, split = Site(platform, nodes, devices, precision), 1
    asked = (
        _final_recipe(benchmark, base, base.global_batch_size, options)
        if base.describe_sharding()
        else base
    )
    if spec := asked.describe_sharding():
        split, batching = choose_sharded_batching(
            asked, spec, site, options, config, benchmark.manifest, points
        )
    elif points and has_other_nodes and is_batch_free and not config.scaling:
        most_per_device(largest, world_size)
        fastest = fastest_global_batch(benchmark.manifest, world_size, fits)
        batching = batching_near(fastest, world_size, fits, largest, least)
    else:
        if least and _takes_least_batch(site, config, options, base.global_batch_size, fits, least):
            base = base.rescaled(least)
        batching = choose_batching(
            options, world_size, fits, base.global_batch_size, config.scaling, largest, least
        )
    recipe = _final_recipe(benchmark, base, batching.global_batch_size, options)

    _check_engine(recipe, platform, precision, world_size)
    if recipe.engine.cuda_graphs and not (
        batching.accumulation == 1 and benchmark.manifest.static_shapes
    ):
        raise InputError(
            "engine.cuda_graphs needs a model of static shapes (resnet50, classifier), and no "
            "gradient accumulation, since a replay overwrites the gradients. Leave it out."
        )
    notes = recipe.warnings()
    if recipe.global_batch_size != base.global_batch_size:
        notes.append(
            f"The global batch is {recipe.global_batch_size}, not {base.global_batch_size}; "
            "the learning rate and schedule are rescaled."
        )
    if precision == "fp16" and platform.accelerator == "cpu":
        notes.append("Most CPUs only emulate fp16; bf16 or fp32 will be far faster.")
    if placement and platform.accelerator == "cuda" and devices < platform.devices:
        notes.append(
            f"The launcher started {counted(devices, 'rank')} on each node, though "
            f"{platform.name} has {platform.devices} GPUs. Start one rank for each to use them all."
        )
    is_as_configured = recipe == base and (nodes, devices) == made_for
    runs_alike = (precision, batching.batch_size) == (config.precision, config.batch_size)
    published = config.source == "published" and is_as_configured and runs_alike
    plan = Plan(
        locator=benchmark.locator,
        options=options,
        platform=platform,
        recipe=laid_out(recipe, site, split, batching.batch_size),
        nodes=nodes,
        devices=devices,
        batch_size=batching.batch_size,
        accumulation=batching.accumulation,
        scaling=batching.scaling,
        precision=precision,
        loader=_loader(benchmark, platform, options, notes),
        compile=compile,
        may_compile=options.compile is None and "compile" not in config.model_fields_set,
        source="published" if published else "derived",
        reference=config.reference if recipe == base else "",
        notes=tuple(notes),
        departures=tuple(departures(benchmark, recipe, batching.batch_size, options)),
    )
    return plan.replace(notes=(*plan.notes, *memory_warnings(plan), *convergence_warnings(plan)))


def _normalised(options: Options, benchmark: Benchmark) -> Options:
    """Absolute paths, so that a saved plan works from any folder; and one spelling per key."""
    aliases = benchmark.manifest.aliases
    settings = {aliases.get(key, key): value for key, value in options.settings.items()}
    for key in settings.keys() & {*benchmark.recipe_class.keys_naming_files, "engine.start_from"}:
        if settings[key] and isinstance(settings[key], str | Path):
            settings[key] = str(Path(settings[key]).expanduser().absolute())
    changes: dict[str, Any] = {
        key: settings.pop(key) for key in ("batch_size", "global_batch_size") if key in settings
    }
    for key in ("data", "out", "predictions", "resume", "weights", "platform"):
        value = getattr(options, key)
        if value is not None:
            path = Path(value).expanduser().absolute()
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
    """Megatron and NeMo name a pair of `.idx` and `.bin` files by the prefix that they share."""
    candidates = (data, Path(f"{data}.idx"), Path(f"{data}.bin"))
    return next(filter(os.path.exists, candidates), data)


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


def _topology(platform: Platform, options: Options, placement: Placement | None) -> tuple[int, int]:
    if placement is None:
        return options.nodes or platform.nodes, options.devices or platform.devices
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


def _batch_that_fits(
    benchmark: Benchmark,
    platform: Platform,
    config: PlatformConfig,
    precision: Precision,
    recipe: Recipe,
    options: Options,
) -> int:
    wide = ("fp32", "tf32")
    memory = benchmark.manifest.memory
    if config.batch_size:
        tuned_for = config.precision or platform.fastest_precision
        halve = precision in wide and tuned_for not in wide
        return max(1, config.batch_size // 2) if halve else config.batch_size
    if options.quick or not memory.per_sample_gb:
        return recipe.global_batch_size
    free_gb = (platform.memory_gb or _CPU_MEMORY_GB) * _MEMORY_HEADROOM - memory.fixed_gb
    count = int(free_gb / memory.gb_per_sample(precision))
    return count - count % 8 if count >= 16 else max(1, count)


def _takes_least_batch(
    site: Site, config: PlatformConfig, options: Options, recipe_batch: int, fits: int, least: int
) -> bool:
    """Small GPUs without a config do, if together they hold no more than that batch in one pass."""
    if config.batch_size or config.global_batch_size or config.recipe or options.global_batch_size:
        return False
    has_small_gpus = (site.platform.memory_gb or _CPU_MEMORY_GB) <= _SMALL_GPU_GB
    unit = site.world_size * (options.batch_size or 1)
    divides_only_recipe_batch = least % unit != 0 and recipe_batch % unit == 0
    return has_small_gpus and site.world_size * fits <= least and not divides_only_recipe_batch


def _final_recipe(
    benchmark: Benchmark, base: RecipeT, global_batch_size: int, options: Options
) -> RecipeT:
    unchanged = global_batch_size == base.global_batch_size
    recipe = base if unchanged else base.rescaled(global_batch_size)
    if options.model:
        recipe = recipe.replace("--model", model=options.model)
    elif options.weights:
        recipe = recipe.for_weights(str(options.weights))
    recipe = recipe.with_settings(options.settings, "--set")
    for metric in recipe.targets:
        if metric not in benchmark.manifest.metrics:
            raise InputError(
                f"{benchmark.name} has no metric {metric} to set a target on. "
                + suggest(metric, benchmark.manifest.metrics)
            )
    return recipe


def _check_engine(
    recipe: Recipe, platform: Platform, precision: Precision, world_size: int
) -> None:
    engine = recipe.engine
    if engine.half_weights and precision != "fp16":
        raise InputError("engine.half_weights needs --precision fp16.")
    if engine.data_parallel and world_size > 1:
        raise InputError("engine.data_parallel drives its GPUs from one process. Use --devices 1.")
    if (engine.data_parallel or 1) > 1 and platform.accelerator == "cpu":
        raise InputError("engine.data_parallel needs GPUs. On a CPU, use --devices instead.")
    if recipe.targets and (engine.synthetic_samples or not engine.evaluate):
        raise InputError("A run that does not evaluate has no target. Add --set 'targets={}'.")


def _loader(benchmark: Benchmark, platform: Platform, options: Options, notes: list[str]) -> Loader:
    if not benchmark.manifest.dali:
        if options.loader == "dali":
            raise InputError(f"{benchmark.name} has nothing for DALI to do. Leave out --loader.")
        return "torch"
    if options.loader:
        return options.loader
    if platform.accelerator == "cuda" and platform.compute_capability is None:
        notes.append(
            "With no compute_capability the GPU is not NVIDIA's, so the torch loader is used."
        )
    elif not dali_is_installed():
        notes.append("DALI is not installed, so the torch loader is used.")
    else:
        return "dali"
    return "torch"


def dali_is_installed() -> bool:
    try:
        return importlib.util.find_spec("nvidia.dali") is not None
    except ModuleNotFoundError:
        return False
