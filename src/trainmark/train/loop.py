"""The one training loop. It owns the clock, evaluation and stopping."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import torch

from trainmark.data.waiting import waiting_for_data
from trainmark.launch.signals import StopRequest
from trainmark.plan.recipe import Schedule
from trainmark.records.result import Status
from trainmark.train.batch_sources import DataSource, ReadAhead
from trainmark.train.checkpoints.manager import Checkpoints
from trainmark.train.clock import Clock
from trainmark.train.monitor import DivergenceWatch, Reading, StepMonitor
from trainmark.train.observers.events import Evaluated, Moment, Observer, Stepped
from trainmark.train.state import RunState, check_counted
from trainmark.train.trainer import Trainer


class Ending(NamedTuple):
    """How training ended."""

    status: Status
    message: str


class Loop:
    """Trains and evaluates by the schedule, saves checkpoints, and tells the observers."""

    def __init__(
        self,
        trainer: Trainer,
        state: RunState,
        clock: Clock,
        schedule: Schedule,
        observers: Sequence[Observer],
        stop: StopRequest,
        checkpoints: Checkpoints | None,
    ) -> None:
        self._trainer, self._workload = trainer, trainer.workload
        self._plan, self._recipe = trainer.workload.plan, trainer.workload.plan.recipe
        self._state, self._clock, self._schedule = state, clock, schedule
        self._observers, self._stop, self._checkpoints = observers, stop, checkpoints
        self._monitor = StepMonitor(trainer.workload.ranks)
        self._divergence = DivergenceWatch(trainer)
        self._read_ahead: ReadAhead | None = None
        self._last_save_s = clock.elapsed_s

    def run(self, data: DataSource) -> Ending:
        """Train until an evaluation meets the targets, or until something ends the run."""
        accumulation = self._plan.accumulation
        first_batch = self._state.step * accumulation
        with closing(data.train_batches(first_batch)) as batches:
            if self._trainer.parallelism.shards_optimizer:
                ahead = (self._monitor.lag_steps + 1) * accumulation
                total = self._schedule.max_steps * accumulation - first_batch
                self._read_ahead = ReadAhead(batches, ahead, total)
            ending = self._train_and_evaluate(self._read_ahead or batches)
            self._clock.stop()
        return ending

    def _train_and_evaluate(self, batches: Iterator[Any]) -> Ending:
        state = self._state
        for last_step in self._schedule.evaluation_steps:
            if last_step < state.step or last_step <= state.evaluated_step:
                continue
            last_epoch = self._recipe.epoch_number(last_step, self._schedule)
            for observer in self._observers:
                observer.block_started(self.moment(state.step), last_epoch)
            if ending := self.train_until(last_step, batches):
                return ending
            scores = self._evaluate().metrics if self._plan.evaluates else {}
            is_end_of_epoch = isinstance(last_epoch, int)
            if self._recipe.engine.epoch_checkpoints and is_end_of_epoch:
                self._save(required=True, name=f"epoch_{last_epoch}.pt")
            if self._plan.meets_targets(scores):
                return Ending("success", "The target was reached.")
        if self._recipe.targets:
            return Ending("not_converged", f"The target was not reached in {state.step:,} steps.")
        if state.step < self._recipe.schedule(self._schedule.train_samples).max_steps:
            message = f"--max-steps cut the run short after step {state.step:,}."
            return Ending("not_converged", message)
        return Ending("success", f"All {state.step:,} steps were trained.")

    def train_until(self, last_step: int, batches: Iterator[Any]) -> Ending | None:
        """Train up to `last_step`. Return None, or how a signal or divergence ended the run."""
        state, every = self._state, self._plan.options.checkpoint_every
        while state.step < last_step:
            self._step(batches)
            save = every is not None and state.step % every == 0
            readings = self._read(drain=save or state.step == last_step)
            if any(reading.stop_requested or reading.save_requested for reading in readings):
                save = True
                readings += self._read(drain=True)
            for reading in readings:
                if message := self._divergence.seen_in(reading):
                    return Ending("diverged", message)
            if any(reading.stop_requested for reading in readings):
                return self._interrupted()
            if save:
                self._save(required=False)
                self._last_save_s = self._clock.elapsed_s
        return None

    def _interrupted(self) -> Ending:
        """End the run because a rank got a signal, or met a fault in its data."""
        with self._workload.ranks.failing_together():
            if self._data_fault:
                raise self._data_fault
        self._save(required=True)
        return Ending("interrupted", f"A signal stopped the run after step {self._state.step:,}.")

    @property
    def _data_fault(self) -> Exception | None:
        return self._read_ahead.fault if self._read_ahead else None

    def _save(self, required: bool, name: str = "") -> None:
        if self._checkpoints:
            with self._clock.phase("checkpoint"):
                self._checkpoints.save(self._state, self._clock, required, name)

    def _is_time_to_save(self) -> bool:
        """Return whether rank 0's clock asks for a checkpoint. The monitor tells the others."""
        minutes = self._recipe.engine.checkpoint_minutes
        if not (minutes and self._checkpoints and self._workload.ranks.is_main):
            return False
        return self._clock.elapsed_s - self._last_save_s >= 60 * minutes

    def _step(self, batches: Iterator[Any]) -> None:
        trainer, state, accumulation = self._trainer, self._state, self._plan.accumulation
        # A measurement keeps the first learning rate, since synthetic data could diverge later.
        scheduled = 0 if self._workload.purpose == "measure" else state.step
        learning_rate = self._workload.adjust_optimizer(
            trainer.optimizer, scheduled, self._schedule
        )
        losses = []
        for micro_batch in range(1, accumulation + 1):
            with self._clock.phase("data_wait"), waiting_for_data():
                batch = next(batches)
            with self._clock.phase("forward"):
                loss = trainer.forward(batch, is_last=micro_batch == accumulation)
            with self._clock.phase("compute"):
                losses.append(trainer.backward(loss))
        with self._clock.phase("compute"):
            trainer.update()
            state.step += 1
            loss = torch.stack(losses).sum()
            stop = self._stop.is_set or self._data_fault is not None
            save = self._is_time_to_save()
            self._monitor.submit(state.step, learning_rate, loss, trainer.loss_scale(), stop, save)
        self._clock.end_step()

    def _read(self, drain: bool) -> list[Reading]:
        """Pass the steps that have reached the host to the observers. `drain` waits for all."""
        readings = []
        for reading in self._monitor.readings(drain):
            readings.append(reading)
            scale = reading.loss_scale if self._trainer.scaler.is_enabled() else None
            at, waited_s = self.moment(reading.step), self._clock.phases_s["data_wait"]
            for observer in self._observers:
                observer.stepped(Stepped(at, reading.loss, reading.learning_rate, scale, waited_s))
        return readings

    def _evaluate(self) -> Evaluated:
        started_ms = self._clock.now_ms
        with self._clock.phase("evaluation"):
            scores = self._trainer.evaluate()
        assert self._state.data is not None
        check_counted(scores.samples, self._state.data)
        at = self.moment(self._state.step)
        evaluation = Evaluated(started_ms, at, scores.metrics, scores.samples)
        self._state.evaluations.append(evaluation)
        for observer in self._observers:
            observer.evaluated(evaluation)
        return evaluation

    def moment(self, step: int) -> Moment:
        epoch = self._recipe.epoch_number(step, self._schedule)
        samples = step * self._recipe.global_batch_size
        return Moment(step, epoch, samples, self._clock.elapsed_s, self._clock.now_ms)
