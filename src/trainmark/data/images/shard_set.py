"""Finds a split's shards (files of many images) by name, and opens them as one set."""

import itertools
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trainmark.data.extent import Extent
from trainmark.data.images.formats.base import (
    Format,
    Index,
    IndexedFormat,
    Sample,
    UnusableShardsError,
)
from trainmark.data.images.formats.huggingface import HuggingFaceTables
from trainmark.data.images.formats.recordio import RecordIo
from trainmark.data.images.formats.tfrecord import TfRecord
from trainmark.data.images.formats.webdataset import CompressedWebDataset, WebDataset
from trainmark.data.images.imagenet import imagenet_labels
from trainmark.data.images.sets import ImageSet, has_image_suffix
from trainmark.errors import InputError, abridge
from trainmark.files import refuse_lfs_pointer, visible_entries

SPLIT_NAMES = {"train": ("train",), "val": ("val", "validation", "valid")}
#: Where a folder holds several formats, the first is used.
_FORMATS = (TfRecord(), RecordIo(), WebDataset(), HuggingFaceTables(), CompressedWebDataset())
_NUMBERED = re.compile(r"-\d+-of-(\d+)")
_ENDS_IN_NUMBER = re.compile(r"(.*?)(\d+)(\.[a-z][a-z0-9.]*)")


@dataclass(frozen=True)
class Shards:
    """The files of one split, which all have one format."""

    format: Format
    paths: list[Path]

    @property
    def root(self) -> Path:
        """The folder that holds the other split too."""
        folder = self.paths[0].parent
        is_one_split = any(folder.name.lower() in names for names in SPLIT_NAMES.values())
        return folder.parent if is_one_split else folder

    def gaps(self) -> str | None:
        """Say which numbers are missing between the shards' first and last."""
        numbers_of: dict[str, list[int]] = {}
        for path in self.paths:
            if not _NUMBERED.search(path.name) and (match := _ENDS_IN_NUMBER.fullmatch(path.name)):
                numbers_of.setdefault(match[1], []).append(int(match[2]))
        missing = [
            str(before + 1) if after - before == 2 else f"{before + 1} to {after - 1}"
            for numbers in numbers_of.values()
            for before, after in itertools.pairwise(sorted(numbers))
            if after - before > 1
        ]
        if not missing:
            return None
        return (
            f"The shards from {self.paths[0]} to {self.paths[-1].name} have gaps in their numbers: "
            f"{abridge(missing)}. Copy the missing shards, or number these in a row if they are "
            "all that you meant."
        )

    def samples(self) -> Iterator[tuple[bytes, int]]:
        """Yield each image with its label, in the order of the files."""
        for shard in self.paths:
            refuse_lfs_pointer(shard)
            for sample in self.format.samples(shard):
                yield sample.image, _checked_label(sample, None, self.format, shard)


def shards_in(folder: Path, split: str) -> Shards | None:
    """Return the shards of a split that lie directly in this folder, if any do."""
    entries = visible_entries(folder)
    names = [entry.name for entry in entries if not entry.is_dir()]
    is_split_folder = folder.name.lower() in SPLIT_NAMES[split]
    # Archives are often left beside what was unpacked from them.
    is_unpacked = is_split_folder and (
        len(names) < len(entries) or any(map(has_image_suffix, names))
    )
    formats = [TfRecord()] if is_unpacked else _FORMATS
    for file_format in formats:
        pattern = file_format.shard_name.replace("{split}", f"({'|'.join(SPLIT_NAMES[split])})")
        if is_split_folder:
            pattern += f"|{file_format.shard_name_in_split}"
        if found := list(filter(re.compile(pattern).fullmatch, names)):
            _check_complete(found, folder, split)
            return Shards(file_format, [folder / name for name in found])
    return None


