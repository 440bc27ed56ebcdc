"""Finds the files of the training and the validation rows in the folder that `--data` names."""

import re
from pathlib import Path
from typing import NamedTuple

from trainmark.data.text.sources import split_by_name
from trainmark.errors import InputError, abridge
from trainmark.files import visible_entries

GET_THE_DATA = "Get MLPerf's with `trainmark data fetch llama2_70b_lora`."
_NEMO_NAMES = ("train.npy", "validation.npy")
#: The hub's cache has the files in snapshots/REVISION/data.
_MAX_DEPTH = 3
#: What differs between the names of one set's shards: a hash or a number.
_SHARD_MARK = re.compile(r"[0-9a-f]{8,}|\d+")
_SHARD_COUNT = re.compile(r"(\d+)-of-(\d+)")


class DataFiles(NamedTuple):
    """The files of the two sets, each in the order of its rows."""

    train: tuple[Path, ...]
    validation: tuple[Path, ...]


def find_files(root: Path, with_train: bool = True) -> DataFiles:
    """Return the Parquet files, or else NeMo's .npy files, that lie nearest to the top."""
    if not root.is_dir():
        raise InputError(
            f"--data {root} is not a folder. Name the one with the training and validation files."
        )
    found = split_by_name(root, _nearest_files(root))
    train = _one_set(found.train, root, "train") if with_train else ()
    return DataFiles(train, _one_set(found.validation, root, "validation"))


def _nearest_files(root: Path) -> list[Path]:
    folders = [root]
    for _ in range(_MAX_DEPTH + 1):
        entries = [entry for folder in folders for entry in visible_entries(folder)]
        files = [Path(entry) for entry in entries if not entry.is_dir()]
        tables = [file for file in files if file.suffix.lower() == ".parquet"]
        if found := tables or [file for file in files if file.name in _NEMO_NAMES]:
            return found
        folders = [Path(entry) for entry in entries if entry.is_dir()]
    return []


def _one_set(files: list[Path], root: Path, use: str) -> tuple[Path, ...]:
    """Return the shards of one set. Unlike names are refused, as they may be copies."""
    if not files:
        raise InputError(
            f"{root} holds no {use} set, such as {use}-00000-of-00001.parquet or {use}.npy. "
            + GET_THE_DATA
        )
    sets = {(file.parent, _SHARD_MARK.sub("#", file.name)): file for file in files}
    if len(sets) > 1:
        raise InputError(
            f"There are several {use} sets: {abridge(sets.values())}. Name a folder that holds "
            "only one."
        )
    _check_complete(files)
    # Shorter names first, so that shard 10 follows shard 9.
    return tuple(sorted(files, key=lambda file: (len(file.name), file.name)))


def _check_complete(files: list[Path]) -> None:
    marks = [mark for file in files if (mark := _SHARD_COUNT.search(file.name))]
    numbers, counts = {int(mark[1]) for mark in marks}, {int(mark[2]) for mark in marks}
    if marks and (counts != {len(files)} or len(numbers) != len(files)):
        raise InputError(
            f"{files[0].parent} has {abridge(file.name for file in files)}, which by their names "
            "are not one whole set. Copy the missing shards, or move those of another set away."
        )
