"""Cuts shuffled documents into sequences, in Megatron's order."""

import bisect
import functools
import itertools
import mmap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from trainmark.data.extent import Extent
from trainmark.errors import InputError, explain

# Each map holds a file open, and a process may often open only 1,024.
_MOST_MAPPED = 128
_CHECKED_AT_ONCE, _MOST_EXTENTS = 1 << 24, 8192


class TokenFiles:
    """Files of token ids, sliced like one array of all the tokens."""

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


@dataclass(frozen=True)
class Documents:
    """Tokenized documents, and where each of them lies."""

    #: A file of tokens, or what to call them.
    source: Path | str
    tokens: NDArray[Any] | TokenFiles
    lengths: NDArray[np.int32]
    #: Where each document begins in `tokens`, in bytes.
    offsets: NDArray[np.int64]

    @cached_property
    def token_count(self) -> int:
        return int(self.lengths.sum(dtype=np.int64))

    def part(self, documents: slice) -> Self:
        return replace(self, lengths=self.lengths[documents], offsets=self.offsets[documents])


class PassOrder(NamedTuple):
    """The shuffled order of one pass over the documents."""

    documents: NDArray[np.int32]
    #: Where each of them ends, once they are joined.
    ends: NDArray[np.int64]
    windows: NDArray[np.int64]


class Windows:
    """An endless stream of sequences, cut from shuffled documents.

    A window has one token more than its length, for the label.
    """

    def __init__(self, documents: Documents, length: int, vocab_size: int, seed: int) -> None:
        self._documents, self._length = documents, length
        self._vocab_size, self._seed = vocab_size, seed
        self._latest: tuple[int, PassOrder] | None = None
        if documents.token_count <= length:
            raise InputError(
                f"{documents.source} gives {documents.token_count:,} tokens, too few for a "
                f"sequence of {length:,} and its label. Add text, or lower --set max_length."
            )

    def __len__(self) -> int:
        return (self._documents.token_count - 1) // self._length

    def order(self, number: int) -> PassOrder:
        if self._latest is None or self._latest[0] != number:
            self._latest = None  # it may take half a gigabyte
            random = np.random.RandomState([self._seed, number] if number else self._seed)
            documents = np.arange(len(self._documents.lengths), dtype=np.int32)
            random.shuffle(documents)
            ends = self._documents.lengths[documents].astype(np.int64)
            np.cumsum(ends, out=ends)
            self._latest = number, PassOrder(documents, ends, random.permutation(len(self)))
        return self._latest[1]

    def read(self, place: int) -> NDArray[np.int64]:
        tokens, pieces = self._documents.tokens, self._pieces(place)
        window = np.concatenate([tokens[piece] for piece in pieces], dtype=np.int64)
        if window.min() < 0 or window.max() >= self._vocab_size:
            # Piece by piece, to name the file.
            for piece in pieces:
                if piece.start < piece.stop:
                    self._check(tokens[piece], self._source_of(piece))
        return window

    def _source_of(self, piece: slice) -> Path | str:
        tokens = self._documents.tokens
        if not isinstance(tokens, TokenFiles):
            return self._documents.source
        number, _ = next(tokens.locate(piece))
        return tokens.paths[number]

    def _pieces(self, place: int) -> list[slice]:
        documents, order = self._documents, self.order(place // len(self))
        position = int(order.windows[place % len(self)]) * self._length
        stop, pieces = position + self._length + 1, []
        index = int(np.searchsorted(order.ends, position, side="right"))
        while position < stop:
            document, end = order.documents[index], int(order.ends[index])
            skipped = position - (end - int(documents.lengths[document]))
            first = int(documents.offsets[document]) // documents.tokens.itemsize + skipped
            pieces.append(slice(first, first + min(end, stop) - position))
            position, index = end, index + 1
        return pieces

    def extents(self, first: int, count: int) -> list[Extent]:
        files = self._documents.tokens
        extents: list[Extent] = []
        for place in range(first, first + count):
            if not isinstance(files, TokenFiles) or len(extents) > _MOST_EXTENTS:
                break
            for piece in self._pieces(place % len(self)):
                for number, stretch in files.locate(piece):
                    length, size = stretch.stop - stretch.start, files.itemsize
                    path, samples = files.paths[number], length / self._length
                    extents.append(Extent(path, stretch.start * size, length * size, samples))
        return extents

    def check_every_token(self) -> None:
        files = self._documents.tokens
        if not isinstance(files, TokenFiles):
            self._check(files, self._documents.source)
            return
        # Not through the maps, which are set up for reading at random.
        for path in files.paths:
            with path.open("rb") as file:
                while len(tokens := np.fromfile(file, files.dtype, _CHECKED_AT_ONCE)):
                    self._check(tokens, path)

    def _check(self, tokens: NDArray[Any], source: Path | str) -> None:
        least, greatest = int(tokens.min()), int(tokens.max())
        if least < 0 or greatest >= self._vocab_size:
            raise InputError(
                f"{source} holds the id {least if least < 0 else greatest:,}, but "
                f"the model has {self._vocab_size:,} tokens. Give its tokenizer's size with --set "
                "vocab_size=N, or copy the file again if it is damaged."
            )
