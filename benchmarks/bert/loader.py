"""Reads, shuffles and packs BERT's batches in worker processes, and makes synthetic ones."""

import itertools
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trainmark import Workload
from trainmark.benchmarks.bert.architectures import Architecture
from trainmark.benchmarks.bert.dali import deliver
from trainmark.benchmarks.bert.shards import Ints, Sample, Shard, open_shard, pieces_of
from trainmark.data.prefetch import prefetch
from trainmark.data.sampling import evaluation_batches
from trainmark.data.text.packing import Batch, HostBatch, balanced_share, longest_first, pack

# Fitted to the official set's mean of 254 tokens in 512, with many sequences at the full length.
_FULL_SHARE, _SKEW = 0.235, 1.95
_SHARDS_PER_WINDOW = 8
# Eight of MLPerf's 500 shards would last a whole run, which would then see few articles ten times.
_LARGE_SHARD_BYTES = 200_000_000
_PIECES_PER_WINDOW, _ROWS_PER_PIECE = 32, 4096
Batches = Generator[Batch, None, None]
_READERS = 3


def pack_samples(samples: Sequence[Sample], device_type: str) -> HostBatch:
    ordered = [samples[index] for index in longest_first([len(item.tokens) for item in samples])]
    tokens, segments, positions, labels, next_labels = zip(*ordered, strict=True)
    starts = np.cumsum([0, *map(len, tokens)])[:-1]
    extras = {
        "masked_rows": np.concatenate(positions) + np.repeat(starts, [*map(len, positions)]),
        "masked_labels": np.concatenate(labels),
        "next_labels": np.array(next_labels),
    }
    return pack(tokens, segments, device_type, extras)


class SequenceLoader:
    """Yields packed batches on the device, for training or for evaluation."""

    def __init__(
        self,
        workload: Workload[Any, Any],
        sources: Sequence[Path | Shard],
        architecture: Architecture,
    ) -> None:
        self._workload, self._sources = workload, sources
        self._plan, self._ranks = workload.plan, workload.ranks
        self._limits = architecture.vocab_size, architecture.max_position_embeddings

    def training(self, first: int) -> Batches:
        stream = ShardStream(self._sources, self._workload.seed)
        size = self._plan.batch_size * self._ranks.world_size

        def read(number: int) -> HostBatch:
            places = stream.take(number * size, size)
            costs = [shard.costs[row] for shard, row in places]
            share = balanced_share(costs, self._ranks.rank, self._ranks.world_size)
            return self._read([places[index] for index in share])

        batches = prefetch(read, itertools.count(first), self._workload.loader_workers(_READERS))
        with closing(batches):
            yield from deliver(batches, self._plan.loader, self._ranks.device)

    def evaluation(self) -> Batches:
        ranks, size = self._ranks, self._plan.eval_batch_size
        shards = (open_shard(source) for source in self._sources)
        batches = (
            self._read([(shard, row) for row in rows.tolist()])
            for shard in shards
            for rows in evaluation_batches(len(shard), size, ranks.rank, ranks.world_size)
        )
        return deliver(batches, self._plan.loader, ranks.device)

    def _read(self, places: list[tuple[Shard, int]]) -> HostBatch:
        samples = {}
        for shard in dict.fromkeys(shard for shard, _ in places):
            rows = sorted({row for owner, row in places if owner is shard})
            found = shard.checked(rows, *self._limits)
            samples.update({(shard, row): sample for row, sample in zip(rows, found, strict=True)})
        return pack_samples([samples[place] for place in places], self._ranks.device.type)


def synthetic_lengths(count: int, max_length: int, random: np.random.Generator) -> list[int]:
    """Draw lengths like MLPerf's, one from each quantile, so even a small batch has the mean."""
    quantiles = (np.arange(count) + random.random(count)) / count
    shares = np.minimum(1, quantiles / (1 - _FULL_SHARE)) ** _SKEW
    lengths: list[int] = (5 + shares * (max_length - 5)).round().astype(int).tolist()
    return lengths


