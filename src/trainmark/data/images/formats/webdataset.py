"""WebDataset: tar files in which an image and its label have one name and different suffixes."""

import itertools
import json
import lzma
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import numpy as np

from trainmark.data.images.formats.base import (
    RECORD_LIMIT_BYTES,
    Format,
    Index,
    IndexedFormat,
    Sample,
    read_stretch,
)
from trainmark.data.images.imagenet import imagenet_labels, synset_in
from trainmark.data.images.sets import has_image_suffix
from trainmark.errors import InputError
from trainmark.files import is_hidden
from trainmark.plan.detection import usable_cores

_LABEL_LIMIT_BYTES = 1 << 20
_NO_LABEL = -(2**63)
_SHARDS_PER_WORKER = 8


class WebDataset(IndexedFormat):
    name = "WebDataset"
    shard_name = r"(.*[-_.])?{split}[-_.]\d+(-of-\d+)?\.tar"
    # Not n01440764.tar, which is one class of the official archive.
    shard_name_in_split = r"(.*[-_.])?\d+\.tar"

    def index(self, shard: Path) -> Index:
        rows = []
        with _opened(shard, "r:") as archive:
            for image, label in _pairs(archive, shard):
                labels = (_NO_LABEL if each is None else each for each in (label, _named(image)))
                rows.append((image.offset_data, image.size, *labels))
            # tarfile takes a file that ends between two members for a whole one.
            if read_stretch(shard, archive.offset, tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError(f"it breaks off at byte {archive.offset:,}")
        return np.array(rows, dtype=np.int64).reshape(-1, 4)

    def index_all(self, shards: Sequence[Path]) -> list[Index]:
        """Index the shards in processes, because tarfile parses each header in Python."""
        from trainmark.data.prefetch import prefetch

        workers = min(usable_cores(), len(shards) // _SHARDS_PER_WORKER)
        return list(prefetch(self.index, shards, workers))

    def read(self, shard: Path, row: Sequence[int]) -> Sample:
        offset, length, *labels = row
        label, imagenet_label = (None if each == _NO_LABEL else each for each in labels)
        return Sample(read_stretch(shard, offset, length), label, imagenet_label)

    def labels_in(self, rows: Index) -> Index:
        return rows[:, 2:]


class CompressedWebDataset(Format):
    name = "compressed WebDataset"
    shard_name = r"(.*[-_.])?{split}[-_.]\d+(-of-\d+)?\.(tgz|tar\.(gz|bz2|xz))"
    shard_name_in_split = r"(.*[-_.])?\d+\.(tgz|tar\.(gz|bz2|xz))"

    def samples(self, shard: Path) -> Iterator[Sample]:
        # Twice, since going back in a compressed file means starting again.
        with _opened(shard, "r:*") as ahead, _opened(shard, "r:*") as behind:
            for image, label in _pairs(ahead, shard):
                yield Sample(_contents(behind, image, RECORD_LIMIT_BYTES), label, _named(image))


@contextmanager
def _opened(shard: Path, mode: str) -> Iterator[tarfile.TarFile]:
    try:
        with tarfile.open(shard, mode) as archive:  # type: ignore[call-overload]
            yield archive
    except (OSError, EOFError, tarfile.TarError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"Cannot read {shard} as a tar file: {error}. Copy it again.") from None


def _pairs(archive: tarfile.TarFile, shard: Path) -> Iterator[tuple[tarfile.TarInfo, int | None]]:
    """Yield each image of the archive with its label."""
    files = (
        member
        for member in archive
        if member.isfile() and not is_hidden(member.name.rpartition("/")[2])
    )
    for key, members in itertools.groupby(files, _key):
        images, labels = [], {}
        for member in members:
            if has_image_suffix(member.name):
                images.append(member)
            elif member.name.endswith(".cls"):
                labels["cls"] = _contents(archive, member, _LABEL_LIMIT_BYTES)
            elif member.name.endswith(".json") and not labels:
                labels["json"] = _contents(archive, member, _LABEL_LIMIT_BYTES)
        if len(images) > 1:
            raise InputError(f"{shard} has {len(images)} images named {key}. Keep one of each.")
        if images:
            yield images[0], _label(labels)


def _named(image: tarfile.TarInfo) -> int | None:
    """Return ImageNet's label for the id in the image's name."""
    return imagenet_labels().get(synset_in(image.name) or "")


def _key(member: tarfile.TarInfo) -> str:
    folder, slash, name = member.name.rpartition("/")
    return folder + slash + name.partition(".")[0]


def _contents(archive: tarfile.TarFile, member: tarfile.TarInfo, limit_bytes: int) -> bytes:
    file = archive.extractfile(member)
    if file is None or member.size > limit_bytes:
        raise tarfile.ReadError(f"{PurePosixPath(member.name).name} has over {limit_bytes:,} bytes")
    return file.read()


def _label(files: dict[str, bytes]) -> int | None:
    try:
        text = files["cls"].decode() if "cls" in files else str(json.loads(files["json"])["label"])
        label = imagenet_labels().get(text.strip())
        label = int(text) if label is None else label
    except (LookupError, TypeError, ValueError, RecursionError):
        return None
    return label if abs(label) < 2**31 else None
