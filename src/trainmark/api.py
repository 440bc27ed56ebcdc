"""Running a benchmark from Python. The command line goes through the same functions."""

import importlib.util
import sys
from pathlib import Path
from typing import Any

from trainmark.data.preparation.completion_marker import refuse_unfinished
from trainmark.errors import InputError
from trainmark.files import make_folder
from trainmark.launch.job import execute
from trainmark.plan.launcher import launched_placement
from trainmark.plan.options import Options
from trainmark.plan.plan import Plan
from trainmark.plan.recipe import without_placement_keys
from trainmark.plan.resolve import resolve
from trainmark.plan.resume import resolve_resumed
from trainmark.plan.starting_weights import absent_weights, is_refused_without_weights
from trainmark.records.reader import read_plan
from trainmark.records.result import Result
from trainmark.records.run_sets import run_to_resume
from trainmark.train.tasks import Evaluate, Train


def run(benchmark: str | Path, **options: Any) -> list[Result]:
    """Train to the target, and return a result for each run.

    `options` are those of `trainmark run`, with underscores; `--set` is `settings={...}`.
    Raises `InputError` for bad input and `RunError` for a crash.
    """
    plan = make_plan(benchmark, Options.parse(options, "trainmark.run"))
    return run_plan(plan, sys.argv)


def make_plan(benchmark: str | Path, options: Options) -> Plan:
    if options.resume:
        folder, runs = run_to_resume(options.resume, options)
        stored = read_plan(folder)
        return resolve_resumed(benchmark, options, stored, folder, runs, launched_placement())
    return resolve(benchmark, options, launched_placement())


def run_plan(plan: Plan, command: list[str]) -> list[Result]:
    check_model(plan)
    require_data(plan)
    if (absence := absent_weights(plan)) and is_refused_without_weights(plan):
        raise InputError(absence)
    if plan.options.tensorboard and not importlib.util.find_spec("tensorboard"):
        raise InputError("--tensorboard needs TensorBoard. Run: pip install tensorboard")
    return execute(Train(command), plan)


def evaluate(benchmark: str | Path, options: Options) -> dict[str, Any]:
    if bool(options.weights) == bool(options.predictions):
        raise InputError("Give either --weights or --predictions to score.")
    output_folder = options.out.absolute() if "out" in options.model_fields_set else None
    plan = make_plan(benchmark, _with_recipe_of_run(options))
    require_data(plan)
    if options.predictions:
        scores: dict[str, Any] = benchmark_tool(plan, "score_predictions", "--predictions")(plan)
    else:
        if output_folder:
            make_folder(output_folder)
        scores = execute(Evaluate(output_folder), plan)
    return {"format_version": 1, "benchmark": plan.benchmark.name, **scores}


def _with_recipe_of_run(options: Options) -> Options:
    """Weights in a run folder are scored with that run's model, input size, data and seed."""
    if options.weights:
        weights = Path(options.weights).absolute()
        for folder in (weights, *weights.parents[:2]):
            if (folder / "system.json").is_file() and (folder / "checkpoints").is_dir():
                stored = read_plan(folder).options
                # The engine's settings are about training, and the layout was for other ranks.
                kept = {k: v for k, v in stored.settings.items() if not k.startswith("engine")}
                return options.replace(
                    quick=options.quick or stored.quick,
                    model=options.model or stored.model,
                    seed=stored.seed if options.seed is None else options.seed,
                    data=options.data or stored.data,
                    settings={**without_placement_keys(kept), **options.settings},
                )
    return options


def check_model(plan: Plan) -> None:
    """Refuse a model that cannot be trained. Weights may bring one that has no name."""
    if plan.options.model or not plan.options.weights:
        plan.recipe.refuse_unknown_model()


def require_data(plan: Plan) -> None:
    if plan.data is None:
        if plan.benchmark.manifest.needs_data and not (
            plan.options.quick or plan.recipe.engine.synthetic_samples
        ):
            raise InputError(
                f"{plan.benchmark.name} needs --data with its data set. "
                "Without one, --quick uses a small set inside the package."
            )
    elif not plan.data.exists():
        raise InputError(
            f"--data {plan.data} does not exist. Check the path, and that it is mounted."
        )
    else:
        refuse_unfinished(plan.data)


def benchmark_tool(plan: Plan, key: str, wanted_by: str) -> Any:
    reference = getattr(plan.benchmark.manifest, key)
    if reference is None:
        raise InputError(f"{plan.benchmark.name} does not offer {wanted_by}.")
    return plan.benchmark.load(reference)
