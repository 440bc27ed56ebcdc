"""One timed run: what comes before the loop, and what is written after it."""

import socket
import time
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from trainmark.data.waiting import waiting_for_data
from trainmark.errors import InputError, RunError, StoppedError, explain
from trainmark.files import read_json, write_json
from trainmark.hardware.device import peak_flops_of
from trainmark.hardware.page_cache import clear_caches
from trainmark.kernels.choice import KernelSelection, stored_selection
from trainmark.launch.failures import Failure
from trainmark.launch.inventory import describe_system
from trainmark.launch.ranks import JoinedRanks
from trainmark.launch.signals import StopRequest
from trainmark.plan.departures import RESUMED
from trainmark.plan.forecast import steps_to_converge
from trainmark.plan.plan import Plan
from trainmark.plan.step_limit import LIMIT_IN_WORDS
from trainmark.records.likeness import own_traits
from trainmark.records.result import Result, Status
from trainmark.train.batch_sources import DataSource, SyntheticData
from trainmark.train.checkpoints.manager import Checkpoints
from trainmark.train.clock import Clock
from trainmark.train.data_verification import data_faults
from trainmark.train.loop import Ending, Loop
from trainmark.train.observers.events import Observer, RunStart
from trainmark.train.observers.metrics import MetricsLog
from trainmark.train.observers.mllog import MLLog
from trainmark.train.observers.optional import optional_observers
from trainmark.train.observers.progress import Progress, StarvationWatch
from trainmark.train.observers.telemetry import GpuTelemetry
from trainmark.train.out_of_memory import explain_out_of_memory, is_out_of_memory
from trainmark.train.run_guard import Keeper
from trainmark.train.state import RunState
from trainmark.train.summary import describe_rank, summarise
from trainmark.train.trainer import COUNTED_BATCH, Trainer
from trainmark.train.tuning.tuner import TuningOptions
from trainmark.train.workload import DataSummary, make_workload

_MOST_SET_UP_MINUTES = 30


