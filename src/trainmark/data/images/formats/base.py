"""The interface that each format of shards implements."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainmark.errors import InputError

#: A row for each image. It begins with the offset and length of the image's record.
Index = NDArray[np.int64]
RECORD_LIMIT_BYTES = 512 << 20


class UnusableShardsError(InputError):
    """A fault that the other records share, so that it is reported once."""


class Sample(NamedTuple):
    """An encoded image, and the labels that its record gives."""

    image: bytes
    #: The class, counted from 0, or None where the record has none.
    label: int | None
    #: ImageNet's label for the class, where the record also names that by its id.
    imagenet_label: int | None = None


class Format(ABC):
    """A format of shards, which can at least be read from start to end."""

    name: str
    #: The regular expression for a shard's name. `{split}` stands for the names of the split.
    shard_name: str
    #: What a shard's name may be instead, in a folder that is named for the split.
    shard_name_in_split: str = "(?!)"

    @abstractmethod
    def samples(self, shard: Path) -> Iterator[Sample]:
        """Yield the samples in the order of the file."""


class IndexedFormat(Format):
    """A format in which any image can be read without reading others."""

    @abstractmethod
    def index(self, shard: Path) -> Index:
        """Return a row for each image of the shard."""

    @abstractmethod
    def read(self, shard: Path, row: Sequence[int]) -> Sample:
        """Read the sample that a row of the index describes."""

    def labels_in(self, rows: Index) -> Index | None:
        """Return each row's label and ImageNet label (below 0 if absent), if the rows have them."""
        return None

    def index_all(self, shards: Sequence[Path]) -> list[Index]:
        with ThreadPoolExecutor(32) as pool:  # network file systems answer many requests at once
            return list(pool.map(self.index, shards))

    def samples(self, shard: Path) -> Iterator[Sample]:
        return (self.read(shard, row) for row in self.index(shard).tolist())


def read_stretch(path: Path, offset: int, length: int) -> bytes:
    """Read `length` bytes at `offset`, or as many as the file has."""
    if length > RECORD_LIMIT_BYTES:
        raise InputError(
            f"{path} has a record of {length:,} bytes at byte {offset:,}, over the limit of "
            f"{RECORD_LIMIT_BYTES:,}. Copy it again, with its index if it has one."
        )
    try:
        with path.open("rb", buffering=0) as file:
            return os.pread(file.fileno(), length, offset)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the file.") from None
