"""The files of checkpoints. A sharded model's lie in a folder beside the small main file."""

import errno
import itertools
import os
import re
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from trainmark.errors import RunError
from trainmark.files import replacing

_SHARDS = ".shards"
_SHARD_NAME = re.compile(r"[0-9]+\.pt|\.[0-9]+\.pt\.partial")
_UNFINISHED_NAME = re.compile(r"\.(step_[0-9]{9,}|epoch_[0-9]+)\.pt\.partial")
_SHARDS_NAME = re.compile(r"(step_[0-9]{9,}|epoch_[0-9]+)\.shards")


class NoRoomError(RunError):
    """The disk or the quota is full."""


def shard_file(checkpoint: Path, shard: int) -> Path:
    return checkpoint.with_suffix(_SHARDS) / f"{shard}.pt"


def write_file(path: Path, contents: Any) -> RunError | None:
    """Returns the failure, if any, since all ranks must hear of it before one raises it."""
    try:
        path.parent.mkdir(parents=path.parent.suffix == _SHARDS, exist_ok=True)
        with replacing(path) as partial, partial.open("wb") as file:
            torch.save(contents, file)
    except (OSError, RuntimeError) as error:
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        is_full = getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        kind = NoRoomError if is_full else RunError
        return kind(f"Cannot write {path}: {cause}. Earlier checkpoints are whole; free space.")
    return None


def size_on_disk(checkpoint: Path) -> int:
    parts = (checkpoint, *_shards_in(checkpoint.with_suffix(_SHARDS)))
    return sum(part.stat().st_size for part in parts if part.exists())


def remove(checkpoint: Path) -> None:
    """A file that cannot be removed is no reason to end a run."""
    with suppress(OSError):
        checkpoint.unlink(missing_ok=True)
        _remove_shards(checkpoint.with_suffix(_SHARDS))


def remove_unfinished(folder: Path) -> None:
    """Remove what saves left behind that failed or were killed."""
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
        checkpoint.with_suffix(_SHARDS).rename(aside.with_suffix(_SHARDS))
    return aside


def _shards_in(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*") if _SHARD_NAME.fullmatch(path.name)]


def _remove_shards(folder: Path) -> None:
    """A link, and a folder that holds other files too, were put there by the user and stay."""
    if folder.is_symlink():
        return
    with suppress(OSError):
        for shard in _shards_in(folder):
            shard.unlink()
        folder.rmdir()


def is_whole(path: Path) -> bool:
    """`torch.load` ignores the archive's checksums, so it would accept flipped bytes."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (OSError, ValueError, EOFError, NotImplementedError, zipfile.BadZipFile):
        return False
