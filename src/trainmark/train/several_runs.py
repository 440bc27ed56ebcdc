"""The `run` task: one or more timed runs, each with its own seed and folder."""

import gc
import secrets
import shlex
from pathlib import Path
from typing import NamedTuple

from trainmark.errors import InputError, RunError
from trainmark.launch.ranks import JoinedRanks
from trainmark.launch.stall_guard import guarding
from trainmark.plan.checkpoint_names import saved_checkpoints
from trainmark.plan.options import Options
from trainmark.plan.plan import Plan
from trainmark.records.reader import read_result
from trainmark.records.result import Result
from trainmark.records.run_folder import RunFolder
from trainmark.records.run_sets import SetPlace, folders_of_set, has_ended
from trainmark.train.run import run_trial
from trainmark.train.run_guard import RunGuard


class _Turn(NamedTuple):
    """One run of the command."""

    options: Options
    #: Only in a set of several.
    place: SetPlace | None = None
    #: Where the run has begun before.
    folder: Path | None = None
    #: If it ended there, and is not run again.
    result: Result | None = None


def run_trials(plan: Plan, ranks: JoinedRanks, command: list[str]) -> list[Result]:
    results: list[Result] = []
    with guarding(ranks) as stop:
        for turn in ranks.from_main(lambda: _turns(plan)):
            if turn.result:
                results.append(turn.result)
                continue
            run_plan = plan.replace(options=turn.options)
            try:
                with RunGuard(run_plan, ranks, turn.place, turn.folder) as guard:
                    result = run_trial(run_plan, ranks, stop, guard, command)
                results.append(ranks.from_main(lambda: result))  # noqa: B023 - called at once
            except (InputError, RunError) as failure:
                if results and "--resume" not in str(failure):
                    folder = shlex.quote(str(results[-1].run_folder))
                    failure.args = (f"{failure} Continue the set with --resume {folder}",)
                raise
            if results[-1].status == "interrupted":
                break
            gc.collect()
    return results


def _turns(plan: Plan) -> list[_Turn]:
    options = plan.options
    if options.resume:
        return _turns_of_resumed(plan, options.resume)
    seed = secrets.randbelow(2**31) if options.seed is None else options.seed
    if options.runs == 1:
        return [_Turn(options.replace(seed=seed))]
    first = SetPlace(set_id=secrets.token_hex(8), runs=options.runs, first_seed=seed, index=0)
    return _new_turns(options, first, 0)


def _new_turns(options: Options, place: SetPlace, first_index: int) -> list[_Turn]:
    places = (place.replace(index=index) for index in range(first_index, place.runs))
    return [_Turn(options.replace(seed=place.seed), place) for place in places]


def _turns_of_resumed(plan: Plan, folder: Path) -> list[_Turn]:
    place = SetPlace.found_in(folder)
    if place is None or plan.options.runs == 1:
        return [_Turn(plan.options, place, folder)]
    afresh, turns = plan.options.replace(resume=None, out=folder.parent), []
    folders = folders_of_set(folder, place)
    for index, begun in folders.items():
        its_place = place.replace(index=index)
        # A run without a checkpoint starts again, in the same folder.
        resume = begun if saved_checkpoints(RunFolder(begun).checkpoints) else None
        options = afresh.replace(seed=its_place.seed, resume=resume)
        turns.append(_Turn(options, its_place, begun, _final_result(plan, begun)))
    # Earlier runs that are not here were moved away, and must not be made a second time.
    return [*turns, *_new_turns(afresh, place, max(folders) + 1)]


def _final_result(plan: Plan, folder: Path) -> Result | None:
    """None if the run is unfinished, or if the plan now gives it more steps than it used up."""
    if not has_ended(folder):
        return None
    result = read_result(folder)
    last_step = plan.schedule(result.data["train_samples"]).max_steps if result.data else 0
    if result.status == "not_converged" and result.steps < last_step:
        return None
    return result.model_copy(update={"run_folder": str(folder)})
