"""Loads batches onto the device, through DALI or through PIL (`--loader torch`).

Both give the same images, flips and targets.
"""

import itertools
import math
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from trainmark import Workload
from trainmark.benchmarks.maskrcnn import dali
from trainmark.benchmarks.maskrcnn.batch import SIZE_MULTIPLE, Batch, Targets
from trainmark.benchmarks.maskrcnn.data import Array, Instances, Split
from trainmark.benchmarks.maskrcnn.recipe import MaskRcnnRecipe
from trainmark.data.dali import run_graph
from trainmark.data.prefetch import prefetch, to_device
from trainmark.data.sampling import Indices, SampleOrder, permutation
from trainmark.errors import InputError

Batches = Generator[Batch, None, None]
#: The most loader processes beside a GPU: those that read files for DALI, and those that decode.
_READERS, _DECODERS = 2, 8
_DALI_THREADS = 4


class HostTargets(NamedTuple):
    """The fields of `Targets`, while they are on the host."""

    counts: list[int]
    boxes: Array
    labels: Array
    canvases: torch.Tensor
    frames: Array


class HostBatch(NamedTuple):
    """A batch as a loader process returns it."""

    indices: Indices
    #: Each height and width after resizing.
    sizes: Array
    flips: Array
    #: For DALI, the files end to end. For torch, padded RGB bytes, and no `starts`.
    data: torch.Tensor
    starts: Array | None
    targets: HostTargets | None


class SceneLoader:
    """Gives one rank its batches of a split, with the loader that the plan names."""

    def __init__(
        self, workload: Workload[MaskRcnnRecipe, Any], split: Split, colours: dali.Colours
    ) -> None:
        self._workload, self._split, self._colours = workload, split, colours
        self._plan, self._device = workload.plan, workload.device
        self._is_portrait = split.sizes[:, 0] >= split.sizes[:, 1]

    def training(self, first: int) -> Batches:
        """Yield training batches without end, from number `first` on."""
        shuffled = self._workload.sample_order(len(self._split))
        order = OrientedOrder(**vars(shuffled), is_portrait=self._is_portrait.tobytes())

        def choose(number: int) -> tuple[Indices, Array]:
            flips = order.uniforms(number, 1)[:, 0] < 0.5
            return order.indices(number), flips.astype(np.int32)

        return self.load(choose, itertools.count(first), self._plan.batch_size)

    def evaluation(self) -> Batches:
        """Yield this rank's share of the split once, in batches of one padded size.

        Padding shifts a detector's output. This way each image is scored as if it were alone, at
        any batch size and on any number of ranks.
        """
        ranks, recipe = self._workload.ranks, self._workload.recipe
        size = self._plan.eval_batch_size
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
            yield from self.load(choose, range(len(share)), size)

    def load(
        self, choose: Callable[[int], tuple[Indices, Array]], numbers: Iterable[int], size: int
    ) -> Batches:
        """Yield the batches of these `numbers`, whose images and flips `choose` gives."""
        recipe, device = self._workload.recipe, self._device
        limits = (recipe.min_size, recipe.max_size)
        decode = self._plan.loader == "torch"
        on_gpu = device.type == "cuda"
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
                graph, read, _feed, dali.INPUTS, size, device, threads, self._name_damaged
            )
        with closing(read), closing(loaded):
            for batch, (pixels,) in loaded:
                targets = None
                if batch.targets:
                    arrays = (to_device(part, device) for part in batch.targets[1:])
                    targets = Targets(batch.targets.counts, *arrays)
                sizes = [(height, width) for height, width in batch.sizes.tolist()]
                yield Batch(pixels.permute(0, 3, 1, 2), sizes, batch.indices.tolist(), targets)

    def _normalised(self, batch: HostBatch) -> torch.Tensor:
        colours, pixels = self._colours, to_device(batch.data, self._device)
        mean = to_device(torch.tensor(colours.mean), self._device)
        deviation = to_device(torch.tensor(colours.deviation), self._device)
        pixels = ((pixels.flip(3) if colours.is_bgr else pixels) - mean).div_(deviation)
        for image, (height, width) in zip(pixels, batch.sizes.tolist(), strict=True):
            image[height:].zero_()
            image[:, width:].zero_()
        return pixels

    def _name_damaged(self, batch: HostBatch) -> None:
        for index in batch.indices:
            self._split.images.decode(index, self._split.images.read(index)[0])


def _feed(batch: HostBatch) -> list[Any]:
    """Return the values of the DALI graph's inputs."""
    assert batch.starts is not None
    files = np.split(batch.data.numpy(), batch.starts[1:-1])
    return [files, batch.sizes, batch.flips]


@dataclass(frozen=True)
class OrientedOrder(SampleOrder):
    """A sample order whose batches hold only portraits or only landscapes, to save padding.

    The two are mixed only at an epoch's ends.
    """

    is_portrait: bytes

    def epoch_order(self, epoch: int) -> Indices:
        return _oriented(self, epoch)


