"""Describes where samples lie on storage."""

from pathlib import Path
from typing import NamedTuple


class Extent(NamedTuple):
    """A stretch of a file, and how many samples it holds."""

    path: Path
    offset: int = 0
    #: To the end of the file if negative.
    length: int = -1
    samples: float = 1
