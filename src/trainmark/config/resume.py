"""The plan of a run that continues from a checkpoint."""

from pathlib import Path
from typing import Any

from trainmark.config.benchmarks import find_benchmark
from trainmark.config.launcher import Placement
from trainmark.config.options import Options
from trainmark.config.plan import FORMAT_VERSION, Plan
from trainmark.config.resolve import resolve
from trainmark.errors import InputError
from trainmark.files import read_json


def read_stored_plan(run_folder: Path) -> Plan:
    path = run_folder / "config.json"
    if not path.is_file():
        raise InputError(f"{run_folder} has no config.json. Name a run folder, such as out/run_0.")
    description = read_json(path)
    if not isinstance(description, dict) or "recipe" not in description:
        raise InputError(f"{path} is not the config of a run. Name a run folder.")
    if description.get("format_version") != FORMAT_VERSION:
        raise InputError(f"{path} was written by a newer trainmark. Upgrade to read it.")
    return Plan.from_description(description, path)


def resolve_resumed(
    name: str | Path, options: Options, run_folder: Path, placement: Placement | None
) -> Plan:
    """Options that are not given again keep their stored values."""
    stored = read_stored_plan(run_folder)
    if find_benchmark(name).name != stored.benchmark.name:
        raise InputError(f"{run_folder} is a run of {stored.benchmark.name}. Name that benchmark.")
    if options.runs != 1:
        raise InputError("--resume continues one run. Leave out --runs.")
    given = {key: getattr(options, key) for key in options.model_fields_set}
    given["settings"] = {**stored.options.settings, **options.settings}
    if placement is None:
        given = {"nodes": stored.nodes, "devices": stored.devices, **given}
    plan = resolve(name, stored.options.replace(**{**given, "runs": 1}), placement)

    before, now = _fixed_values(stored), _fixed_values(plan)
    changes = [f"{key} was {was}, now {now[key]}" for key, was in before.items() if now[key] != was]
    if changes:
        raise InputError(
            f"Cannot resume {run_folder} with another recipe: {'; '.join(changes)}. "
            "Leave out the options that differ, or start a new run."
        )
    return plan


def _fixed_values(plan: Plan) -> dict[str, Any]:
    return {
        **dict(plan.recipe),
        "seed": plan.options.seed,
        "weights": plan.options.weights,
        "world_size": plan.world_size,
        "batch_size": plan.batch_size,
        "precision": plan.precision,
        "loader": plan.loader,
    }
