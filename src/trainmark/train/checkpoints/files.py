"""Writes and removes the files of checkpoints, and never a file that someone else put there."""

import errno
import itertools
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from trainmark.errors import RunError
from trainmark.files import replacing
from trainmark.records.run_folder import CHUNK_INDEX, shards_folder

#: What a save writes into a folder of shards, whether it finished or not.
_FILE_IN_SHARDS = re.compile(
    rf"""
    __[0-9]+_[0-9]+_0\.distcp | \.metadata | \.metadata\.tmp  # torch.distributed.checkpoint's
    | {re.escape(CHUNK_INDEX)} | \.{re.escape(CHUNK_INDEX)}\.partial
    | [0-9]+\.pt | \.[0-9]+\.pt\.partial  # release 0.1.0's
    """,
    re.VERBOSE,
)
_UNFINISHED_NAME = re.compile(r"\.(step_[0-9]{9,}|epoch_[0-9]+)\.pt\.partial")
_SHARDS_NAME = re.compile(r"(step_[0-9]{9,}|epoch_[0-9]+)\.shards")


class NoRoomError(RunError):
    """The disk or the quota is full."""


def write_file(path: Path, contents: Any) -> RunError | None:
    """Write a main file atomically. A failure is returned, since all ranks must hear of it."""
    try:
        path.parent.mkdir(exist_ok=True)
        with replacing(path) as partial, partial.open("wb") as file:
            torch.save(contents, file)
    except (OSError, RuntimeError) as error:
        return write_failure(path, error)
    return None


def write_failure(path: Path, error: Exception) -> RunError:
    """Describe a failed write. `torch.save` hides the system's error behind one of its own."""
    cause = error.__context__ if isinstance(error.__context__, OSError) else error
    is_full = getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
    kind = NoRoomError if is_full else RunError
    return kind(f"Cannot write {path}: {cause}. Earlier checkpoints are whole; free space.")


def size_on_disk(checkpoint: Path) -> int:
    parts = [checkpoint, *_shards_in(shards_folder(checkpoint))]
    return sum(part.stat().st_size for part in parts if part.exists())


def remove(checkpoint: Path) -> None:
    """Remove a checkpoint with its shards. A file that resists is no reason to end a run."""
    with suppress(OSError):
        checkpoint.unlink(missing_ok=True)
        _remove_shards(shards_folder(checkpoint))


def remove_unfinished(folder: Path) -> None:
    """Remove what failed or killed saves left behind."""
    for path in folder.glob("*"):
        if _UNFINISHED_NAME.fullmatch(path.name) and path.is_file():
            with suppress(OSError):
                path.unlink()
        elif _SHARDS_NAME.fullmatch(path.name) and not path.with_suffix(".pt").exists():
            _remove_shards(path)


def set_aside(checkpoint: Path) -> Path:
    """Free the name of a file that is not known to be this run's, and return its new one."""
    names = (checkpoint.with_stem(f"{checkpoint.stem}_aside_{n}") for n in itertools.count())
    aside = next(name for name in names if not os.path.lexists(name))
    checkpoint.rename(aside)
    with suppress(FileNotFoundError):
        shards_folder(checkpoint).rename(shards_folder(aside))
    return aside


def _shards_in(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*") if _FILE_IN_SHARDS.fullmatch(path.name)]


def _remove_shards(folder: Path) -> None:
    """Remove a folder of shards. A link stays, and so does any file of the user's."""
    if folder.is_symlink():
        return
    with suppress(OSError):
        for shard in _shards_in(folder):
            shard.unlink()
        folder.rmdir()
