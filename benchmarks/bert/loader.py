"""Packed batches on the device, read by worker processes."""

import itertools
from collections.abc import Generator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from trainmark.benchmarks.bert.architectures import Architecture
from trainmark.benchmarks.bert.dali import deliver
from trainmark.benchmarks.bert.shards import Sample, Shard, open_shard
from trainmark.benchmarks.bert.stream import ShardStream
from trainmark.data.prefetch import prefetch
from trainmark.data.sampling import evaluation_batches
from trainmark.data.text.packing import Batch, HostBatch, balanced_share, longest_first, pack
from trainmark.train.workload import Workload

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
