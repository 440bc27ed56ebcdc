"""The names of ImageNet's classes, and of image files."""

import re
from functools import cache
from importlib import resources

_SUFFIXES = (".jpeg", ".jpg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")
_SYNSET_IN_NAME = re.compile(r"(?<![^_\W])n\d{8}(?![^_\W])")


@cache
def imagenet_synsets() -> tuple[str, ...]:
    """In label order, which is sorted order."""
    listing = resources.files("trainmark.data.images") / "synsets.txt"
    return tuple(listing.read_text().split())


@cache
def imagenet_labels() -> dict[str, int]:
    return {synset: label for label, synset in enumerate(imagenet_synsets())}


def synset_in(name: str) -> str | None:
    """The ImageNet id in a file's name, if it holds just one."""
    found = set(_SYNSET_IN_NAME.findall(name))
    return found.pop() if len(found) == 1 else None


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)
