"""Reads single sequences from padded HDF5, variable-length HDF5 and TFRecord shards."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

import h5py
import numpy as np
from numpy.typing import NDArray

from trainmark.data.tfrecord import FOOTER_BYTES, index_records, read_example
from trainmark.errors import InputError, abridge
from trainmark.files import MEBIBYTE, refuse_lfs_pointer, replacing

Ints = NDArray[Any]
HDF5_SUFFIXES = (".hdf5", ".hdf", ".h5")
FIELDS = (
    "input_ids",
    "segment_ids",
    "masked_lm_positions",
    "masked_lm_ids",
    "next_sentence_labels",
)
_CHUNK_CACHE_BYTES = 40 * MEBIBYTE
_BLOCK_ROWS = 8192


class Sample(NamedTuple):
    """One masked pair of sentences, without padding."""

    tokens: Ints
    segments: Ints
    masked_positions: Ints
    masked_labels: Ints
    #: 1 means that the second segment is random.
    next_label: int


class Shard(ABC):
    """A file of samples, or a piece of one."""

    name: str
    #: In the file, of which this may be a piece.
    first_row = 0

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def costs(self) -> Ints:
        """For each row, a number that grows with its count of tokens."""

    @abstractmethod
    def read(self, rows: Sequence[int]) -> list[Sample]:
        """Read the samples in `rows`, which must be increasing."""

    def checked(self, rows: Sequence[int], vocab_size: int, max_length: int) -> list[Sample]:
        """Read the samples in `rows`, and refuse any that the model cannot take."""
        samples = self.read(rows)
        for row, sample in zip(rows, samples, strict=True):
            if fault := find_fault(sample, vocab_size, max_length):
                raise InputError(
                    f"{self.name}, record {self.first_row + row}, {fault}. Use data made for "
                    "this model; `trainmark data check` names all such records."
                )
        return samples


def find_fault(sample: Sample, vocab_size: int, max_length: int) -> str | None:
    """Say what keeps the model from taking a sample, or return None."""
    tokens, segments, positions, labels, next_label = sample
    if not 0 < len(tokens) <= max_length:
        return f"has {len(tokens)} tokens, not 1 to {max_length}"
    if len(segments) != len(tokens) or len(labels) != len(positions):
        return "has fields whose lengths disagree"
    ids = np.concatenate([tokens, labels])
    if ids.max() >= vocab_size or ids.min() < 0:
        beyond = ids.max() if ids.max() >= vocab_size else ids.min()
        return f"has token id {beyond}, beyond a vocabulary of {vocab_size:,}"
    if len(positions) and not 0 < positions.min() <= positions.max() < len(tokens):
        return "has a masked position outside its tokens"
    if next_label not in (0, 1) or not 0 <= segments.min() <= segments.max() <= 1:
        return "has a segment or next-sentence label other than 0 or 1"
    return None


def _unpadded(fields: Sequence[Any], mask: Ints | None, weights: Ints | None = None) -> Sample:
    tokens, segments, positions, labels, next_label = fields
    if mask is not None and len(mask) == len(tokens) == len(segments):
        length = np.count_nonzero(mask)
        tokens, segments = tokens[:length], segments[:length]
    if len(positions) == len(labels):
        is_weighted = weights is not None and len(weights) == len(positions)
        # Position 0 is [CLS], which is never masked, so it marks padding.
        is_real = (weights if is_weighted else positions) != 0
        positions, labels = positions[is_real], labels[is_real]
    flat = np.ravel(next_label)
    return Sample(tokens, segments, positions, labels, int(flat[0]) if len(flat) == 1 else -1)


class Hdf5Shard(Shard):
    def __init__(self, path: Path, span: range | None = None) -> None:
        """Open all of the file's rows, or those in `span`."""
        self.name = str(path)
        try:
            # Locks fail on many cluster file systems, and nobody writes here.
            file = h5py.File(path, "r", locking=False, rdcc_nbytes=_CHUNK_CACHE_BYTES)
            names = set(file)
        except (OSError, RuntimeError) as error:
            refuse_lfs_pointer(path)
            raise self._damaged(error) from None
        if "packed_input_len" in names:
            raise InputError(
                f"{path} is packed HDF5, which is not read: trainmark skips padding by itself. "
                "Use the padded or variable-length shards that it was packed from."
            )
        if missing := [name for name in FIELDS if name not in names]:
            raise InputError(f"{path} lacks {abridge(missing)}. Use MLPerf's shard format.")
        self._fields = [file[name] for name in FIELDS]
        self._mask = file["input_mask"] if "input_mask" in names else None
        if self._mask is None and self._fields[0].ndim == 2:
            raise InputError(f"{path} is padded but lacks input_mask. Use MLPerf's shard format.")
        if len({len(field) for field in (*self._fields, self._mask) if field is not None}) > 1:
            raise InputError(f"The fields of {path} have different row counts. Create it again.")
        self._is_whole, self._span = span is None, span or range(len(self._fields[0]))
        self.first_row = self._span.start

    def __len__(self) -> int:
        return len(self._span)

    @cached_property
    def costs(self) -> Ints:
        if self._is_whole:
            _read_ahead(self.name)
        source = self._fields[1] if self._mask is None else self._mask
        measure = len if self._mask is None else np.count_nonzero
        try:
            starts, end = self._span[::_BLOCK_ROWS], self._span.stop
            blocks = (source[start : min(start + _BLOCK_ROWS, end)] for start in starts)
            return np.array([measure(row) for block in blocks for row in block])
        except OSError as error:
            raise self._damaged(error) from None

    def read(self, rows: Sequence[int]) -> list[Sample]:
        rows = [self.first_row + row for row in rows]
        is_run = rows[-1] - rows[0] == len(rows) - 1
        chosen = slice(rows[0], rows[-1] + 1) if is_run else np.asarray(rows)
        try:
            columns = [field[chosen] for field in self._fields]
            masks = [None] * len(rows) if self._mask is None else self._mask[chosen]
        except OSError as error:
            raise self._damaged(error) from None
        return [_unpadded(fields, mask) for *fields, mask in zip(*columns, masks, strict=True)]

    def _damaged(self, error: Exception) -> InputError:
        return InputError(f"{self.name} is truncated or damaged: {error}. Copy it again.")


