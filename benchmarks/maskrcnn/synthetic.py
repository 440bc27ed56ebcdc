"""Synthetic batches with COCO's shapes, counts of instances and sizes of boxes."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from trainmark.benchmarks.maskrcnn.batch import SIZE_MULTIPLE, Batch, Targets
from trainmark.benchmarks.maskrcnn.dali import Colours
from trainmark.benchmarks.maskrcnn.loader import padded_size, resized_size
from trainmark.benchmarks.maskrcnn.masks import CANVAS_SIDE
from trainmark.benchmarks.maskrcnn.recipe import MaskRcnnRecipe
from trainmark.data.prefetch import to_device

_SHORT_SIDES = (480, 480, 427, 427, 360, 612)
_LONG_SIDE = 640
_PORTRAIT_SHARE = 0.25
_MEAN_INSTANCES = 7.3
_PIXEL_DEVIATION = 57
# An untrained network proposes nothing useful, which would leave the mask head almost idle.
# These give about 70 positive regions an image, of the 128 that the recipe allows.
_NEAR_BOXES, _JITTER = 12, 0.1
_INSTANCES_THAT_FILL = 10


def synthetic_batch(
    recipe: MaskRcnnRecipe, colours: Colours, count: int, seed: list[int], device: torch.device
) -> Batch:
    """Return a batch of `count` random images of one orientation, with random instances."""
    random = np.random.default_rng(seed)
    is_portrait = random.random() < _PORTRAIT_SHARE
    shapes = [(int(side), _LONG_SIDE) for side in random.choice(_SHORT_SIDES, count)]
    if is_portrait:
        shapes = [(width, height) for height, width in shapes]
    sizes = [resized_size(shape, (recipe.min_size, recipe.max_size)) for shape in shapes]
    return _batch_of(recipe, colours, sizes, None, random, device)


def batches_of_every_shape(
    recipe: MaskRcnnRecipe, colours: Colours, count: int, device: torch.device
) -> Iterator[Batch]:
    """Yield each padded size in both orientations, with ever more instances for the mask head."""
    long_sides = range(recipe.min_size, recipe.max_size + SIZE_MULTIPLE, SIZE_MULTIPLE)
    sizes = [(recipe.min_size, min(side, recipe.max_size)) for side in long_sides]
    sizes += [size[::-1] for size in sizes]
    for number, size in enumerate(sizes):
        instances = count + number * count * _INSTANCES_THAT_FILL // len(sizes)
        counts = (instances + np.arange(count)) // count
        yield _batch_of(recipe, colours, [size] * count, counts, np.random.default_rng(0), device)


def _batch_of(
    recipe: MaskRcnnRecipe,
    colours: Colours,
    sizes: list[tuple[int, int]],
    counts: NDArray[np.int64] | None,
    random: np.random.Generator,
    device: torch.device,
) -> Batch:
    count = len(sizes)
    height, width = padded_size(np.array(sizes))
    noise = torch.Generator(device).manual_seed(int(random.integers(2**32)))
    pixels = torch.randn((count, height, width, 3), generator=noise, device=device)
    pixels *= _PIXEL_DEVIATION / colours.deviation[0]

    if counts is None:
        counts = random.geometric(1 / _MEAN_INSTANCES, count)
    extents = np.repeat(np.array(sizes)[:, ::-1] - 1, counts, axis=0)
    shares = np.exp(random.uniform(np.log(0.03), np.log(0.7), (len(extents), 1)))
    sides = extents * shares * random.uniform(0.6, 1.4, extents.shape)
    corners = (extents - sides) * random.random(extents.shape)
    boxes = np.concatenate([corners, corners + sides], axis=1).astype(np.float32)
    labels = random.integers(1, recipe.num_classes + 1, len(boxes))
    axis = np.linspace(-1, 1, CANVAS_SIDE) ** 2
    squared_radii = random.uniform(0.5, 1.2, (len(boxes), 1, 1))
    canvases = (axis + axis[:, None] < squared_radii).astype(np.uint8)
    tensors = (to_device(values, device) for values in (boxes, labels, canvases, boxes))
    shifts = random.uniform(-_JITTER, _JITTER, (len(boxes), _NEAR_BOXES, 4))
    near = (boxes[:, None] + shifts * np.tile(sides, 2)[:, None]).astype(np.float32)
    targets = Targets(counts.tolist(), *tensors)
    return Batch(
        pixels.permute(0, 3, 1, 2), sizes, list(range(count)), targets, to_device(near, device)
    )
