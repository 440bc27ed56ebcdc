"""The folder that one run writes."""

import itertools
import json
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from trainmark.files import make_folder, replacing

_CHECKPOINT_NAME = re.compile(r"step_([0-9]{9,})\.pt")
SHARDS_SUFFIX = ".shards"
#: The file in a folder of shards that lists the chunks of each tensor.
CHUNK_INDEX = "chunks.json"


def checkpoint_name(step: int) -> str:
    return f"step_{step:09d}.pt"


def shards_folder(checkpoint: Path) -> Path:
    """Return the folder in which the tensors of a sharded model's checkpoint lie."""
    return checkpoint.with_suffix(SHARDS_SUFFIX)


def step_of(checkpoint: Path) -> int | None:
    """Return the step in a checkpoint's name, or None for a name such as `epoch_3.pt`."""
    match = _CHECKPOINT_NAME.fullmatch(checkpoint.name)
    return int(match[1]) if match else None


def saved_checkpoints(folder: Path) -> list[Path]:
    """Return the checkpoints that `--resume` can use, from the oldest to the newest."""
    steps = {path: step for path in folder.glob("*") if (step := step_of(path)) is not None}
    return sorted(steps, key=steps.__getitem__)


@dataclass(frozen=True)
class RunFolder:
    """The paths of the files in one run's folder."""

    path: Path

    @classmethod
    def create_next(cls, out: Path) -> Self:
        """Make the next free `run_<i>` in `out`. `mkdir` is atomic, so no two jobs get the same."""
        make_folder(out)
        for index in itertools.count():
            try:
                (out / f"run_{index}").mkdir()
            except FileExistsError:
                continue
            break
        folder = cls(out / f"run_{index}")
        folder.checkpoints.mkdir()
        return folder

    @property
    def config(self) -> Path:
        return self.path / "config.json"

    @property
    def system(self) -> Path:
        return self.path / "system.json"

    @property
    def set_place(self) -> Path:
        return self.path / "set.json"

    @property
    def mllog(self) -> Path:
        return self.path / "mllog.txt"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def result(self) -> Path:
        return self.path / "result.json"

    @property
    def telemetry(self) -> Path:
        return self.path / "telemetry.json"

    @property
    def appendix(self) -> Path:
        """The file of tables and pictures that a benchmark adds to the report."""
        return self.path / "appendix.json"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def reserve(self) -> Path:
        """A file that is removed when the run ends, so that a full disk still takes its result."""
        return self.path / ".reserve"

    def reopen(self, step: int, evaluated_step: int, other_files: Iterable[Path]) -> None:
        """Keep the last attempt's files in `attempt_<i>/`, and rewind the metrics to `step`."""
        names = (self.path / f"attempt_{index}" for index in itertools.count())
        attempt = next(name for name in names if not name.exists())
        attempt.mkdir()
        for file in (
            self.config,
            self.system,
            self.mllog,
            self.metrics,
            self.telemetry,
            self.result,
            *other_files,
        ):
            if file.is_file():
                copy = attempt / file.relative_to(self.path)
                copy.parent.mkdir(exist_ok=True)
                shutil.copy2(file, copy)
        self.result.unlink(missing_ok=True)
        self.metrics.touch()
        with (
            replacing(self.metrics) as partial,
            self.metrics.open("rb") as lines,
            partial.open("wb") as kept,
        ):
            kept.writelines(line for line in lines if _is_before(line, step, evaluated_step))


def _is_before(line: bytes, step: int, evaluated_step: int) -> bool:
    """Return whether a line of `metrics.jsonl` lies before the checkpoint being resumed."""
    try:
        record = json.loads(line)
    except ValueError:
        return False  # a kill cut the last line short
    last_step = step if record["event"] == "train" else evaluated_step
    return bool(record["step"] <= last_step)
