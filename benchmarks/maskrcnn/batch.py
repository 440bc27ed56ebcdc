"""The tensors that the loaders hand to the model, and that the model returns."""

from typing import NamedTuple

import numpy as np
import torch

from trainmark.data.prefetch import to_device

#: A batch is padded to a multiple of this many pixels, the stride of the backbone.
SIZE_MULTIPLE = 32


class Targets(NamedTuple):
    """The instances of a batch, image after image, in the resized image's pixels."""

    counts: list[int]
    boxes: torch.Tensor
    #: The classes count from 1, and 0 is the background.
    labels: torch.Tensor
    #: Each instance's mask on a small square of its own, and the box that the square covers.
    canvases: torch.Tensor
    frames: torch.Tensor


class Truths(NamedTuple):
    """The same instances padded to images x slots, so that no code loops over the images."""

    counts: list[int]
    #: Each one's number in `Targets`, or -1 for padding.
    instances: torch.Tensor
    boxes: torch.Tensor


def by_image(targets: Targets) -> Truths:
    """Arrange a batch's instances by image, padded to the largest count."""
    counts = np.array(targets.counts)[:, None]
    slots = np.arange(max(1, counts.max()))
    numbers = np.where(slots < counts, counts.cumsum(axis=0) - counts + slots, -1)
    instances = to_device(numbers, targets.boxes.device)
    return Truths(targets.counts, instances, with_spare(targets.boxes)[instances])


def with_spare(per_instance: torch.Tensor) -> torch.Tensor:
    """Append an instance of zeros, which the number -1 then picks."""
    return torch.cat([per_instance, per_instance.new_zeros(1, *per_instance.shape[1:])])


class Batch(NamedTuple):
    """Images on the device, with their targets if they are for training."""

    #: They are normalised and padded, in channels-last memory.
    images: torch.Tensor
    #: Each height and width before padding.
    sizes: list[tuple[int, int]]
    indices: list[int]
    targets: Targets | None
    #: For synthetic data: boxes near each instance, such as a trained network would propose.
    near_boxes: torch.Tensor | None = None


class Detections(NamedTuple):
    """The objects that the model finds in one image."""

    boxes: torch.Tensor
    labels: torch.Tensor
    scores: torch.Tensor
    #: Probabilities on a grid over each box.
    masks: torch.Tensor