def synthetic_sample(
    length: int, vocab_size: int, max_predictions: int, random: np.random.Generator
) -> Sample:
    """Make a random sequence, as densely masked as MLPerf's."""
    masks = min(max_predictions, max(1, round(0.15 * length)))
    return Sample(
        tokens=random.integers(1, vocab_size, length),
        segments=(np.arange(length) >= random.integers(2, length)).astype(np.int8),
        masked_positions=np.sort(random.choice(length - 1, masks, replace=False)) + 1,
        masked_labels=random.integers(1, vocab_size, masks),
        next_label=int(random.integers(2)),
    )


@dataclass(frozen=True)
class _Window:
    first: int
    shards: list[Shard]
    #: For each place in the window, which shard and which row.
    owners: Ints
    rows: Ints


class ShardStream:
    """An endless, shuffled stream over shards, in memory that does not grow with their number.

    Each epoch takes the shards in a new order, and shuffles the rows of eight at a time. Large
    shards are taken in pieces instead, one from each in turn. Every rank follows the same stream,
    so the count of shards need not match that of ranks.
    """

    def __init__(self, sources: Sequence[Path | Shard], seed: int) -> None:
        self._windows = self._make_windows(sources, seed)
        self._window: _Window | None = None
        self._next: _Window | None = None

    def take(self, first: int, count: int) -> list[tuple[Shard, int]]:
        """Return the shard and row at each of these places. Calls must move forward."""
        places: list[tuple[Shard, int]] = []
        while len(places) < count:
            position = first + len(places)
            while self._window is None or position >= self._window.first + len(self._window.rows):
                self._window, self._next = self._next or next(self._windows), None
            window = self._window
            assert position >= window.first
            span = slice(position - window.first, first + count - window.first)
            pairs = zip(window.owners[span].tolist(), window.rows[span].tolist(), strict=True)
            places += [(window.shards[owner], row) for owner, row in pairs]
        self._prepare_next(first + count)
        return places

    def _prepare_next(self, position: int) -> None:
        """Measure the next window's shards one by one. All at once, it would drain the queue."""
        if self._window is None:
            return
        self._next = self._next or next(self._windows)
        done = (position - self._window.first) / len(self._window.rows)
        for shard in self._next.shards[: int(done * (len(self._next.shards) + 1))]:
            shard.costs  # noqa: B018

    @staticmethod
    def _make_windows(sources: Sequence[Path | Shard], seed: int) -> Iterator[_Window]:
        first = 0
        for epoch in itertools.count():
            random = np.random.default_rng([seed, epoch])
            for shards in _groups(sources, random):
                starts = np.cumsum([0, *map(len, shards)])
                shuffled = random.permutation(starts[-1])
                owners = np.searchsorted(starts, shuffled, side="right") - 1
                yield _Window(first, shards, owners.astype(np.int8), shuffled - starts[owners])
                first += len(shuffled)


def _groups(sources: Sequence[Path | Shard], random: np.random.Generator) -> Iterator[list[Shard]]:
    """Yield one epoch's shards or pieces, in the groups that are shuffled together."""
    first = sources[0]
    if not isinstance(first, Path) or first.stat().st_size < _LARGE_SHARD_BYTES:
        for chosen in _in_groups(len(sources), _SHARDS_PER_WINDOW, random):
            yield [open_shard(sources[index]) for index in chosen]
        return
    unfinished = [
        pieces_of(path, _ROWS_PER_PIECE, random) for path in sources if isinstance(path, Path)
    ]
    while unfinished:
        still_unfinished = []
        for chosen in _in_groups(len(unfinished), _PIECES_PER_WINDOW, random):
            pieces = []
            for index in chosen:
                if (piece := next(unfinished[index], None)) is not None:
                    pieces.append(piece)
                    still_unfinished.append(unfinished[index])
            if pieces:
                yield pieces
        unfinished = still_unfinished


def _in_groups(count: int, size: int, random: np.random.Generator) -> list[Ints]:
    return np.array_split(random.permutation(count), -(-count // size))
