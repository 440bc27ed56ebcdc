"""What the loaders hand to the model."""

from typing import NamedTuple

import torch


class Targets(NamedTuple):
    """The instances of a batch, image after image, in the resized image's pixels."""

    counts: list[int]
    boxes: torch.Tensor
    #: From 1; 0 is the background.
    labels: torch.Tensor
    #: Each instance's mask on a small square of its own, and the box that the square covers.
    canvases: torch.Tensor
    frames: torch.Tensor


class Batch(NamedTuple):
    #: Normalised and padded, in channels-last memory.
    images: torch.Tensor
    #: Height and width before padding.
    sizes: list[tuple[int, int]]
    indices: list[int]
    targets: Targets | None


class Detections(NamedTuple):
    boxes: torch.Tensor
    labels: torch.Tensor
    scores: torch.Tensor
    #: Probabilities on a grid over each box.
    masks: torch.Tensor
