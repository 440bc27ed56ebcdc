"""Writes `metrics.jsonl`."""

from pathlib import Path
from typing import Any, TextIO

from trainmark.files import to_json
from trainmark.train.observers.events import Evaluated, Moment, Observer, RunStart, Stepped

FORMAT_VERSION = 1


class MetricsLog(Observer):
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