@lru_cache(maxsize=2)
def _oriented(order: OrientedOrder, epoch: int) -> Indices:
    shuffled, size = permutation(order.samples, order.seed, epoch), order.batch_size
    is_portrait = np.frombuffer(order.is_portrait, bool)[shuffled]
    # The first few complete the batch in which the last epoch ended.
    positions = np.arange(min(order.samples, -epoch * order.samples % size), order.samples)
    groups = [positions[is_portrait[positions] == kind] for kind in (False, True)]
    cuts = [np.split(group, [len(group) // size * size]) for group in groups]
    batches = np.concatenate([whole.reshape(-1, size) for whole, _ in cuts])
    batches = batches[batches[:, 0].argsort()]
    leftovers = [rest for _, rest in cuts]
    head = np.arange(order.samples - len(positions))
    return shuffled.take(np.concatenate([head, batches.ravel(), *leftovers]))


def resized_size(shape: Sequence[int], limits: tuple[int, int]) -> tuple[int, int]:
    """Return an image's height and width, resized to the limits of its short and long side."""
    (height, width), (min_size, max_size) = shape, limits
    short, long = min(height, width), max(height, width)
    side = min_size
    if long / short * min_size > max_size:
        side = max(1, round(max_size * short / long))
    other = int(side * long / short)
    return (side, other) if height <= width else (other, side)


def padded_size(sizes: Array) -> tuple[int, int]:
    """Return the height and width of a batch of images with these heights and widths."""
    height, width = (math.ceil(side / SIZE_MULTIPLE) * SIZE_MULTIPLE for side in sizes.max(axis=0))
    return height, width


def read_batch(
    split: Split, indices: Indices, flips: Array, limits: tuple[int, int], decode: bool
) -> HostBatch:
    """Read one batch and draw its masks, in a loader process. DALI needs no `decode`."""
    sizes = np.array([resized_size(split.sizes[index].tolist(), limits) for index in indices])
    instances = split.instances
    targets = _read_targets(split, instances, indices, sizes, flips) if instances else None
    if decode:
        return HostBatch(
            indices, sizes, flips, _decode(split, indices, sizes, flips), None, targets
        )
    files = []
    for index in indices:
        encoded, shape = split.images.for_dali(index, split.images.read(index)[0])
        _check_size(split, index, shape)
        files.append(encoded)
    data = torch.frombuffer(bytearray().join(files), dtype=torch.uint8)
    return HostBatch(indices, sizes, flips, data, np.cumsum([0, *map(len, files)]), targets)


def _decode(split: Split, indices: Indices, sizes: Array, flips: Array) -> torch.Tensor:
    pixels = np.zeros((len(indices), *padded_size(sizes), 3), np.uint8)
    for slot, index, (height, width), flip in zip(
        pixels, indices, sizes.tolist(), flips, strict=True
    ):
        image = split.images.decode(index, split.images.read(index)[0])
        _check_size(split, index, (image.height, image.width))
        image = image.resize((width, height), Image.Resampling.BILINEAR)
        if flip:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        slot[:height, :width] = np.asarray(image)
    return torch.from_numpy(pixels)


def _check_size(split: Split, index: int, shape: tuple[int, int]) -> None:
    """Refuse an image whose size is not the annotated one. EXIF rotation is ignored."""
    stated = split.sizes[index].tolist()
    if list(shape) != stated:
        raise InputError(
            f"{split.images.name(index)} is {shape[1]} x {shape[0]} pixels, but annotated as "
            f"{stated[1]} x {stated[0]}. Use the original image; if it was annotated after EXIF "
            "rotation, save it rotated."
        )


def _read_targets(
    split: Split, instances: Instances, indices: Indices, sizes: Array, flips: Array
) -> HostTargets:
    """Return the instances of the images, resized and flipped as those are."""
    counts = [len(instances.of(index)) for index in indices]
    rows = np.concatenate([instances.of(index) for index in indices])
    drawn = [instances.canvas(row) for row in rows]
    canvases = np.stack([canvas for canvas, _ in drawn])
    frames = np.stack([frame for _, frame in drawn])
    xy_scales = (sizes / split.sizes[indices])[:, ::-1]
    ratios = np.repeat(np.tile(xy_scales, 2), counts, axis=0)
    is_flipped = np.repeat(flips.astype(bool), counts)
    widths = np.repeat(sizes[:, 1], counts)

    def moved(boxes: Array) -> Array:
        boxes = boxes * ratios
        boxes[is_flipped, 0::2] = widths[is_flipped, None] - 1 - boxes[is_flipped, 2::-2]
        return boxes.astype(np.float32)

    canvases[is_flipped] = canvases[is_flipped, :, ::-1]
    labels = instances.labels[rows].astype(np.int64)
    squares = torch.from_numpy(np.ascontiguousarray(canvases))
    return HostTargets(counts, moved(instances.boxes[rows]), labels, squares, moved(frames))
