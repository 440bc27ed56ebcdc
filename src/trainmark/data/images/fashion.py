"""The quick data set: Fashion-MNIST images that ship in the package."""

import io
from importlib import resources

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from trainmark.data.images.sets import MemorySet

CLASSES = (
    "0_t-shirt", "1_trouser", "2_pullover", "3_dress", "4_coat",
    "5_sandal", "6_shirt", "7_sneaker", "8_bag", "9_ankle-boot",
)  # fmt: skip


def load_arrays(split: str) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Return 28 x 28 grey images and their labels, for `train` or `val`."""
    source = resources.files("trainmark.data.images") / "quick" / "fashion_mnist.npz"
    with source.open("rb") as file, np.load(file) as arrays:
        return arrays[f"{split}_images"], arrays[f"{split}_labels"]


def load_images(split: str) -> MemorySet:
    """Return a split as JPEGs in class order, just as `data prepare --quick` writes it."""
    images, labels = load_arrays(split)
    order = np.argsort(labels, kind="stable")
    return MemorySet([to_jpeg(image) for image in images[order]], labels[order].tolist())


def to_jpeg(pixels: NDArray[np.uint8]) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=95)
    return buffer.getvalue()
