"""The observers that `--tensorboard` and `--profile` add."""

import sys
from functools import partial
from itertools import chain, count
from os.path import lexists
from pathlib import Path
from typing import Any

from trainmark.plan.plan import Plan
from trainmark.train.observers.events import Evaluated, Observer, RunStart, Stepped

_TRACED_STEPS = 3


class TensorBoard(Observer):
    def __init__(self, folder: Path) -> None:
        # Imported here, since it takes seconds that the clock must not count.
        from torch.utils.tensorboard.writer import SummaryWriter

        self._open = partial(SummaryWriter, str(folder / "tensorboard"))
        self._writer: SummaryWriter | None = None

    def run_started(self, start: RunStart) -> None:
        self._writer = self._open()

    def stepped(self, step: Stepped) -> None:
        rate = step.at.samples / step.at.elapsed_s
        values = {
            "loss": step.loss,
            "learning_rate": step.learning_rate,
            "total_samples_per_s": rate,
        }
        self._write("train", values, step.at.step)

    def evaluated(self, evaluation: Evaluated) -> None:
        self._write("evaluation", evaluation.metrics, evaluation.at.step)

    def _write(self, section: str, values: dict[str, float], step: int) -> None:
        assert self._writer is not None
        for name, value in values.items():
            self._writer.add_scalar(f"{section}/{name}", value, step)

    def close(self) -> None:
        if self._writer:
            self._writer.close()


class Profiler(Observer):
    def __init__(self, folder: Path) -> None:
        from torch import profiler

        self._folder = folder
        self._has_started = False
        self._profile = profiler.profile(
            schedule=profiler.schedule(wait=0, warmup=1, active=_TRACED_STEPS, repeat=1),
            on_trace_ready=self._write,
            record_shapes=True,
        )

    def _write(self, profile: Any) -> None:
        """As `trace.json`, or if that exists as the first free one of `trace_1.json` and so on."""
        names = chain(["trace.json"], (f"trace_{number}.json" for number in count(1)))
        path = next(self._folder / name for name in names if not lexists(self._folder / name))
        profile.export_chrome_trace(str(path))
        print(f"The trace is in {path}.", file=sys.stderr)

    def stepped(self, step: Stepped) -> None:
        if self._has_started:
            self._profile.step()
        else:
            self._profile.start()
            self._has_started = True

    def close(self) -> None:
        if self._has_started:
            self._profile.stop()
            self._has_started = False


def optional_observers(plan: Plan, folder: Path) -> list[Observer]:
    observers: list[Observer] = [TensorBoard(folder)] if plan.options.tensorboard else []
    return [*observers, Profiler(folder)] if plan.options.profile else observers
