"""Batches on the device. Both loaders give the same images, flips and targets."""

import itertools
import math
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import torch

from trainmark.benchmarks.maskrcnn import dali
from trainmark.benchmarks.maskrcnn.batch import Batch, Targets
from trainmark.benchmarks.maskrcnn.data import Split
from trainmark.benchmarks.maskrcnn.index import Array
from trainmark.benchmarks.maskrcnn.reading import (
    SIZE_MULTIPLE,
    HostBatch,
    OrientedOrder,
    read_batch,
    resized_size,
)
from trainmark.benchmarks.maskrcnn.recipe import MaskRcnnRecipe
from trainmark.data.dali import run_graph
from trainmark.data.prefetch import prefetch, to_device
from trainmark.data.sampling import Indices
from trainmark.train.workload import Workload

Batches = Generator[Batch, None, None]
_READERS, _DECODERS, _DALI_THREADS = 2, 8, 4


class SceneLoader:
    def __init__(
        self, workload: Workload[MaskRcnnRecipe, Any], split: Split, colours: dali.Colours
    ) -> None:
        self._workload, self._split, self._colours = workload, split, colours
        self._plan, self._device = workload.plan, workload.device
        self._is_portrait = split.sizes[:, 0] >= split.sizes[:, 1]

    def training(self, first: int) -> Batches:
        plain = self._workload.sample_order(len(self._split))
        order = OrientedOrder(**vars(plain), is_portrait=self._is_portrait.tobytes())

        def choose(number: int) -> tuple[Indices, Array]:
            return order.indices(number), (order.uniforms(number, 1)[:, 0] < 0.5).astype(np.int32)

        return self._load(choose, itertools.count(first), self._plan.batch_size)

    def evaluation(self) -> Batches:
        """Padding shifts a detector's output, so a batch holds only images of one padded size.

        Each is then scored as if it were alone, at any batch size and on any number of ranks.
        """
        ranks, size, recipe = (
            self._workload.ranks,
            self._plan.eval_batch_size,
            self._workload.recipe,
        )
        by_padding: dict[tuple[int, ...], list[int]] = {}
        for index, shape in enumerate(self._split.sizes.tolist()):
            resized = resized_size(shape, (recipe.min_size, recipe.max_size))
            padded = tuple(math.ceil(side / SIZE_MULTIPLE) for side in resized)
            by_padding.setdefault(padded, []).append(index)
        batches = [
            np.array(alike[first : first + size])
            for _, alike in sorted(by_padding.items())
            for first in range(0, len(alike), size)
        ]
        share = batches[ranks.rank :: ranks.world_size]

        def choose(number: int) -> tuple[Indices, Array]:
            return share[number], np.zeros(len(share[number]), np.int32)

        if share:
            yield from self._load(choose, range(len(share)), size)

    def _load(
        self, choose: Callable[[int], tuple[Indices, Array]], numbers: Iterable[int], size: int
    ) -> Batches:
        recipe, device, decode = self._workload.recipe, self._device, self._plan.loader == "torch"
        limits, on_gpu = (recipe.min_size, recipe.max_size), device.type == "cuda"
        read = prefetch(
            lambda number: read_batch(self._split, *choose(number), limits, decode),
            numbers,
            self._workload.loader_workers(_DECODERS if decode else _READERS),
            pin_memory=decode and on_gpu,
        )
        if decode:
            loaded = ((batch, [self._normalised(batch)]) for batch in read)
        else:
            graph = partial(dali.graph, self._colours, on_gpu)
            threads = min(self._workload.ranks.cores, _DALI_THREADS)
            loaded = run_graph(
                graph, read, dali.feed, dali.INPUTS, size, device, threads, self._name_damaged
            )
        with closing(read), closing(loaded):
            for batch, (pixels,) in loaded:
                targets = batch.targets and Targets(
                    batch.targets.counts, *(to_device(part, device) for part in batch.targets[1:])
                )
                sizes = [(height, width) for height, width in batch.sizes.tolist()]
                yield Batch(pixels.permute(0, 3, 1, 2), sizes, batch.indices.tolist(), targets)

    def _normalised(self, batch: HostBatch) -> torch.Tensor:
        colours, pixels = self._colours, to_device(batch.data, self._device)
        mean, deviation = (to_device(torch.tensor(value), self._device) for value in colours[1:])
        pixels = ((pixels.flip(3) if colours.is_bgr else pixels) - mean).div_(deviation)
        for own, (height, width) in zip(pixels, batch.sizes.tolist(), strict=True):
            own[height:].zero_()
            own[:, width:].zero_()
        return pixels

    def _name_damaged(self, batch: HostBatch) -> None:
        for index in batch.indices:
            self._split.images.decode(index, self._split.images.read(index)[0])
