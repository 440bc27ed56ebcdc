"""The `run` task: one or more timed runs, each with its own seed and folder."""

import gc
import secrets
import shlex
from pathlib import Path
from typing import NamedTuple

from trainmark.errors import InputError, RunError
from trainmark.launch.ranks import JoinedRanks
from trainmark.launch.signals import StopRequest
from trainmark.launch.stall_guard import guarding
from trainmark.plan.options import Options
from trainmark.plan.plan import Plan
from trainmark.records.reader import read_result
from trainmark.records.result import Result
from trainmark.records.run_folder import RunFolder, saved_checkpoints
from trainmark.records.run_sets import SetPlace, folders_of_set, has_ended
from trainmark.train.run import run_trial
from trainmark.train.run_guard import RunGuard


class _PlannedRun(NamedTuple):
    """One run of the command."""

    options: Options
    #: Its place in a set of several runs.
    place: SetPlace | None = None
    #: The folder in which it has begun before.
    folder: Path | None = None
    #: Its result, if it ended there and is not run again.
    result: Result | None = None


def run_trials(plan: Plan, ranks: JoinedRanks, command: list[str]) -> list[Result]:
    """Carry out the runs that `--runs` and `--resume` ask for, until a signal stops one."""
    results: list[Result] = []
    with guarding(ranks) as stop:
        for planned in ranks.from_main(lambda: _planned_runs(plan)):
            if planned.result:
                results.append(planned.result)
                continue
            try:
                results.append(_carry_out(planned, plan, ranks, stop, command))
            except (InputError, RunError) as failure:
                if results and "--resume" not in str(failure):
                    folder = shlex.quote(str(results[-1].run_folder))
                    failure.args = (f"{failure} Continue the set with --resume {folder}",)
                raise
            if results[-1].status == "interrupted":
                break
            gc.collect()
    return results


def _carry_out(
    planned: _PlannedRun, plan: Plan, ranks: JoinedRanks, stop: StopRequest, command: list[str]
) -> Result:
    plan = plan.replace(options=planned.options)
    with RunGuard(plan, ranks, planned.place, planned.folder) as guard:
        result = run_trial(plan, ranks, stop, guard, command)
    return ranks.from_main(lambda: result)


def _planned_runs(plan: Plan) -> list[_PlannedRun]:
    options = plan.options
    if options.resume:
        return _runs_of_resumed_set(plan, options.resume)
    seed = secrets.randbelow(2**31) if options.seed is None else options.seed
    if options.runs == 1:
        return [_PlannedRun(options.replace(seed=seed))]
    first = SetPlace(set_id=secrets.token_hex(8), runs=options.runs, first_seed=seed, index=0)
    return _new_runs(options, first, 0)


def _new_runs(options: Options, place: SetPlace, first_index: int) -> list[_PlannedRun]:
    places = (place.replace(index=index) for index in range(first_index, place.runs))
    return [_PlannedRun(options.replace(seed=place.seed), place) for place in places]


def _runs_of_resumed_set(plan: Plan, folder: Path) -> list[_PlannedRun]:
    place = SetPlace.found_in(folder)
    if place is None or plan.options.runs == 1:
        return [_PlannedRun(plan.options, place, folder)]
    afresh = plan.options.replace(resume=None, out=folder.parent)
    runs = []
    folders = folders_of_set(folder, place)
    for index, begun in folders.items():
        its_place = place.replace(index=index)
        # A run without a checkpoint starts again, in the same folder.
        resume = begun if saved_checkpoints(RunFolder(begun).checkpoints) else None
        options = afresh.replace(seed=its_place.seed, resume=resume)
        runs.append(_PlannedRun(options, its_place, begun, _final_result(plan, begun)))
    # Earlier runs that are not here were moved away, and must not be made a second time.
    return [*runs, *_new_runs(afresh, place, max(folders) + 1)]


def _final_result(plan: Plan, folder: Path) -> Result | None:
    """Return a run's result, or None if it is unfinished or the plan now gives it more steps."""
    if not has_ended(folder):
        return None
    result = read_result(folder)
    last_step = plan.schedule(result.data["train_samples"]).max_steps if result.data else 0
    if result.status == "not_converged" and result.steps < last_step:
        return None
    return result.model_copy(update={"run_folder": str(folder)})