def _check_complete(names: list[str], folder: Path, split: str) -> None:
    stated = {int(match[1]) for name in names if (match := _NUMBERED.search(name))}
    if stated - {len(names)}:
        raise InputError(
            f"{folder} has {len(names):,} {split} shards, but their names say "
            f"{max(stated):,}. Copy the missing ones, or remove those of another set."
        )


class ShardSet(ImageSet):
    """Images in shards, each of which is read by its offset."""

    def __init__(self, shards: Shards, classes: int | None, names: Sequence[str] = ()) -> None:
        """Index the shards, for a model with `classes` outputs, or None if it needs no labels.

        `names` are the classes in label order. A record that names one of them by its ImageNet id
        gets that label, whatever number it carries.
        """
        known = imagenet_labels()
        self._label_of = {known[name]: label for label, name in enumerate(names) if name in known}
        refuse_lfs_pointer(shards.paths[0])
        if not isinstance(shards.format, IndexedFormat):
            raise InputError(
                f"{shards.root} holds {shards.format.name} files, in which an image cannot be "
                "reached by its number. Convert them once with `trainmark data prepare resnet50 "
                f"--data {shlex.quote(str(shards.root))} --out FOLDER`."
            )
        self._format, self._shards, self._classes = shards.format, shards.paths, classes
        indexes = self._format.index_all(self._shards)
        pairs = zip(self._shards, indexes, strict=True)
        if empty := [path for path, records in pairs if not len(records)]:
            raise InputError(f"Empty shards, without an image: {abridge(empty)}. Copy them again.")
        self._firsts = np.cumsum([0, *map(len, indexes)])
        self._records = np.concatenate(indexes)

    def __len__(self) -> int:
        return len(self._records)

    def read(self, index: int) -> tuple[bytes, int]:
        shard = self._shards[self._shard(index)]
        sample = self._format.read(shard, self._records[index].tolist())
        if self._classes is None:
            return sample.image, 0
        if sample.imagenet_label in self._label_of:
            return sample.image, self._label_of[sample.imagenet_label]
        return sample.image, _checked_label(sample, self._classes, self._format, shard)

    def stored_labels(self, most_reads: int) -> Index:
        """Return each record's number and ImageNet label. Those that it lacks are below 0.

        Where the index does not hold them, they are those of evenly spaced records.
        """
        if (indexed := self._format.labels_in(self._records)) is not None:
            return indexed
        rows = []
        for index in np.linspace(0, len(self) - 1, min(len(self), most_reads), dtype=int):
            with suppress(InputError):  # whatever reads the image names the damage
                shard = self._shards[self._shard(index)]
                labels = self._format.read(shard, self._records[index].tolist())[1:]
                rows.append([-1 if label is None else label for label in labels])
        return np.array(rows, dtype=np.int64).reshape(-1, 2)

    def name(self, index: int) -> str:
        shard = self._shard(index)
        return f"{self._shards[shard]}, record {index - self._firsts[shard]},"

    def extent(self, index: int) -> Extent:
        return Extent(self._shards[self._shard(index)], *self._records[index, :2].tolist())

    def _shard(self, index: int) -> int:
        return int(np.searchsorted(self._firsts, index, side="right")) - 1

    def index_bytes(self) -> bytes:
        # Stored runs have fingerprints of these columns, and must still resume.
        return self._records[:, :3].tobytes()


def _checked_label(sample: Sample, classes: int | None, file_format: Format, shard: Path) -> int:
    if sample.label is None or sample.label < 0:
        raise UnusableShardsError(
            f"{shard}, a {file_format.name} file, has an image without a class number. Use a "
            "labelled split, whose labels are whole numbers or ImageNet ids."
        )
    if classes is not None and sample.label >= classes:
        raise UnusableShardsError(
            f"{shard}, a {file_format.name} file, has an image of class {sample.label + 1:,} "
            f"counted from 1, but the model has {classes:,} outputs. Use --set num_classes with "
            "their count, or number the classes as the README's table says."
        )
    return sample.label