class Trial:
    def __init__(
        self, plan: Plan, ranks: JoinedRanks, stop: StopRequest, command: list[str], keeper: Keeper
    ) -> None:
        assert plan.options.seed is not None
        self._plan, self._ranks, self._stop, self._command = plan, ranks, stop, command
        self._state = RunState(plan.options.seed, init_start_ms=int(time.time() * 1000))
        self._clock = Clock(ranks.device)
        self._is_resumed = plan.options.resume is not None
        self._telemetry = GpuTelemetry(plan, ranks)
        self._departures = list(plan.not_submittable_because)
        self._first_step = 0
        self._trainer: Trainer | None = None
        self._sample_s_at_peak: float | None = None
        self._checkpoints: Checkpoints | None = None
        self._loop: Loop | None = None
        self._system: dict[str, Any] = {}
        self._observers: list[Observer] = []
        self._keeper = keeper

    def run(self) -> Result:
        with self._keeper:
            self._folder = self._keeper.folder
            self._ranks.when_stuck(self._record_failure)
            try:
                result = self._finish(*self._train())
            except Exception as error:
                failure = self._ranks.first_failure(self._salvaged(error))
                self._record_failure(failure)
                raise failure from None
            finally:
                self._close()
            self._save_weights(result.status)
        return self._ranks.from_main(lambda: result)

    def _open_observers(self) -> None:
        plan, folder = self._plan, self._folder
        self._keeper.reserve_room()
        files = [MLLog(folder.mllog, plan), MetricsLog(folder.metrics)]
        live = [Progress(plan, self._telemetry.view), StarvationWatch(self._note)]
        self._observers = [self._keeper, *files, *live, *optional_observers(plan, folder.path)]

    def _close(self) -> None:
        self._ranks.when_stuck(lambda failure: None)
        self._telemetry.close()
        for observer in self._observers:
            with suppress(OSError):  # each line was flushed, so this repeats an earlier error
                observer.close()
        if self._trainer:
            self._trainer.workload.close()

    def _salvaged(self, error: Exception) -> Exception:
        """Explains `error`. Where data, storage or a loader has failed, saves the model first."""
        if is_out_of_memory(error):
            self._clock.abandon()
            return explain_out_of_memory(error, self._plan, self._trainer)
        if isinstance(error, OSError) and error.errno:
            error = RunError(explain(error, self._folder.path))
        has_trained = self._loop and self._state.step > self._first_step
        if isinstance(error, InputError | RunError) and has_trained:
            assert self._trainer is not None
            assert self._checkpoints is not None
            self._keeper.rescue(error, self._trainer, self._checkpoints, self._state, self._clock)
        return error

    def _train(self) -> Ending:
        plan, ranks, clock = self._plan, self._ranks, self._clock
        if ranks.is_main:
            self._open_observers()
        for note in plan.notes:
            self._note(note)
        workload = make_workload(
            plan, ranks, self._state.seed, output_folder=self._folder.path, note=self._note
        )
        samples = plan.recipe.engine.synthetic_samples
        source: DataSource = SyntheticData(workload, samples) if samples else workload
        self._trainer = trainer = Trainer(workload, TuningOptions(self._earlier_kernels()))
        if peak := peak_flops_of(ranks.device, plan.precision):
            # Small batches, since the run's own may fit only in tuned forms.
            size = min(plan.batch_size, COUNTED_BATCH)
            made_up = (workload.synthetic_batch(size, number) for number in range(8))
            self._sample_s_at_peak = trainer.flops_per_sample(made_up, size) / peak
        trainer.warm_up()
        self._checkpoints = checkpoints = Checkpoints(self._folder.checkpoints, trainer, self._note)
        self._footprint = trainer.footprint()
        if ranks.is_main:
            self._keeper.check_room(self._footprint, checkpoints.retention.reclaimable_bytes())
        self._restore(trainer, checkpoints)
        self._system = describe_system(plan, ranks) | {
            "kernels": trainer.kernels.describe(),
            "kernel_check": trainer.kernels.describe_checks(),
        }
        caches_cleared = plan.options.clear_caches and self._clear_caches()

        self._telemetry.start(lambda: clock.elapsed_s)
        ranks.barrier()
        clock.start()
        state = self._state
        state.run_start_ms = state.run_start_ms or clock.start_ms
        self._check_set_up_time()
        with clock.phase("data_wait"), waiting_for_data():
            data = source.open_data()
        schedule = plan.schedule(data.train_samples)
        self._check_can_continue(data, schedule.max_steps)
        state.data = data
        unofficial = [*workload.departures, *filter(None, [data.unofficial_because])]
        self._departures += [own for own in unofficial if own not in self._departures]
        # The reference says nothing about other data or other starting weights.
        expected_steps = None if unofficial else steps_to_converge(plan, data.train_samples).steps
        self._loop = Loop(trainer, state, clock, schedule, self._observers, self._stop, checkpoints)
        self._describe_run(data.train_samples, workload.output_file_names)
        start = RunStart(
            seed=state.seed,
            schedule=schedule,
            eval_samples=data.eval_samples,
            closed_division=not self._departures,
            caches_cleared=caches_cleared,
            init_start_ms=state.init_start_ms,
            run_start_ms=state.run_start_ms,
            at=self._loop.moment(state.step),
            evaluations=tuple(state.evaluations),
            expected_steps=expected_steps,
            departures=tuple(self._departures),
            traits=own_traits(plan.describe(), self._system, data.fingerprint, workload.model_name),
        )
        for observer in self._observers:
            observer.run_started(start)
        ending = self._judged(self._loop.run(source, after_block=self._keep_epoch), data)
        if ending[0] == "not_converged":
            checkpoints.save(state, clock, required=False)
        return ending

    def _judged(self, ending: Ending, data: DataSummary) -> Ending:
        status, message = ending
        plan, recipe, step = self._plan, self._plan.recipe, self._state.step
        schedule = recipe.schedule(data.train_samples)
        if status == "success" and not self._departures and step not in schedule.evaluation_steps:
            status = "not_converged"
            message = (
                "The target was met only at the last step, which is not one at which the rules "
                "evaluate. So this run does not count."
            )
        if status == "not_converged" and step == plan.step_limit(data.train_samples):
            message += (
                f" That is {LIMIT_IN_WORDS}, so the run was stopped. "
                f"{self._keeper.how_to_extend} --max-steps {2 * step}"
            )
        can_grow = "training_steps" in recipe._changeable and step == schedule.max_steps
        if status == "not_converged" and can_grow:
            message += f" {self._keeper.how_to_extend} --set training_steps={step + step // 5}"
        if status == "interrupted":
            message += f" {self._keeper.how_to_resume}"
        return status, message

    def _keep_epoch(self, epoch: float) -> None:
        assert self._loop is not None
        is_end_of_epoch = isinstance(epoch, int)
        if self._plan.recipe.engine.epoch_checkpoints and is_end_of_epoch:
            self._loop.save(required=True, name=f"epoch_{epoch}.pt")

    def _earlier_kernels(self) -> KernelSelection | None:
        if not self._is_resumed:
            return None
        path = self._folder.system
        system: dict[str, Any] = self._ranks.from_main(
            lambda: read_json(path) if path.exists() else {}
        )
        return stored_selection(system.get("kernels", []))

    def _restore(self, trainer: Trainer, checkpoints: Checkpoints) -> None:
        if self._is_resumed:
            self._state = checkpoints.restore_newest(self._clock)
        elif file := self._plan.recipe.engine.start_from:
            self._state = checkpoints.restore_from(Path(file), self._clock)
            self._state.seed = trainer.workload.seed
        else:
            return
        self._first_step = self._state.step
        self._departures.append(RESUMED)

    def _clear_caches(self) -> bool:
        is_first = self._ranks.local_rank == 0
        own = (socket.gethostname(), clear_caches(self._plan.data)) if is_first else None
        nodes = [node for node in self._ranks.gather(own) if node]
        for host, cleared in nodes:
            self._note(f"Caches on {host}: {cleared.description}.")
        self._system["cache_clearing"] = [{"host": host, **item._asdict()} for host, item in nodes]
        is_cold = all(cleared.is_cold for _, cleared in nodes)
        if not is_cold:
            self._departures.append("the page cache could not be cleared on every node")
        return is_cold

    def _check_set_up_time(self) -> None:
        """By rank 0's clock, which the log shows."""
        state = self._state
        minutes = self._ranks.from_main(lambda: (state.run_start_ms - state.init_start_ms) / 60e3)
        if minutes >= _MOST_SET_UP_MINUTES:
            reason = (
                f"the set-up took {minutes:.0f} minutes, and the rules allow {_MOST_SET_UP_MINUTES}"
            )
            self._departures.append(reason)
            self._note(f"This run is not submittable, as {reason}.")

    def _check_can_continue(self, data: DataSummary, max_steps: int) -> None:
        state = self._state
        # An epoch's checkpoint may gain an evaluation set, but its epochs must keep their length.
        fixed = "fingerprint" if self._is_resumed else "train_samples"
        if state.data and getattr(state.data, fixed) != getattr(data, fixed):
            raise InputError(
                "The data has changed since the checkpoint was saved. "
                "Restore it, or start a new run."
            )
        if state.step > max_steps:
            raise InputError(
                f"The checkpoint is at step {state.step:,}. Raise --max-steps past it."
            )

    def _describe_run(self, train_samples: int, output_files: tuple[str, ...]) -> None:
        if self._ranks.is_main:
            if self._keeper.has_earlier_attempt:
                self._keeper.reopen(self._state, output_files)
            write_json(self._folder.config, self._plan.describe(train_samples))
            write_json(self._folder.system, self._system)

    def _finish(self, status: Status, message: str) -> Result:
        own = describe_rank(self._plan, self._clock, self._state.step - self._first_step)
        self._keeper.give_back_room()
        energy_j = self._telemetry.finish(self._folder.telemetry)
        if status != "interrupted":
            self._verify_data()
        result = self._summarise(status, message, self._ranks.gather(own), energy_j)
        if self._ranks.is_main:
            self._log_stop(result)
            write_json(self._folder.result, result.model_dump())
        return result

    def _verify_data(self) -> None:
        data = self._state.data
        assert data is not None
        faults = data_faults(self._plan, data, self._ranks, self._stop, self._note)
        if not faults:
            return
        self._departures += faults
        self._state.data = replace(data, unofficial_because=data.unofficial_because or faults[0])
        self._note(f"Warning: {'; '.join(faults)}. Run `trainmark data check`.")
        for observer in self._observers:
            observer.departures_found(tuple(self._departures))

    def _summarise(
        self, status: Status, message: str, per_rank: list[dict[str, Any]], energy_j: float | None
    ) -> Result:
        return summarise(
            self._plan,
            self._state,
            self._clock,
            status,
            self._departures,
            # The earlier attempts' energy is not carried over, and a part would mislead.
            None if self._first_step else energy_j,
            self._trainer.kernels.describe() if self._trainer else [],
            self._sample_s_at_peak,
            message=message,
            model=self._trainer.workload.model_name if self._trainer else self._plan.recipe.model,
            run_folder=str(self._folder.path),
            ranks=per_rank,
            transport=self._system.get("transport"),
            resumed=self._first_step > 0,
            command=self._command,
            data=asdict(self._state.data) if self._state.data else None,
        )

    def _log_stop(self, result: Result) -> None:
        if self._loop:
            for observer in self._observers:
                observer.run_stopped(self._loop.moment(self._state.step), result)

    def _record_failure(self, failure: Failure) -> None:
        """Bad input before training leaves no trace; a failed resume leaves its folder alone."""
        self._clock.abandon()
        may_write = self._ranks.is_main or (self._loop and self._ranks.is_first_survivor())
        is_untouched = self._keeper.has_earlier_attempt and not self._loop
        if not may_write or self._keeper.has_lost_folder or is_untouched:
            return
        if isinstance(failure, InputError) and self._loop is None:
            self._keeper.discard()
            return
        self._keeper.give_back_room()
        is_stop = failure.exit_code == StoppedError.exit_code
        result = self._summarise("interrupted" if is_stop else "failed", str(failure), [], None)
        if isinstance(failure, RunError):
            failure.result = result.model_dump()
        # A full disk must not hide the failure itself.
        with suppress(OSError):
            write_json(self._folder.result, result.model_dump())
        with suppress(OSError):
            self._log_stop(result)

    def _save_weights(self, status: Status) -> None:
        is_main, trainer, checkpoints = self._ranks.is_main, self._trainer, self._checkpoints
        if not (is_main or self._plan._is_sharded) or status == "diverged":
            return
        if self._plan.recipe.engine.synthetic_samples:
            return
        assert trainer is not None
        assert checkpoints is not None
        if is_main:
            checkpoints.retention.make_room(self._footprint.weights_bytes)
        try:
            trainer.workload.save_weights(trainer.model, self._folder.checkpoints)
        except OSError as error:
            self._note(f"The result stands, but the weights could not be saved: {error}")
            return
        # Nobody asked for the hourly checkpoints, and a finished run cannot be resumed.
        if is_main and status == "success" and not self._plan.options.checkpoint_every:
            checkpoints.retention.remove_written()

    def _note(self, message: str) -> None:
        for observer in self._observers:
            observer.noted(message)
