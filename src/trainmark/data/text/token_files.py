"""Files of token ids, read as if they were joined into one."""

import bisect
import functools
import itertools
import mmap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainmark.errors import InputError, explain

# Each map holds a file open, and a process may often open only 1,024.
_MOST_MAPPED = 128


class TokenFiles:
    """Sliced like an array of all the tokens."""

    def __init__(self, token_counts: Mapping[Path, int], dtype: np.dtype[Any]) -> None:
        self.paths, self.dtype, self.itemsize = list(token_counts), dtype, dtype.itemsize
        #: Where each file begins, and where the last one ends.
        self.bounds = [0, *itertools.accumulate(token_counts.values())]
        self._mapped = functools.lru_cache(_MOST_MAPPED)(self._map)

    def __getitem__(self, tokens: slice) -> NDArray[Any]:
        # Copies, since a view would keep its file open.
        pieces = [self._mapped(number)[piece].copy() for number, piece in self.locate(tokens)]
        return np.concatenate([np.empty(0, self.dtype), *pieces])

    def locate(self, tokens: slice) -> Iterator[tuple[int, slice]]:
        """Yield the number of each file that holds some of `tokens`, and their place in it."""
        position, stop, _ = tokens.indices(self.bounds[-1])
        while position < stop:
            number = bisect.bisect_right(self.bounds, position) - 1
            first, end = self.bounds[number], min(stop, self.bounds[number + 1])
            yield number, slice(position - first, end - first)
            position = end

    def _map(self, number: int) -> NDArray[Any]:
        path = self.paths[number]
        size = (self.bounds[number + 1] - self.bounds[number]) * self.itemsize
        try:
            with path.open("rb") as file:
                mapped = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
        except OSError as error:
            raise InputError(f"Cannot read {explain(error, path)}") from None
        except ValueError:
            raise InputError(f"{path} was cut short while in use. Copy it again.") from None
        # Documents are read in a shuffled order, so reading ahead would only fetch unwanted ones.
        mapped.madvise(mmap.MADV_RANDOM)
        return np.frombuffer(mapped, self.dtype)
