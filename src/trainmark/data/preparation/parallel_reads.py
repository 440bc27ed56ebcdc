"""Reads many files at once, which is how a parallel file system serves them fastest."""

import itertools
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from trainmark.files import MEBIBYTE
from trainmark.progress_bar import showing_progress

_THREADS = 32
_FILES_AT_ONCE = 4096
Value = TypeVar("Value")


def in_threads(work: Callable[[Any], Value], items: Sequence[Any]) -> Iterator[Value]:
    """Yield `work(item)` for each item in order, computed in threads.

    Only a few thousand are under way at once, so memory stays level and an error ends the work
    soon.
    """
    with ThreadPoolExecutor(_THREADS) as pool:
        for first in range(0, len(items), _FILES_AT_ONCE):
            yield from pool.map(work, items[first : first + _FILES_AT_ONCE])


def for_each_file(
    title: str, sizes: Mapping[str, int], work: Callable[[str], Value]
) -> dict[str, Value]:
    """Call `work` with each name in `sizes`, and show the progress in bytes."""
    outcomes: dict[str, Value] = {}
    if not sizes:
        return outcomes
    names, total = list(sizes), sum(sizes.values())
    ends = itertools.accumulate(sizes.values())
    with showing_progress(title) as report:
        for name, outcome, done in zip(names, in_threads(work, names), ends, strict=True):
            outcomes[name] = outcome
            report(done, total)
    return outcomes


def blocks_of(path: Path) -> Iterator[bytes]:
    with path.open("rb", buffering=0) as file:
        while block := file.read(MEBIBYTE):
            yield block


def crc_of(path: Path) -> int:
    checksum = 0
    for block in blocks_of(path):
        checksum = zlib.crc32(block, checksum)
    return checksum
