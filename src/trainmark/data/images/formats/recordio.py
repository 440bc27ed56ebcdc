"""MXNet's RecordIO, as im2rec.py writes it. MXNet itself no longer installs beside NumPy 2."""

import struct
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from trainmark.data.images.formats.base import Index, IndexedFormat, Sample, read_stretch
from trainmark.errors import InputError
from trainmark.files import MEBIBYTE, read_text

_MAGIC = struct.pack("<I", 0xCED7230A)
#: The magic number, and then which part this is in 3 bits and its length in 29.
_PART = struct.Struct("<4sI")
_LENGTH_BITS = 29
_WHOLE, _FIRST, _MIDDLE, _LAST = range(4)
#: How many labels follow, the label if none do, and two ids.
_IMAGE_HEADER = struct.Struct("<IfQQ")
_INDEX_LIMIT_BYTES = 512 * MEBIBYTE


class RecordIo(IndexedFormat):
    name = "RecordIO"
    shard_name = r"(.*[-_.])?{split}([-_.].*)?\.rec"
    shard_name_in_split = r".*\.rec"

    def index(self, shard: Path) -> Index:
        listing, size = shard.with_suffix(".idx"), shard.stat().st_size
        starts = _listed_starts(listing) if listing.is_file() else _scanned_starts(shard, size)
        index = np.stack([starts, np.diff(starts, append=size)], axis=1)
        if len(index):
            if starts[0] != 0 or starts[-1] >= size:
                raise _mismatch(shard, int(starts[0] or size))
            self.read(shard, index[-1].tolist())  # shows that neither file was cut short
        return index

    def read(self, shard: Path, row: Sequence[int]) -> Sample:
        record = _joined(read_stretch(shard, *row))
        if record is None or len(record) < _IMAGE_HEADER.size:
            raise _mismatch(shard, row[0])
        extra_labels, label, _, _ = _IMAGE_HEADER.unpack_from(record)
        if extra_labels == 1 and len(record) >= _IMAGE_HEADER.size + 4:
            (label,) = struct.unpack_from("<f", record, _IMAGE_HEADER.size)
        is_class = extra_labels <= 1 and label.is_integer()
        image = record[_IMAGE_HEADER.size + 4 * extra_labels :]
        return Sample(image, int(label) if is_class else None)


def _mismatch(shard: Path, offset: int) -> InputError:
    return InputError(
        f"{shard} breaks off at byte {offset:,}: it is truncated, not RecordIO, or not the file "
        f"that {shard.with_suffix('.idx').name} describes. Copy both again."
    )


def _listed_starts(listing: Path) -> Index:
    lines = read_text(listing, _INDEX_LIMIT_BYTES).split("\n")
    try:
        return np.unique(np.array([int(line.split()[1]) for line in lines if line.strip()], int))
    except (IndexError, ValueError, OverflowError):
        raise InputError(
            f"{listing} does not hold a key and an offset on each line. Copy it again, or "
            "remove it."
        ) from None


def _scanned_starts(shard: Path, size: int) -> Index:
    starts, position = [], 0
    while position < size:
        header = read_stretch(shard, position, _PART.size)
        if not header.startswith(_MAGIC) or len(header) < _PART.size:
            raise _mismatch(shard, position)
        part, length = divmod(_PART.unpack(header)[1], 1 << _LENGTH_BITS)
        if part in (_WHOLE, _FIRST):
            starts.append(position)
        position += _PART.size + _padded(length)
    return np.array(starts, dtype=np.int64)


def _joined(stored: bytes) -> bytes | None:
    """Join the parts of one record, which the writer cut wherever the magic number occurs."""
    parts, position = [], 0
    while stored.startswith(_MAGIC, position) and position + _PART.size <= len(stored):
        part, length = divmod(_PART.unpack_from(stored, position)[1], 1 << _LENGTH_BITS)
        position += _PART.size
        parts.append(stored[position : position + length])
        position += _padded(length)
        if part in (_WHOLE, _LAST):
            return _MAGIC.join(parts) if position == len(stored) else None
    return None


def _padded(length: int) -> int:
    return length + -length % 4


def write_records(samples: Iterable[tuple[bytes, int]], shard: Path, listing: Path) -> int:
    """Write the samples to `shard` and their offsets to `listing`, and return their count."""
    count = 0
    with shard.open("wb") as file, listing.open("w") as starts:
        for image, label in samples:
            starts.write(f"{count}\t{file.tell()}\n")
            pieces = _cut_at_magic(_IMAGE_HEADER.pack(0, label, count, 0) + image)
            middles = [_MIDDLE] * (len(pieces) - 2)
            parts = [_WHOLE] if len(pieces) == 1 else [_FIRST, *middles, _LAST]
            for part, piece in zip(parts, pieces, strict=True):
                file.write(_PART.pack(_MAGIC, part << _LENGTH_BITS | len(piece)))
                file.write(piece.ljust(_padded(len(piece)), b"\0"))
            count += 1
    return count


def _cut_at_magic(record: bytes) -> list[bytes]:
    words = np.frombuffer(record, "S4", len(record) // 4)
    cuts = (4 * np.flatnonzero(words == _MAGIC)).tolist()
    starts = [0, *(cut + len(_MAGIC) for cut in cuts)]
    return [record[start:end] for start, end in zip(starts, [*cuts, len(record)], strict=True)]
