"""The observers that `--tensorboard` and `--profile` add."""

from pathlib import Path
from typing import Any

from trainmark.config.plan import Plan
from trainmark.observe.events import Evaluated, Observer, Stepped

_SKIPPED_STEPS, _TRACED_STEPS = 2, 3


class TensorBoard(Observer):
    def __init__(self, folder: Path) -> None:
        from torch.utils.tensorboard.writer import SummaryWriter

        self._writer = SummaryWriter(str(folder / "tensorboard"))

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
        for name, value in values.items():
            self._writer.add_scalar(f"{section}/{name}", value, step)

    def close(self) -> None:
        self._writer.close()


class Profiler(Observer):
    def __init__(self, path: Path) -> None:
        self._path, self._seen = path, 0
        self._profile: Any = None

    def stepped(self, step: Stepped) -> None:
        self._seen += 1
        if self._seen == _SKIPPED_STEPS:
            import torch

            self._profile = torch.profiler.profile(record_shapes=True)
            self._profile.start()
        elif self._seen == _SKIPPED_STEPS + _TRACED_STEPS:
            self.close()

    def close(self) -> None:
        if self._profile:
            self._profile.stop()
            self._profile.export_chrome_trace(str(self._path))
            self._profile = None


def optional_observers(plan: Plan, folder: Path) -> list[Observer]:
    observers: list[Observer] = [TensorBoard(folder)] if plan.options.tensorboard else []
    return [*observers, Profiler(folder / "trace.json")] if plan.options.profile else observers
