"""Does what the commands `run`, `plan`, `evaluate` and `data` ask for, without printing it."""

import importlib.util
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainmark.data.preparation.completion_marker import MOVING, refuse_unfinished
from trainmark.data.preparation.fetch import Fetch
from trainmark.data.preparation.prepare import Preparation
from trainmark.data.preparation.staging import stage
from trainmark.data.weights.hub import is_hub_name
from trainmark.errors import InputError
from trainmark.files import make_folder, with_home
from trainmark.launch.job import execute, meet, placement_for
from trainmark.launch.model_lookup import looked_up_by_first
from trainmark.plan.benchmarks import find_benchmark
from trainmark.plan.departures import Departure, DepartureCode, describe_departures
from trainmark.plan.estimates import disk_gb
from trainmark.plan.launcher import Placement, host_name, launched_placement
from trainmark.plan.options import Options
from trainmark.plan.plan import Plan
from trainmark.plan.recipe import refuse_undirected_loss
from trainmark.plan.resolve import resolve
from trainmark.plan.resume import options_for_scoring, refuse_other_command, resolve_resumed
from trainmark.plan.yardsticks.course import Watch, watch
from trainmark.plan.yardsticks.expected import Expected, expect, no_yardstick
from trainmark.plan.yardsticks.published import PublishedRange, describe_sets, ranges_for
from trainmark.plan.yardsticks.walltime import Walltime, trial_walltime, walltime_warnings
from trainmark.records.reader import read_plan
from trainmark.records.result import Result
from trainmark.records.run_sets import SetPlace, run_to_go_on_with, run_to_resume
from trainmark.train.data_check import complete_check
from trainmark.train.tasks import Evaluate, Train


def run(benchmark: str | Path, **options: Any) -> list[Result]:
    """Train to the target, and return a result for each run.

    `options` are those of `trainmark run`, with underscores; `--set` is `settings={...}`.
    Raises `InputError` for bad input and `RunError` for a crash.
    """
    plan = make_plan(benchmark, Options.parse(options, "trainmark.run"))
    return run_plan(plan, sys.argv)


def make_plan(benchmark: str | Path, options: Options) -> Plan:
    """Return the plan of a new or a resumed run, after meeting a launcher's other processes."""
    return plan_at(placement_for(options.devices), benchmark, options)


def plan_at(placement: Placement | None, benchmark: str | Path, options: Options) -> Plan:
    """Return the plan of a new or a resumed run, as a rank at this place would make it."""
    if options.resume:
        folder, runs = run_to_resume(options.resume, options)
        stored = read_plan(folder)
        return resolve_resumed(benchmark, options, stored, folder, runs, placement)
    if placement:
        options = looked_up_by_first(find_benchmark(benchmark), options)
    return resolve(benchmark, options, placement)


def make_plan_to_go_on(benchmark: str | Path, options: Options) -> Plan:
    """Return the plan that continues this command's runs in `--out`, or else a new one."""

    def find() -> str:
        return str(run_to_go_on_with(with_home(options.out)) or "")

    # Rank 0 decides, since the others may see a shared folder late.
    meeting = meet()
    folder = meeting.from_first(find) if meeting else find()
    return plan_to_go_on(placement_for(options.devices), benchmark, options, folder)


def plan_to_go_on(
    placement: Placement | None, benchmark: str | Path, options: Options, folder: str | Path | None
) -> Plan:
    """Return the plan that continues the run in `folder`, if there is one, with these options."""
    if options.resume:
        raise InputError("--auto-resume finds the run in --out by itself. Leave out --resume.")
    fresh = plan_at(placement, benchmark, options)
    if not folder:
        return fresh
    refuse_other_command(fresh.options, read_plan(Path(folder)).options, Path(folder))
    given = {key: getattr(options, key) for key in options.model_fields_set}
    place = SetPlace.found_in(Path(folder))
    if place and options.seed == place.first_seed:
        del given["seed"]  # the set's later runs have counted up from it
    return plan_at(placement, benchmark, Options.parse(given | {"resume": folder}, "--auto-resume"))


def run_plan(plan: Plan, command: list[str]) -> list[Result]:
    """Train each run of a plan. `command` is recorded in the results."""
    _check_recipe(plan)
    require_data(plan)
    if (absence := plan.absent_weights()) and absence.is_refused:
        raise InputError(absence.message)
    if plan.options.tensorboard and not importlib.util.find_spec("tensorboard"):
        raise InputError("--tensorboard needs TensorBoard. Run: pip install tensorboard")
    return execute(Train(command), plan)


@dataclass(frozen=True)
class Preview:
    """A plan with what can be foreseen of its trials, which `trainmark plan` shows."""

    plan: Plan
    trials: int
    #: Why `run` would refuse to start.
    obstacles: list[str]
    #: The plan's notes, after the warnings that this machine's files give cause for.
    notes: list[str]
    departures: list[Departure]
    disk_gb: float | None
    expected: Expected | None
    #: Why nothing is expected, or empty.
    no_yardstick: str
    trial_walltime: Walltime
    #: On this kind of GPU, the nearest number of GPUs first.
    published: list[PublishedRange]
    watch: Watch

    @property
    def walltime_minutes(self) -> int:
        return self.trials * self.trial_walltime.minutes

    def describe(self) -> dict[str, Any]:
        """Return the contents of `plan --json`."""
        return {
            **self.plan.describe(),
            "obstacles": self.obstacles,
            "notes": self.notes,
            **describe_departures(self.departures),
            "memory_gb": self.plan.layout.memory_gb,
            "disk_gb": self.disk_gb,
            "gpu": self.plan.platform.gpu and self.plan.platform.gpu.name,
            "expected": self.expected and self.expected.model_dump(mode="json"),
            "no_yardstick": self.no_yardstick or None,
            "watched": self.watch.course is not None,
            "walltime_minutes": self.walltime_minutes,
            "published": describe_sets(self.published),
        }