class RecordShard(Shard):
    def __init__(self, path: Path, offset: int = 0, limit: int | None = None) -> None:
        """Index all of the file's records, or up to `limit` from the one at `offset`."""
        self.name, self._path = str(path), path
        refuse_lfs_pointer(path)
        self._records = index_records(path, offset, limit)
        #: The offset of the next record.
        self.end = int(self._records[-1].sum()) + FOOTER_BYTES if len(self) else offset

    def __len__(self) -> int:
        return len(self._records)

    @property
    def costs(self) -> Ints:
        # Padding takes one byte an id, and nearly every real token two or three.
        return self._records[:, 1]

    def read(self, rows: Sequence[int]) -> list[Sample]:
        return [self._sample(row) for row in rows]

    def _sample(self, row: int) -> Sample:
        features = read_example(self._path, *self._records[row].tolist())
        arrays = {name: np.array(values) for name, values in features.items()}
        needed = (*FIELDS, "input_mask")
        integers = [name for name, array in arrays.items() if array.dtype.kind == "i"]
        empty = [name for name, array in arrays.items() if not array.size]
        if bad := [name for name in needed if name not in integers + empty]:
            raise InputError(
                f"{self.name}, record {row}, lacks integer {abridge(bad)}. Use MLPerf's format."
            )
        fields = [arrays[name] for name in FIELDS]
        return _unpadded(fields, arrays["input_mask"], arrays.get("masked_lm_weights"))


class MemoryShard(Shard):
    def __init__(self, samples: list[Sample]) -> None:
        self.name, self._samples = "The packaged text", samples

    def __len__(self) -> int:
        return len(self._samples)

    @cached_property
    def costs(self) -> Ints:
        return np.array([len(sample.tokens) for sample in self._samples])

    def read(self, rows: Sequence[int]) -> list[Sample]:
        return [self._samples[row] for row in rows]


def is_records(source: Path | Shard) -> TypeGuard[Path]:
    return isinstance(source, Path) and source.suffix.lower() not in HDF5_SUFFIXES


def pieces_of(path: Path, rows: int, random: np.random.Generator) -> Iterator[Shard]:
    """Yield runs of rows that cover the file. TFRecords can be found only in their order."""
    if is_records(path):
        offset = first_row = 0
        while len(piece := RecordShard(path, offset, rows)):
            piece.first_row, first_row, offset = first_row, first_row + rows, piece.end
            yield piece
    else:
        count = len(open_shard(path))
        for start in random.permutation(range(0, count, rows)).tolist():
            yield Hdf5Shard(path, range(start, min(start + rows, count)))


def open_shard(source: Path | Shard) -> Shard:
    if isinstance(source, Shard):
        return source
    shard = RecordShard(source) if is_records(source) else Hdf5Shard(source)
    if not len(shard):
        raise InputError(f"{source} holds no sequences. Copy it again, or remove it.")
    return shard


def write_shard(path: Path, samples: Sequence[Sample], vocab_size: int) -> None:
    """Write variable-length HDF5, as NVIDIA's MLPerf scripts write it."""
    id_type = np.int16 if vocab_size <= 2**15 else np.int32
    *ragged, next_labels = zip(*samples, strict=True)
    kinds = (id_type, np.int8, np.int16, id_type)
    with replacing(path) as partial, h5py.File(partial, "w", locking=False) as file:
        for name, rows, kind in zip(FIELDS, ragged, kinds, strict=False):
            column = np.empty(len(rows), h5py.vlen_dtype(kind))
            for index, row in enumerate(rows):
                column[index] = row.astype(kind)
            file.create_dataset(name, data=column)
        file.create_dataset(FIELDS[-1], data=np.array(next_labels, np.int8))


def _read_ahead(path: str) -> None:
    """Have the kernel read a file in order, since storage serves random rows slowly."""
    if sys.platform == "linux":
        with Path(path).open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)
