"""SparK's DALI pipelines. The model masks the images itself, on the device."""

from typing import Any

import torch

from trainmark.data.images.dali import Decoding, Pipeline, centre_crop, normalise, random_crop
from trainmark.data.images.transform import Transform
from trainmark.plan.plan import Plan


def pipeline(plan: Plan, device: torch.device, transform: Transform, augments: bool) -> Pipeline:
    """Return the graph for training, which augments, or that for evaluation."""
    decoding = Decoding(on_gpu=device.type == "cuda")

    def graph(encoded: Any, corner: Any, size: Any, flip: Any = 0) -> list[Any]:
        if augments:
            image = random_crop(transform, decoding, encoded, corner, size, flip)
        else:
            image = centre_crop(transform, decoding, encoded, corner, size)
        return [normalise(image, plan.precision == "fp16", flip)]

    return Pipeline(graph)
