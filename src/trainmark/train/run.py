"""One timed run, step by step: set-up, training, and the result."""

import time
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from trainmark.data.waiting import waiting_for_data
from trainmark.errors import InputError
from trainmark.files import write_json
from trainmark.hardware.device import peak_flops_of
from trainmark.hardware.page_cache import clear_caches
from trainmark.kernels.choice import KernelSelection, stored_selection
from trainmark.launch.inventory import describe_system
from trainmark.launch.ranks import JoinedRanks
from trainmark.launch.signals import StopRequest
from trainmark.plan.convergence import LIMIT_IN_WORDS
from trainmark.plan.departures import RESUMED, Departure, DepartureCode, as_departure
from trainmark.plan.estimates import steps_to_converge
from trainmark.plan.launcher import host_name
from trainmark.plan.plan import Plan
from trainmark.plan.recipe import Schedule
from trainmark.records.likeness import run_traits
from trainmark.records.reader import read_system
from trainmark.records.result import Result, Status
from trainmark.records.run_config import RunConfig
from trainmark.records.system import System
from trainmark.train.batch_sources import DataSource, SyntheticData
from trainmark.train.checkpoints.manager import Checkpoints
from trainmark.train.clock import Clock
from trainmark.train.data_verification import data_faults
from trainmark.train.loop import Ending, Loop
from trainmark.train.observers.course import CourseWatch
from trainmark.train.observers.events import RunStart
from trainmark.train.observers.metrics import MetricsLog, optional_observers
from trainmark.train.observers.mllog import MLLog
from trainmark.train.observers.progress import Progress, StarvationWatch
from trainmark.train.observers.telemetry import GpuTelemetry
from trainmark.train.run_guard import RunGuard
from trainmark.train.state import RunState
from trainmark.train.summary import describe_rank
from trainmark.train.trainer import COUNTED_BATCH, Trainer
from trainmark.train.trial import (
    RunFacts,
    Trial,
    handling_set_up_failure,
    handling_training_failure,
    log_stop,
    make_result,
)
from trainmark.train.tuning.tuner import TuningOptions
from trainmark.train.workload import DataSummary, Workload, make_workload

_MOST_SET_UP_MINUTES = 30
_COUNTED_BATCHES = 8


class _Storage(NamedTuple):
    checkpoints: Checkpoints
    #: How much room the final weights take.
    weights_bytes: int


class _Machine(NamedTuple):
    system: System
    #: Whether the page cache was emptied on every node.
    caches_cleared: bool


class _OpenData(NamedTuple):
    source: DataSource
    summary: DataSummary
    schedule: Schedule
    #: After which the reference meets the target, if this run is comparable to it.
    expected_steps: int | None


def run_trial(
    plan: Plan, ranks: JoinedRanks, stop: StopRequest, guard: RunGuard, command: list[str]
) -> Result:
    """Set up, train and record one run in the folder that `guard` holds. All ranks call this."""
    assert plan.options.seed is not None
    state = RunState(plan.options.seed, init_start_ms=int(time.time() * 1000))
    facts = RunFacts(state, command, list(plan.departures))
    clock, telemetry = Clock(ranks.device), GpuTelemetry(plan, ranks)
    trial = Trial(plan, ranks, stop, guard, clock, telemetry, facts)

    # The workload closes last, so that a loader that hangs there cannot cost the result.
    with ExitStack() as last_to_close, closing(trial):
        with handling_set_up_failure(trial, trainer=None):
            _open_observers(trial)
            trainer = _build_trainer(trial)
        last_to_close.callback(trainer.workload.close)

        with handling_set_up_failure(trial, trainer):
            _warm_up(trial, trainer)
            storage = _prepare_storage(trial, trainer)
            checkpoints = storage.checkpoints
            _restore(trial, checkpoints)
            machine = _prepare_machine(trial, trainer)
            _start_clock(trial)
            data = _open_data(trial, trainer.workload)
            loop = Loop(
                trainer, facts.state, clock, data.schedule, trial.observers, stop, checkpoints
            )

        with handling_training_failure(trial, trainer, checkpoints, loop):
            _write_description(trial, trainer.workload, data, machine.system)
            _log_start(trial, trainer.workload, data, machine, loop)
            ending = _judge(trial, loop.run(data.source), data.summary)
            if ending.status == "not_converged":
                checkpoints.save(facts.state, clock, required=False)
            result = _finish(trial, trainer, loop, ending)

    _save_weights(trial, trainer, storage, result.status)
    return result


