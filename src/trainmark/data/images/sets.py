"""Numbered sets of encoded images: in files or in memory.

Their indexes are a few flat arrays, so loader processes share them instead of copying them.
"""

import hashlib
import io
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from trainmark.data.extent import Extent
from trainmark.errors import InputError

_FINGERPRINT_PROBES = 16
_SUFFIXES = (".jpeg", ".jpg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")
_JPEG_END = b"\xff\xd9"
# What PIL raises for bytes that are not a whole image.
DECODE_ERRORS = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)


class ImageSet(ABC):
    """Encoded images and their labels, each of which can be read by its number."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, index: int) -> tuple[bytes, int]:
        """Return the encoded image and its label."""

    @abstractmethod
    def name(self, index: int) -> str:
        """Return what messages call the image."""

    @abstractmethod
    def index_bytes(self) -> bytes:
        """Return the index as bytes, for the fingerprint."""

    def extent(self, index: int) -> Extent | None:
        """Return where the image lies on storage, or None if it is in memory."""
        return None

    def extents(self, count: int) -> list[Extent]:
        """Return where up to `count` random images lie on storage."""
        chosen = np.random.default_rng().permutation(len(self))[:count]
        return list(filter(None, map(self.extent, chosen)))

    def fingerprint(self) -> str:
        """Return a digest of the whole index, and of a few evenly spaced images."""
        digest = hashlib.sha256(self.index_bytes())
        for index in np.linspace(0, len(self) - 1, _FINGERPRINT_PROBES, dtype=int):
            digest.update(self.read(index)[0])
        return digest.hexdigest()[:16]

    def decode(self, index: int, encoded: bytes) -> Image.Image:
        """Decode the image to RGB, or raise an `InputError` that names it."""
        try:
            image = Image.open(io.BytesIO(encoded))
            image.load()
            if image.mode.startswith("I;16"):
                return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)).convert("RGB")
            return image if image.mode == "RGB" else image.convert("RGBA").convert("RGB")
        except DECODE_ERRORS as error:
            reason = "not an image" if isinstance(error, Image.UnidentifiedImageError) else error
            raise InputError(
                f"{self.name(index)} is damaged: {reason}. Replace it; "
                "`trainmark data check` names all such files."
            ) from None

    def for_dali(self, index: int, encoded: bytes) -> tuple[bytes, tuple[int, int]]:
        """Return the image as a file that DALI decodes as PIL does, and its height and width.

        Only whole, ordinary JPEGs pass as they are. A decoder that reads just the crop may miss a
        cut-off file, and GPU decoders differ on CMYK.
        """
        with suppress(*DECODE_ERRORS):
            header = Image.open(io.BytesIO(encoded), formats=["JPEG"])
            if header.mode in ("RGB", "L") and encoded.endswith(_JPEG_END):
                return encoded, (header.height, header.width)
        image, bitmap = self.decode(index, encoded), io.BytesIO()
        image.save(bitmap, "BMP")
        return bitmap.getvalue(), (image.height, image.width)


class FileSet(ImageSet):
    """Images in one file each, with `names` relative to `root`."""

    def __init__(self, root: Path, names: Sequence[str], labels: Sequence[int]) -> None:
        self._root = bytes(root) + b"/"
        encoded = [os.fsencode(name) for name in names]
        self._names = b"".join(encoded)
        self._starts = np.cumsum([0, *map(len, encoded)])
        self.labels = np.array(labels, dtype=np.int32)

    def __len__(self) -> int:
        return len(self.labels)

    def read(self, index: int) -> tuple[bytes, int]:
        try:
            with open(self._path(index), "rb", buffering=0) as file:  # noqa: PTH123
                return file.readall(), int(self.labels[index])
        except OSError as error:
            raise InputError(
                f"Cannot read {self.name(index)}: {error.strerror}. Restore it."
            ) from None

    def name(self, index: int) -> str:
        return os.fsdecode(self._path(index))

    def extent(self, index: int) -> Extent:
        return Extent(Path(self.name(index)))

    def _path(self, index: int) -> bytes:
        return self._root + self._names[self._starts[index] : self._starts[index + 1]]

    def index_bytes(self) -> bytes:
        return self._names + self.labels.tobytes()


class MemorySet(ImageSet):
    """The packaged images of a quick run."""

    def __init__(self, encoded: list[bytes], labels: list[int]) -> None:
        self._encoded, self.labels = encoded, labels

    def __len__(self) -> int:
        return len(self.labels)

    def read(self, index: int) -> tuple[bytes, int]:
        return self._encoded[index], self.labels[index]

    def name(self, index: int) -> str:
        return f"Packaged image {index}"

    def index_bytes(self) -> bytes:
        return bytes(self.labels)


class Subset(ImageSet):
    """Some images of another set, in its order."""

    def __init__(self, whole: ImageSet, indices: NDArray[np.int64]) -> None:
        self._whole, self._indices = whole, np.sort(indices)

    def __len__(self) -> int:
        return len(self._indices)

    def read(self, index: int) -> tuple[bytes, int]:
        return self._whole.read(self._indices[index])

    def name(self, index: int) -> str:
        return self._whole.name(self._indices[index])

    def extent(self, index: int) -> Extent | None:
        return self._whole.extent(self._indices[index])

    def index_bytes(self) -> bytes:
        return self._whole.index_bytes() + self._indices.tobytes()


def split_off(images: ImageSet, count: int) -> tuple[ImageSet, ImageSet]:
    """Return the rest of the set, and `count` images held out. Every run chooses alike."""
    if not 0 < count < len(images):
        raise InputError(f"{count} of {len(images)} images cannot be held out. Give more images.")
    shuffled = np.random.default_rng(0).permutation(len(images))
    return Subset(images, shuffled[count:]), Subset(images, shuffled[:count])


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)
