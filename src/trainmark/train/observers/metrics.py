"""Records each step: in `metrics.jsonl`, and if asked for in TensorBoard or a profiler's trace."""

import sys
from functools import partial
from itertools import chain, count
from os.path import lexists
from pathlib import Path
from typing import Any, TextIO

from trainmark.files import to_json
from trainmark.plan.plan import Plan
from trainmark.train.observers.events import Evaluated, Moment, Observer, RunStart, Stepped

FORMAT_VERSION = 1
_TRACED_STEPS = 3


class TensorBoard(Observer):
    """Writes the scalars that `--tensorboard` asks for."""

    def __init__(self, folder: Path) -> None:
        # Imported here, since it takes seconds that the clock must not count.
        from torch.utils.tensorboard.writer import SummaryWriter

        self._open = partial(SummaryWriter, str(folder / "tensorboard"))
        self._writer: SummaryWriter | None = None

    def run_started(self, start: RunStart) -> None:
        self._writer = self._open()

    def stepped(self, step: Stepped) -> None:
        throughput = step.at.samples / step.at.elapsed_s
        values = {
            "loss": step.loss,
            "learning_rate": step.learning_rate,
            "total_samples_per_s": throughput,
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
    """Traces a few steps for `--profile`."""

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
        """Write the trace under the first free name of `trace.json`, `trace_1.json` and so on."""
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
    """Return the observers that `--tensorboard` and `--profile` add."""
    observers: list[Observer] = []
    if plan.options.tensorboard:
        observers.append(TensorBoard(folder))
    if plan.options.profile:
        observers.append(Profiler(folder))
    return observers


class MetricsLog(Observer):
    """Writes a line of `metrics.jsonl` for each step and each evaluation."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: TextIO | None = None
        self._train_samples = 1

    def run_started(self, start: RunStart) -> None:
        self._file = self._path.open("a", encoding="utf-8", buffering=1)
        self._train_samples = start.schedule.train_samples

    def stepped(self, step: Stepped) -> None:
        scale = {} if step.loss_scale is None else {"loss_scale": step.loss_scale}
        self._write("train", step.at, loss=step.loss, learning_rate=step.learning_rate, **scale)

    def evaluated(self, evaluation: Evaluated) -> None:
        at = evaluation.at
        self._write("evaluation", at, metrics=evaluation.metrics, eval_samples=evaluation.samples)

    def _write(self, event: str, at: Moment, **values: Any) -> None:
        assert self._file is not None
        # BERT's rules count samples as its `epoch_num`.
        is_count = at.epoch == at.samples
        epoch = round(at.samples / self._train_samples, 6) if is_count else at.epoch
        position = {"step": at.step, "epoch": epoch, "samples": at.samples}
        line = {"event": event, **position, "elapsed_s": round(at.elapsed_s, 4), **values}
        self._file.write(to_json({**line, "format_version": FORMAT_VERSION}) + "\n")

    def close(self) -> None:
        if self._file:
            self._file.close()
