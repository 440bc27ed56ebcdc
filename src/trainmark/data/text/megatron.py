"""Reads and writes Megatron's indexed data sets: a `.bin` of tokens and an `.idx` of documents."""

import mmap
import os
import struct
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainmark.data.text.windows import Documents, TokenFiles
from trainmark.errors import InputError, explain
from trainmark.files import refuse_lfs_pointer, replacing

#: The mark, the version, the type's code, the count of entries, and that of document bounds.
_HEADER = struct.Struct("<9sQBQQ")
_MARK, _VERSION = b"MMIDIDX\0\0", 1
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_INT32, _UINT16, _LEAST_INT32_VOCABULARY = 4, 8, 65_500
_MOST_DOCUMENTS, _CHECKED_AT_ONCE = 2**31 - 1, 1 << 20
_FIX = "Copy or make both files again."


class _Pair(NamedTuple):
    data: Path
    dtype: np.dtype[Any]
    token_count: int
    lengths: NDArray[np.int32]
    offsets: NDArray[np.int64]


def open_indexed(index: Path, *more: Path) -> Documents:
    """Open a pair by its `.idx`, or several pairs as one set in the order given."""
    pair = _open_pair(index) if not more else None
    if pair and pair.token_count:
        # Its index stays mapped, so that the ranks of a node share it.
        tokens = TokenFiles({pair.data: pair.token_count}, pair.dtype)
        return Documents(pair.data, tokens, pair.lengths, pair.offsets)
    return _joined([index, *more])


def _joined(indexes: list[Path]) -> Documents:
    """Open several pairs as one set. Empty ones, as a worker without input leaves, are skipped."""
    name = f"The set of {indexes[0]} to {indexes[-1].name}" if indexes[1:] else str(indexes[0])
    token_counts: dict[Path, int] = {}
    file_of_type: dict[np.dtype[Any], Path] = {}
    joined = array("i")
    for pair in map(_open_pair, indexes):
        if pair.token_count:
            token_counts[pair.data] = pair.token_count
            file_of_type.setdefault(pair.dtype, pair.data)
            joined.frombytes(pair.lengths.tobytes())
        if len(joined) > _MOST_DOCUMENTS:
            raise InputError(f"{name} has over {_MOST_DOCUMENTS:,} documents. Use fewer pairs.")
    if not token_counts:
        raise InputError(f"{name} holds no tokens. {_FIX}")
    if len(file_of_type) > 1:
        kinds = " and ".join(f"{file} holds {dtype}" for dtype, file in file_of_type.items())
        raise InputError(f"{kinds}, so they are not of one set. Keep one tokenizer's files.")
    (dtype,) = file_of_type
    lengths = np.frombuffer(joined, np.int32)
    offsets = np.cumsum(lengths, dtype=np.int64)
    offsets -= lengths
    offsets *= dtype.itemsize
    return Documents(name, TokenFiles(token_counts, dtype), lengths, offsets)


def _open_pair(index: Path) -> _Pair:
    data = index.with_suffix(".bin")
    indexed = _mapped(index)
    with _opened(data) as file:
        stored_bytes = os.fstat(file.fileno()).st_size
    if len(indexed) < _HEADER.size or indexed[: len(_MARK)] != _MARK:
        raise InputError(f"{index} is not an index of Megatron's. {_FIX}")
    _, version, code, count, bounds = _HEADER.unpack_from(indexed)
    if version != _VERSION or code not in _TYPES:
        raise InputError(
            f"{index} has version {version} and type {code}. "
            "Only whole numbers in version 1 are read."
        )
    if count > _MOST_DOCUMENTS:
        raise InputError(
            f"{index} lists {count:,} documents. It must have 1 to {_MOST_DOCUMENTS:,}."
        )
    # A multimodal set's index has one more byte for each entry.
    if len(indexed) - (size := _HEADER.size + 12 * count + 8 * bounds) not in (0, count):
        raise InputError(
            f"{index} has {len(indexed):,} bytes, but its header says {size:,}. {_FIX}"
        )
    dtype = np.dtype(_TYPES[code])
    lengths = np.frombuffer(indexed, "<i4", count, _HEADER.size)
    offsets = np.frombuffer(indexed, "<i8", count, _HEADER.size + 4 * count)
    needed = _bytes_indexed(index, lengths, offsets, dtype.itemsize)
    if needed and not stored_bytes:
        raise InputError(f"{data} is empty. {_FIX}")
    if needed != stored_bytes:
        raise InputError(
            f"{data} has {stored_bytes:,} bytes, but {index.name} describes {needed:,}. One is cut "
            f"short, or they are not a pair. {_FIX}"
        )
    return _Pair(data, dtype, needed // dtype.itemsize, lengths, offsets)


def _opened(path: Path) -> IO[bytes]:
    refuse_lfs_pointer(path)
    try:
        return path.open("rb")
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}. A set needs both its .bin and its .idx."
        ) from None


def _mapped(path: Path) -> mmap.mmap:
    try:
        with _opened(path) as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise InputError(f"Cannot read {explain(error, path)}") from None
    except ValueError:
        raise InputError(f"{path} is empty. {_FIX}") from None


def _bytes_indexed(index: Path, lengths: Any, offsets: Any, item_bytes: int) -> int:
    """Return the bytes that an index covers, after checking that it has no gap or overlap."""
    total = 0
    for first in range(0, len(lengths), _CHECKED_AT_ONCE):
        block = slice(first, first + _CHECKED_AT_ONCE)
        sizes = lengths[block].astype(np.int64) * item_bytes
        ends = total + np.cumsum(sizes)
        if (is_wrong := (sizes < 0) | (offsets[block] != ends - sizes)).any():
            raise InputError(
                f"{index} is damaged at document {first + is_wrong.argmax():,}. {_FIX}"
            )
        total = int(ends[-1])
    return total


class IndexedWriter:
    def __init__(self, file: IO[bytes], dtype: str) -> None:
        self._file, self._dtype = file, dtype
        self.lengths = array("i")

    def add(self, ids: Sequence[int]) -> None:
        self._file.write(np.array(ids, self._dtype).tobytes())
        self.lengths.append(len(ids))


@contextmanager
def writing_indexed(index: Path, vocab_size: int) -> Iterator[IndexedWriter]:
    """Yield a writer of one pair, whose files appear only once they are whole."""
    code = _INT32 if vocab_size >= _LEAST_INT32_VOCABULARY else _UINT16
    with replacing(index.with_suffix(".bin")) as partial, partial.open("wb") as file:
        writer = IndexedWriter(file, _TYPES[code])
        yield writer
    lengths = np.array(writer.lengths, "<i4")
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(_TYPES[code]).itemsize
    with replacing(index) as partial, partial.open("wb") as file:
        file.write(_HEADER.pack(_MARK, _VERSION, code, len(lengths), len(lengths) + 1))
        for part in (lengths, offsets, np.arange(len(lengths) + 1, dtype="<i8")):
            file.write(part.tobytes())
