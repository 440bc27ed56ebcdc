"""What makes two runs or measurements alike: the same work, settings and system.

They are averaged only if all three agree, and their speeds are compared only if the work does.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from trainmark.plan.benchmarks import builtin_folders, find_benchmark
from trainmark.plan.departures import ALWAYS_TUNABLE, ENGINE_TUNABLE
from trainmark.plan.own_model import ARCHITECTURE, FACTS
from trainmark.records.mllog import Log
from trainmark.records.run_config import RunConfig
from trainmark.records.system import System
from trainmark.wording import format_value

ItemT = TypeVar("ItemT")
HOSTS = "hosts"
_PLAN_KEYS = ("nodes", "devices", "batch_size", "accumulation", "precision", "loader", "compile")
_OPTION_KEYS = ("workers", "profile", "clear_caches", "kernels")
_ALWAYS_FREE = {*ALWAYS_TUNABLE, "learning_rate", *(f"engine.{key}" for key in ENGINE_TUNABLE)}
#: In other people's logs, the keys that contain any of these are the settings.
_LOGGED_SETTINGS = ("opt_", "global_batch", "gradient_accumulation", "model_bn_span", "division")


class Traits(NamedTuple):
    """All that could make one run or measurement differ from another, as text."""

    #: What was computed: the model, the data, the target, and the keys that the rules fix.
    work: dict[str, str]
    #: How it was computed: hyperparameters, batch size, precision and so on.
    settings: dict[str, str]
    #: Where it was computed: devices, hosts and software versions.
    system: dict[str, str]

    @property
    def merged(self) -> dict[str, str]:
        return {**self.work, **self.settings, **self.system}

    def compared(self, pool: bool = False) -> dict[str, str]:
        """Return the traits in which like runs agree. With `pool`, their hosts may differ."""
        return {key: text for key, text in self.merged.items() if not (pool and key == HOSTS)}


def run_traits(
    config: RunConfig, system: System | None, fingerprint: str | None, model: str | None
) -> Traits:
    """Return the traits of a training run. `model` is the one that really ran, if known."""
    options = config.options
    recipe = _with_engine_spelled_out(config.recipe)
    recipe.pop("reference_points", None)
    recipe.pop(FACTS, None)
    has_target = bool(recipe.get("targets"))
    # Without a target, the length of the schedule is the work.
    free = _free_keys(config.benchmark) if has_target else _ALWAYS_FREE
    for key in _path_keys(config.benchmark):
        recipe.pop(key, None)

    work = {key: value for key, value in recipe.items() if key not in free}
    work |= {"model": model or recipe.get("model"), "data": fingerprint, "weights": options.weights}
    work = _by_architecture(work)
    settings = {key: value for key, value in recipe.items() if key in free}
    settings |= {key: getattr(config, key) for key in _PLAN_KEYS}
    settings |= {key: getattr(options, key) for key in _OPTION_KEYS}
    if has_target:
        settings["max_steps"] = options.max_steps
    else:
        work["max_steps"] = options.max_steps
    return Traits(_as_text(work), _as_text(settings), _system_traits(system) if system else {})


def measurement_traits(
    benchmark: str,
    asked: Mapping[str, Any],
    ways_of_running: Mapping[str, Any],
    system: Mapping[str, Any],
) -> Traits:
    """Return the traits of a throughput measurement, of `throughput` or of `accept`.

    `asked` has the model, the data and the changed recipe keys, of which the tunable ones count
    as settings. `ways_of_running` has the other settings, such as batch size and precision.
    """
    asked = _by_architecture(asked)
    work = work_among(benchmark, asked)
    tunable = {
        key: value for key, value in _with_engine_spelled_out(asked).items() if key not in work
    }
    return Traits(work, _as_text({**ways_of_running, **tunable}), _as_text(system))


def logged_traits(log: Log) -> Traits:
    """Return the traits of a run of which there is only the log."""
    if log.traits:
        return Traits(*(_as_text(log.traits[part]) for part in Traits._fields))
    settings = {
        event.key: event.value
        for event in log.events
        if any(part in event.key for part in _LOGGED_SETTINGS)
    }
    work = {"eval_samples": log.value("eval_samples")}
    if log.value("submission_division") != "closed":
        # Only the closed division fixes the task, so other logs can be told only by their settings.
        work, settings = work | settings, {}
    return Traits(_as_text(work), _as_text(settings), {})


def work_among(benchmark: str, settings: Mapping[str, Any]) -> dict[str, str]:
    """Return those of a recipe's `settings` that change what a step computes."""
    free = _free_keys(benchmark)
    keyed = _with_engine_spelled_out(settings)
    return _as_text({key: value for key, value in keyed.items() if key not in free})


