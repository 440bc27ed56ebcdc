"""Gives `causal_lm` and `classifier` the model that the user or the contract names."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trainmark.accept.contract import Contract
from trainmark.accept.jobs import OTHER_MODEL, OWN_MODEL
from trainmark.errors import InputError
from trainmark.files import with_home
from trainmark.masking import masked
from trainmark.plan.benchmarks import Benchmark
from trainmark.plan.options import Options
from trainmark.plan.own_model import (
    ARCHITECTURE,
    LAYERS,
    OwnModelRecipe,
    named_model,
    with_model_looked_up,
)
from trainmark.plan.plan import Plan
from trainmark.plan.resolve import resolve
from trainmark.plan.weak_scaling import is_cpu, plan_for
from trainmark.wording import counted, format_value

_QUICK_LAYERS, _QUICK_BATCH = 2, 2


class SplitOptions(NamedTuple):
    """The command's options, divided among the benchmarks."""

    #: For the benchmarks that train their usual model.
    shared: Options
    #: For each benchmark that trains the user's, which has been looked up.
    own: dict[str, Options]


def split_options(
    options: Options, benchmarks: Sequence[Benchmark], contract: Contract, expect: Path | None
) -> SplitOptions:
    """Take `--model`, and the keys that go with it, out of what applies to every benchmark."""
    keys_by_name = {benchmark.name: _keys_of_the_work(benchmark) for benchmark in benchmarks}
    takers = [name for name, keys in keys_by_name.items() if keys]
    model = named_model(options)
    if (options.model and not takers) or (model and len(takers) > 1):
        raise InputError(
            "--model is for one of causal_lm and classifier. Name just one of them with "
            "--benchmarks. For both, give each its model in its table of --expect."
        )
    promised = {
        name: _promised_work(contract, expect, name, keys) for name, keys in keys_by_name.items()
    }
    owners = [name for name in takers if model or "model" in promised[name]]
    taken = frozenset().union(*(keys_by_name[name] for name in owners))
    rest = {key: value for key, value in options.settings.items() if key not in taken}
    shared = options.replace(model=None, settings=rest)
    own = {}
    for benchmark in benchmarks:
        name, keys = benchmark.name, keys_by_name[benchmark.name]
        if name in owners:
            given = {key: value for key, value in options.settings.items() if key in keys}
            given |= {"model": model} if model else {}
            work = _agreed(given, promised[name], f"{expect}: [{name}]")
            asked = shared.replace(model=work.pop("model"), settings=rest | work)
            own[name] = with_model_looked_up(benchmark, asked)
        elif promised[name] or (ARCHITECTURE in keys and name in contract.speeds):
            raise InputError(
                f"{expect}: [{name}] names no model. Add model to it, or give --model."
            )
    return SplitOptions(shared, own)


def _keys_of_the_work(benchmark: Benchmark) -> frozenset[str]:
    recipe_class = benchmark.recipe_class
    if not issubclass(recipe_class, OwnModelRecipe):
        return frozenset()
    return recipe_class.keys_of_the_work | {"model"}


def _promised_work(
    contract: Contract, expect: Path | None, name: str, keys: frozenset[str]
) -> dict[str, Any]:
    """Return what a benchmark's tables say is trained."""
    work: dict[str, Any] = {}
    for table in contract.speeds.get(name, ()):
        for key, value in table.work.items():
            if key not in keys:
                raise InputError(f"{expect}: [{name}] has no {key} to choose. Remove that key.")
            if work.setdefault(key, value) != value:
                raise InputError(
                    f"{expect}: the tables of [{name}] differ in {key}. Keep one; each needs its "
                    "own run."
                )
    if expect and "model" in work and (path := expect.parent / with_home(work["model"])).exists():
        work["model"] = str(path.absolute())
    return work


def _agreed(given: dict[str, Any], promised: dict[str, Any], where: str) -> dict[str, Any]:
    """Join the command's keys to the contract's, and refuse to train other work than promised."""
    for key in given.keys() & promised.keys():
        # The lookup holds the config against the architecture, wherever it lies.
        is_alike = key == "model" and (
            ARCHITECTURE in promised
            or with_home(given[key]).resolve() == Path(promised[key]).resolve()
        )
        if given[key] != promised[key] and not is_alike:
            raise InputError(
                f"{where} is a promise for {key} {promised[key]}, but the command gives "
                f"{given[key]}. Leave out the option."
            )
    if LAYERS in given and "model" in promised and LAYERS not in promised:
        raise InputError(f"{where} is a promise for the whole model. Leave out --set {LAYERS}.")
    return promised | given


def plan_own_model(locator: str, options: Options, nodes: int = 1, devices: int = 1) -> Plan:
    """Plan the user's model on `nodes` x `devices`, with the same batch on each device.

    A sharded one lies within each node if it fits there, and else across the nodes. If it does not
    fit at all, as on a single GPU, as many of its first layers as fit stand in for it.
    """
    quick = options.quick or is_cpu(locator, options)
    sized = options.replace(quick=quick, scaling="rescale", loader="torch")

    def planned(nodes: int, devices: int, batch_size: int | None, **keys: int) -> Plan:
        size = {"nodes": nodes, "devices": devices, "batch_size": batch_size}
        return resolve(locator, sized.replace(**size, settings=sized.settings | keys))

    alone = planned(1, 1, None)
    if (spec := alone.recipe.describe_sharding()) is None:
        return plan_for(locator, options, nodes, devices)
    if quick:
        fewer = {LAYERS: _QUICK_LAYERS} if spec.layers > _QUICK_LAYERS else {}
        return planned(nodes, devices, _QUICK_BATCH, **fewer)
    batch_size = (alone if _fits(alone) else planned(1, devices, None)).batch_size
    in_a_node = planned(1, devices, batch_size)
    if _fits(in_a_node):
        return planned(nodes, devices, batch_size, shard_devices=devices)
    if _fits(across_nodes := planned(nodes, devices, batch_size)):
        return across_nodes
    for layers in range(spec.layers - 1, 0, -1):
        # Activation checkpointing would only let it be larger, and slower to measure.
        keys = {LAYERS: layers, "shard_devices": devices, "recomputed_layers": 0}
        if _fits(cut := planned(nodes, devices, batch_size, **keys)):
            return cut
    return planned(nodes, devices, batch_size, layers=1, shard_devices=devices)


def _fits(plan: Plan) -> bool:
    return plan.should_fit(plan.batch_size)


def own_settings(plan: Plan, asked: Options) -> dict[str, str]:
    """Describe what a plan trains of the model that was `asked` for, for the report."""
    settings = {"model": plan.recipe.model, "batch": plan.batch_size, "precision": plan.precision}
    settings |= {OWN_MODEL: "yes", **asked.settings}
    if (layers := plan.options.settings.get(LAYERS)) != asked.settings.get(LAYERS):
        model = f"{plan.recipe.model} cut to {counted(layers or 0, 'layer')}"
        settings |= {"model": model, LAYERS: layers, OTHER_MODEL: "yes"}
    if plan.options.quick:
        settings["model"] = f"{settings['model']} (quick recipe)"
    return {key: masked(format_value(value)) for key, value in settings.items()}