# Before the clock starts


def _open_observers(trial: Trial) -> None:
    plan, folder = trial.plan, trial.guard.folder
    if trial.ranks.is_main:
        trial.guard.reserve_room()
        observers = [
            trial.guard,
            MLLog(folder.mllog, plan),
            MetricsLog(folder.metrics),
            Progress(plan, trial.telemetry.view),
            CourseWatch(plan, trial.facts.standings, trial.note),
            StarvationWatch(trial.note),
        ]
        trial.observers.extend(observers + optional_observers(plan, folder.path))
    for note in plan.notes:
        trial.note(note)


def _build_trainer(trial: Trial) -> Trainer:
    seed, folder = trial.facts.state.seed, trial.guard.folder.path
    workload = make_workload(trial.plan, trial.ranks, seed, output_folder=folder, note=trial.note)
    return Trainer(workload, TuningOptions(_earlier_kernels(trial)))


def _earlier_kernels(trial: Trial) -> KernelSelection | None:
    """Return the kernels that a resumed run had chosen, so that it computes as it did."""
    if trial.plan.options.resume is None:
        return None
    system = trial.ranks.from_main(lambda: read_system(trial.guard.folder.path))
    return stored_selection(system.kernels if system else [])


def _warm_up(trial: Trial, trainer: Trainer) -> None:
    """Count a sample's FLOPs for the MFU, and take the first steps on synthetic data."""
    if peak := peak_flops_of(trial.ranks.device, trial.plan.precision):
        # Small batches, since the run's batch may fit only with fused operators.
        size = min(trial.plan.batch_size, COUNTED_BATCH)
        workload = trainer.workload
        batches = (workload.synthetic_batch(size, number) for number in range(_COUNTED_BATCHES))
        trial.facts.sample_s_at_peak = trainer.flops_per_sample(batches, size) / peak
    trainer.warm_up()


def _prepare_storage(trial: Trial, trainer: Trainer) -> _Storage:
    """Open the folder of checkpoints, and refuse the run if the disk has no room for them."""
    checkpoints = Checkpoints(trial.guard.folder.checkpoints, trainer, trial.note)
    footprint = trainer.footprint()
    if trial.ranks.is_main:
        trial.guard.check_room(footprint, checkpoints.retention.reclaimable_bytes())
    return _Storage(checkpoints, footprint.weights_bytes)


def _restore(trial: Trial, checkpoints: Checkpoints) -> None:
    """Load the checkpoint that `--resume` or `engine.start_from` asks for, if any."""
    facts = trial.facts
    if trial.plan.options.resume is not None:
        facts.state = checkpoints.restore_newest(trial.clock)
    elif file := trial.plan.recipe.engine.start_from:
        restored = checkpoints.restore_from(Path(file), trial.clock)
        facts.state = replace(restored, seed=facts.state.seed)
    else:
        return
    facts.first_step = facts.state.step
    facts.departures.append(RESUMED)


def _prepare_machine(trial: Trial, trainer: Trainer) -> _Machine:
    """Describe the machine and the chosen kernels, and empty the page caches if asked to."""
    system = describe_system(trial.plan, trial.ranks).replace(
        kernels=trainer.kernels.describe(), kernel_check=trainer.kernels.describe_checks()
    )
    trial.facts.transport = system.transport
    if not trial.plan.options.clear_caches:
        return _Machine(system, caches_cleared=False)

    this_node = None
    if trial.ranks.local_rank == 0:
        this_node = host_name(), clear_caches(trial.plan.data)
    nodes = [node for node in trial.ranks.gather(this_node) if node]
    for host, cleared in nodes:
        trial.note(f"Caches on {host}: {cleared.description}.")
    outcomes = [{"host": host, **cleared._asdict()} for host, cleared in nodes]
    is_cold = all(cleared.is_cold for _, cleared in nodes)
    if not is_cold:
        sentence = "the page cache could not be cleared on every node"
        trial.facts.departures.append(Departure(DepartureCode.CACHES_NOT_CLEARED, sentence))
    return _Machine(system.replace(cache_clearing=outcomes), caches_cleared=is_cold)


