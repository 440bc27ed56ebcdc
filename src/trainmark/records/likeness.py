"""What makes two runs alike: the same work, done in the same way, on the same system.

Runs are averaged only if all three agree, and their times are compared only if the work does.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from trainmark.plan.benchmarks import builtin_folders, find_benchmark
from trainmark.plan.departures import ALWAYS_TUNABLE, ENGINE_TUNABLE
from trainmark.records.mllog import TRAITS_KEY, Log
from trainmark.wording import format_stored_value, format_value

HOSTS = "hosts"
_PLAN_KEYS = ("nodes", "devices", "batch_size", "accumulation", "precision", "loader", "compile")
_OPTION_KEYS = ("workers", "profile", "clear_caches")
_ALWAYS_FREE = {*ALWAYS_TUNABLE, "learning_rate", *(f"engine.{key}" for key in ENGINE_TUNABLE)}
_LOGGED_SETTINGS = ("opt_", "global_batch", "gradient_accumulation", "model_bn_span", "division")


class Traits(NamedTuple):
    work: dict[str, str]
    settings: dict[str, str]
    system: dict[str, str]

    @property
    def merged(self) -> dict[str, str]:
        return {**self.work, **self.settings, **self.system}


def own_traits(
    config: Mapping[str, Any], system: Mapping[str, Any], data: str | None, model: str | None
) -> Traits:
    """From `config.json`, `system.json`, the data's fingerprint and the model that really ran."""
    options, recipe = config["options"], _with_engine_spelled_out(config["recipe"])
    recipe.pop("reference_points", None)
    free = set(_ALWAYS_FREE)
    if config.get("benchmark") in builtin_folders():
        recipe_class = find_benchmark(config["benchmark"]).recipe_class
        # Without a target, the length of the schedule is the work.
        free |= recipe_class.tunable if recipe.get("targets") else set()
        recipe = {
            key: own for key, own in recipe.items() if key not in recipe_class.keys_naming_files
        }
    work = {key: own for key, own in recipe.items() if key not in free}
    work |= {"model": model or recipe.get("model"), "data": data, "weights": options.get("weights")}
    settings = {key: own for key, own in recipe.items() if key in free}
    settings |= {key: config.get(key) for key in _PLAN_KEYS}
    settings |= {key: options.get(key) for key in _OPTION_KEYS}
    # Runs that name no mode come from a release that had only plain forms.
    settings["kernels"] = options.get("kernels", "plain")
    (settings if recipe.get("targets") else work)["max_steps"] = options.get("max_steps")
    return Traits(_as_text(work), _as_text(settings), _as_text(_describe(system)))


def work_among(benchmark: str, settings: Mapping[str, Any]) -> dict[str, str]:
    """Of a measurement's settings, those that change what a step computes."""
    is_builtin = benchmark in builtin_folders()
    free = {*_ALWAYS_FREE, *(find_benchmark(benchmark).recipe_class.tunable if is_builtin else ())}
    keyed = _with_engine_spelled_out(settings)
    return _as_text({key: value for key, value in keyed.items() if key not in free})


def _with_engine_spelled_out(values: Mapping[str, Any]) -> dict[str, Any]:
    """Give each entry of the table `engine` a key such as `engine.zero`."""
    if not isinstance(values.get("engine"), dict):
        return dict(values)
    others = {key: value for key, value in values.items() if key != "engine"}
    return others | {f"engine.{key}": value for key, value in values["engine"].items()}


def _describe(system: Mapping[str, Any]) -> dict[str, Any]:
    nodes, devices = system.get("nodes", []), system.get("devices", [])
    return {
        "device": _distinct(device["name"] for device in devices),
        "threads": _distinct(device.get("threads") for device in devices),
        "processor": _distinct(node["cpu"] for node in nodes),
        HOSTS: _distinct(node.get("host") for node in nodes),
        "transport": system.get("transport"),
        **system.get("versions", {}),
    }


def _distinct(values: Iterable[object]) -> str | None:
    return ", ".join(sorted({str(value) for value in values if value})) or None


def _as_text(values: Mapping[str, Any]) -> dict[str, str]:
    """Tuples and tables read the same whether they come from a plan, its JSON or a log."""

    def text(value: Any) -> str:
        if isinstance(value, str):
            return format_stored_value(value)
        return format_value(dict(sorted(value.items())) if isinstance(value, dict) else value)

    return {key: text(value) for key, value in values.items() if value is not None}


def logged_traits(log: Log) -> Traits:
    own = log.value(TRAITS_KEY)
    if isinstance(own, dict) and all(isinstance(own.get(part), dict) for part in Traits._fields):
        return Traits(*(_as_text(own[part]) for part in Traits._fields))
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


def differences(descriptions: Iterable[Mapping[str, str]]) -> list[str]:
    """The keys on which they do not all agree."""
    listed = list(descriptions)
    keys = dict.fromkeys(key for own in listed for key in own)
    return [key for key in keys if len({own.get(key) for own in listed}) > 1]