def changed_work(benchmark: str, is_quick: bool, asked: Mapping[str, Any]) -> dict[str, str]:
    """Return those of the `asked` recipe keys that make the work other than the benchmark's own.

    The recipe of someone's own benchmark is not at hand, so there every key counts but its model.
    """
    if benchmark not in builtin_folders():
        return work_among(benchmark, {key: asked[key] for key in asked if key != "model"})
    recipe = find_benchmark(benchmark).recipe(is_quick)
    usual = _as_text(_with_engine_spelled_out(recipe.model_dump(mode="json")))
    # Without a target, the length of the schedule is the work.
    free = (_free_keys(benchmark) if recipe.targets else _ALWAYS_FREE) | _path_keys(benchmark)
    texts = _as_text(_with_engine_spelled_out(_by_architecture(asked)))
    return {key: text for key, text in texts.items() if key not in free and text != usual.get(key)}


def group_alike(
    items: Iterable[ItemT],
    describe: Callable[[ItemT], tuple[str, Traits]],
    pool: bool = False,
) -> list[list[ItemT]]:
    """Sort runs or measurements into groups that may be averaged, keeping their order.

    `describe` returns an item's benchmark and traits. With `pool`, hosts may differ.
    """
    groups: dict[object, list[ItemT]] = {}
    for item in items:
        benchmark, traits = describe(item)
        key = benchmark, frozenset(traits.compared(pool).items())
        groups.setdefault(key, []).append(item)
    return list(groups.values())


def differences(descriptions: Iterable[Mapping[str, str]]) -> list[str]:
    """Return the keys on which the descriptions do not all agree."""
    listed = list(descriptions)
    keys = dict.fromkeys(key for description in listed for key in description)
    return [key for key in keys if len({description.get(key) for description in listed}) > 1]


def distinct(values: Iterable[object]) -> str | None:
    """Join the different values that a system's parts have, such as its GPUs' names."""
    return ", ".join(sorted({str(value) for value in values if value})) or None


def _free_keys(benchmark: str) -> set[str]:
    """Return the recipe keys that may differ without changing the work."""
    if benchmark not in builtin_folders():
        return _ALWAYS_FREE
    return _ALWAYS_FREE | find_benchmark(benchmark).recipe_class.tunable


def _path_keys(benchmark: str) -> frozenset[str]:
    """Return the recipe keys that name files, which each system keeps in a place of its own."""
    if benchmark not in builtin_folders():
        return frozenset()
    return frozenset(find_benchmark(benchmark).recipe_class.keys_naming_files)


def _by_architecture(values: Mapping[str, Any]) -> dict[str, Any]:
    """Name a model by its architecture if it has one, since a path says nothing of its config."""
    others = {key: value for key, value in values.items() if key != ARCHITECTURE}
    return others | {"model": values[ARCHITECTURE]} if values.get(ARCHITECTURE) else others


def _with_engine_spelled_out(values: Mapping[str, Any]) -> dict[str, Any]:
    """Give each entry of the table `engine` a key such as `engine.zero`."""
    if not isinstance(values.get("engine"), dict):
        return dict(values)
    others = {key: value for key, value in values.items() if key != "engine"}
    return others | {f"engine.{key}": value for key, value in values["engine"].items()}


def _system_traits(system: System) -> dict[str, str]:
    return _as_text(
        {
            "device": distinct(device.name for device in system.devices),
            "threads": distinct(device.threads for device in system.devices),
            "processor": distinct(node.cpu for node in system.nodes),
            HOSTS: distinct(node.host for node in system.nodes),
            "transport": system.transport,
            **system.versions,
        }
    )


def _as_text(values: Mapping[str, Any]) -> dict[str, str]:
    """Format values so that they read the same from a plan, from its JSON and from a log."""

    def text(value: Any) -> str:
        return format_value(dict(sorted(value.items())) if isinstance(value, dict) else value)

    return {key: text(value) for key, value in values.items() if value is not None}