# On the clock


def _start_clock(trial: Trial) -> None:
    """Start the clock on all ranks at once, and hold the set-up to the rules' time limit."""
    clock, state = trial.clock, trial.facts.state
    trial.telemetry.start(lambda: clock.elapsed_s)
    trial.ranks.barrier()
    clock.start()
    state.run_start_ms = state.run_start_ms or clock.start_ms
    # By rank 0's clock, which is the one that the log shows.
    minutes = trial.ranks.from_main(lambda: (state.run_start_ms - state.init_start_ms) / 60e3)
    if minutes >= _MOST_SET_UP_MINUTES:
        reason = (
            f"the set-up took {minutes:.0f} minutes, and the rules allow {_MOST_SET_UP_MINUTES}"
        )
        trial.facts.departures.append(Departure(DepartureCode.SLOW_SET_UP, reason))
        trial.note(f"This run is not submittable, as {reason}.")


def _open_data(trial: Trial, workload: Workload[Any, Any]) -> _OpenData:
    plan, facts = trial.plan, trial.facts
    synthetic_samples = plan.recipe.engine.synthetic_samples
    source = SyntheticData(workload, synthetic_samples) if synthetic_samples else workload
    with trial.clock.phase("data_wait"), waiting_for_data():
        summary = source.open_data()
    schedule = plan.schedule(summary.train_samples)
    _check_can_continue(plan, facts.state, summary, schedule)
    facts.state.data = summary

    unofficial = [as_departure(reason) for reason in workload.departures]
    if summary.unofficial_because:
        unofficial.append(Departure(DepartureCode.UNOFFICIAL_DATA, summary.unofficial_because))
    facts.departures += [reason for reason in unofficial if reason not in facts.departures]
    # The reference says nothing about other data or other starting weights.
    expected_steps = None if unofficial else steps_to_converge(plan, summary.train_samples).steps
    return _OpenData(source, summary, schedule, expected_steps)


def _check_can_continue(plan: Plan, state: RunState, data: DataSummary, schedule: Schedule) -> None:
    """Refuse a checkpoint that was trained on other data, or that lies past the last step."""
    if state.data is None:
        has_changed = False
    elif plan.options.resume is not None:
        has_changed = state.data.fingerprint != data.fingerprint
    else:
        # An epoch's checkpoint may gain an evaluation set, but its epochs must keep their length.
        has_changed = state.data.train_samples != data.train_samples
    if has_changed:
        raise InputError(
            "The data has changed since the checkpoint was saved. Restore it, and any weights "
            "that the run adapts, or start a new run."
        )
    if state.step > schedule.max_steps:
        raise InputError(f"The checkpoint is at step {state.step:,}. Raise --max-steps past it.")


def _write_description(
    trial: Trial, workload: Workload[Any, Any], data: _OpenData, system: System
) -> None:
    """Write `config.json` and `system.json`, after keeping the files of any earlier attempt."""
    guard = trial.guard
    if trial.ranks.is_main:
        if guard.has_earlier_attempt:
            guard.reopen(trial.facts.state, workload.output_file_names)
        write_json(guard.folder.config, trial.plan.describe(data.summary.train_samples))
        write_json(guard.folder.system, system.describe())


