"""ImageNet's classes, which are named by WordNet ids (synsets) such as n01440764."""

import re
from functools import cache
from importlib import resources

_SYNSET_IN_NAME = re.compile(r"(?<![^_\W])n\d{8}(?![^_\W])")


@cache
def imagenet_synsets() -> tuple[str, ...]:
    """Return the 1,000 ids in label order, which is sorted order."""
    listing = resources.files("trainmark.data.images") / "synsets.txt"
    return tuple(listing.read_text().split())


@cache
def imagenet_labels() -> dict[str, int]:
    """Return the label of each id."""
    return {synset: label for label, synset in enumerate(imagenet_synsets())}


def synset_in(name: str) -> str | None:
    """Return the ImageNet id in a file's name, if it holds just one."""
    found = set(_SYNSET_IN_NAME.findall(name))
    return found.pop() if len(found) == 1 else None