def preview(plan: Plan, trials: int | None) -> Preview:
    """Look ahead at `trials` runs of a plan, or at as many as its benchmark's rules want."""
    _check_recipe(plan)
    manifest = plan.benchmark.manifest
    trials = trials or manifest.runs
    obstacles, warnings, departures = _data_obstacles(plan), _absent_paths(plan), []
    if absence := plan.absent_weights():
        if absence.is_refused:
            obstacles.append(absence.message)
        else:
            warnings.append(absence.message)
        if manifest.mlperf_name:
            sentence = "the starting weights are absent"
            departures.append(Departure(DepartureCode.UNOFFICIAL_WEIGHTS, sentence))
    expected, walltime = expect(plan), trial_walltime(plan)
    notes = [f"Warning: {warning}" for warning in warnings]
    return Preview(
        plan=plan,
        trials=trials,
        obstacles=obstacles,
        notes=[*notes, *walltime_warnings(walltime.minutes, expected), *plan.notes],
        departures=[*departures, *plan.departures],
        disk_gb=disk_gb(plan, trials),
        expected=expected,
        no_yardstick=no_yardstick(plan),
        trial_walltime=walltime,
        watch=watch(plan).given(departures),
        published=ranges_for(plan),
    )


def _data_obstacles(plan: Plan) -> list[str]:
    if plan.data and plan.data.exists():
        try:
            require_data(plan)
        except InputError as error:
            return [str(error)]
    return []


def _absent_paths(plan: Plan) -> list[str]:
    """Warn of paths that are not here. They are no obstacle, as the job's nodes may have them."""
    warnings, weights = [], plan.options.weights
    if plan.data and not plan.data.exists():
        holding = ""
        if plan.needs_starting_weights and not weights:
            holding = f", with the starting weights as {plan.starting_weights_name}"
        warnings.append(
            f"--data {plan.data} does not exist on this machine. Each node must have it{holding}."
        )
    if weights and not (Path(weights).exists() or is_hub_name(weights)):
        warnings.append(
            f"--weights {weights} does not exist on this machine. Each node must have it."
        )
    return warnings


def evaluate(benchmark: str | Path, options: Options) -> dict[str, Any]:
    """Score `--weights` or `--predictions`. Weights in a run folder bring that run's options."""
    if bool(options.weights) == bool(options.predictions):
        raise InputError("Give either --weights or --predictions to score.")
    output_folder = options.out.absolute() if "out" in options.model_fields_set else None
    if options.weights and (run_folder := _run_folder_of(Path(options.weights))):
        options = options_for_scoring(options, read_plan(run_folder).options)
    plan = make_plan(benchmark, options)
    require_data(plan)
    if options.predictions:
        scores: dict[str, Any] = _tool(plan, "score_predictions", "--predictions")(plan)
    else:
        if output_folder:
            make_folder(output_folder)
        scores = execute(Evaluate(output_folder), plan)
    return {"format_version": 1, "benchmark": plan.benchmark.name, **scores}


def _run_folder_of(weights: Path) -> Path | None:
    weights = weights.absolute()
    for folder in (weights, *weights.parents[:2]):
        if (folder / "system.json").is_file() and (folder / "checkpoints").is_dir():
            return folder
    return None


def plan_fetch(benchmark: str, options: Options, mirror: str | None) -> Fetch:
    """Return the download of a benchmark's official data, which may be another benchmark's."""
    owner = find_benchmark(benchmark).manifest.data_of or benchmark
    return Fetch(resolve(owner, options), mirror, check_data)


def prepare_data(plan: Plan) -> dict[str, Any]:
    """Build a data set in `--out` from the raw files in `--data`, and report on it."""
    prepare = _tool(plan, "prepare_data", "data prepare")
    # Its own unfinished work is no reason to refuse the input, where both are in one folder.
    is_going_on = plan.data == plan.options.out and (plan.data / MOVING).exists()
    if (plan.data or not plan.options.weights) and not is_going_on:
        require_data(plan)
    return Preparation(plan, prepare).perform()


def check_data(plan: Plan) -> dict[str, Any]:
    """Read every sample and the starting weights, and report whatever is damaged."""
    check = _tool(plan, "check_data", "data check")
    require_data(plan)
    return complete_check(plan, check(plan))


def stage_data(plan: Plan) -> dict[str, Any]:
    """Copy `--data` to `--out`, once on each node, and report on the copy."""
    if plan.data is None:
        raise InputError("`data stage` needs --data, the folder to copy.")
    require_data(plan)
    if (launched_placement() or Placement()).local_rank:
        return {}  # the node's first rank makes the copy
    return {"host": host_name(), **stage(plan.data, plan.options.out)}


def require_data(plan: Plan) -> None:
    """Raise `InputError` if the plan needs data that is absent, or only half prepared."""
    if plan.data is None:
        if plan.needs_data:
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


def _check_recipe(plan: Plan) -> None:
    """Refuse a recipe that cannot be trained, or whose target cannot be judged."""
    refuse_undirected_loss(plan.recipe.targets, plan.better)
    # Weights may bring a model that has no name.
    if plan.options.model or not plan.options.weights:
        plan.recipe.refuse_unknown_model()


def _tool(plan: Plan, key: str, wanted_by: str) -> Any:
    """Import the function that a key of the manifest names."""
    reference = getattr(plan.benchmark.manifest, key)
    if reference is None:
        raise InputError(f"{plan.benchmark.name} does not offer {wanted_by}.")
    return plan.benchmark.load(reference)