def _log_start(
    trial: Trial, workload: Workload[Any, Any], data: _OpenData, machine: _Machine, loop: Loop
) -> None:
    facts, state = trial.facts, trial.facts.state
    config, fingerprint = RunConfig.of(trial.plan), data.summary.fingerprint
    start = RunStart(
        seed=state.seed,
        schedule=data.schedule,
        eval_samples=data.summary.eval_samples,
        closed_division=not facts.departures,
        caches_cleared=machine.caches_cleared,
        init_start_ms=state.init_start_ms,
        run_start_ms=state.run_start_ms,
        at=loop.moment(state.step),
        evaluations=tuple(state.evaluations),
        expected_steps=data.expected_steps,
        departures=tuple(facts.departures),
        traits=run_traits(config, machine.system, fingerprint, workload.model_name),
    )
    for observer in trial.observers:
        observer.run_started(start)


# After the clock has stopped


def _judge(trial: Trial, ending: Ending, data: DataSummary) -> Ending:
    """Hold a success to the rules, and add to any other ending how to continue the run."""
    status, message = ending
    plan, guard, step = trial.plan, trial.guard, trial.facts.state.step
    schedule = plan.recipe.schedule(data.train_samples)
    is_closed_division = not trial.facts.departures
    if status == "success" and is_closed_division and step not in schedule.evaluation_steps:
        status = "not_converged"
        message = (
            "The target was met only at the last step, which is not one at which the rules "
            "evaluate. So this run does not count."
        )
    if status == "not_converged" and step == plan.step_limit(data.train_samples):
        message += (
            f" That is {LIMIT_IN_WORDS}, so the run was stopped. "
            f"{guard.how_to_extend} --max-steps {2 * step}"
        )
    can_grow = "training_steps" in plan.recipe.keys_free_on_resume and step == schedule.max_steps
    if status == "not_converged" and can_grow:
        message += f" {guard.how_to_extend} --set training_steps={step + step // 5}"
    if status == "interrupted":
        message += f" {guard.how_to_resume}"
    return Ending(status, message)


def _finish(trial: Trial, trainer: Trainer, loop: Loop, ending: Ending) -> Result:
    """Verify the data, close the MLPerf log and write `result.json`."""
    facts, folder = trial.facts, trial.guard.folder
    this_rank = describe_rank(trial.plan, trial.clock, facts.state.step - facts.first_step)
    trial.guard.give_back_room()
    energy_j = trial.telemetry.finish(folder.telemetry)
    if ending.status != "interrupted":
        _verify_data(trial)
    result = make_result(trial, trainer, ending, trial.ranks.gather(this_rank), energy_j)
    if trial.ranks.is_main:
        log_stop(trial, loop, result)
        write_json(folder.result, result.model_dump())
    return result


def _verify_data(trial: Trial) -> None:
    """Move the run to the open division if its data lacks the published checksums."""
    facts, data = trial.facts, trial.facts.state.data
    assert data is not None
    faults = data_faults(trial.plan, data, trial.ranks, trial.stop, trial.note)
    if not faults:
        return
    facts.departures += [Departure(DepartureCode.UNVERIFIED_DATA, fault) for fault in faults]
    facts.state.data = replace(data, unofficial_because=data.unofficial_because or faults[0])
    trial.note(f"Warning: {'; '.join(faults)}. Run `trainmark data check`.")
    for observer in trial.observers:
        observer.departures_found(tuple(facts.departures))


def _save_weights(trial: Trial, trainer: Trainer, storage: _Storage, status: Status) -> None:
    plan, is_main, retention = trial.plan, trial.ranks.is_main, storage.checkpoints.retention
    if status == "diverged" or not (is_main or plan.layout.is_sharded):
        return
    # Weights that were trained on synthetic data are not worth keeping.
    if not plan.recipe.engine.synthetic_samples:
        if is_main:
            retention.make_room(storage.weights_bytes)
        try:
            trainer.workload.save_weights(trainer.model, trial.guard.folder.checkpoints)
        except OSError as error:
            trial.note(f"The result stands, but the weights could not be saved: {error}")
            return
    # Nobody asked for the hourly checkpoints, and a finished run cannot be resumed.
    if is_main and status == "success" and not plan.options.checkpoint_every:
        retention.remove_written()
