"""ResNet-50's DALI pipelines: decode, crop, resize, flip and normalise."""

from typing import Any

import torch

from trainmark.data.images.dali import Decoding, Pipeline, centre_crop, normalise, random_crop
from trainmark.data.images.transform import Transform
from trainmark.plan.plan import Plan

# From NVIDIA's MLPerf 3.1 config for the H100, at a batch of 400. The size is ImageNet's largest.
_HOPPER_DECODING = Decoding(on_gpu=True, hardware_share=0.99, largest=(5980, 6430))
_HOPPER_QUEUE_DEPTH = 5
_HOPPER_MEMORY_BYTES, _HOPPER_BATCH = 70 << 30, 400


def pipeline(plan: Plan, device: torch.device, transform: Transform, augments: bool) -> Pipeline:
    """Return the graph for training, which augments, or that for evaluation."""
    half = plan.precision == "fp16"
    uses_hopper_settings = augments and _suits_hopper_settings(plan, device)
    decoding = _HOPPER_DECODING if uses_hopper_settings else Decoding(on_gpu=device.type == "cuda")

    def centred(encoded: Any, corner: Any, size: Any) -> list[Any]:
        return [normalise(centre_crop(transform, decoding, encoded, corner, size), half)]

    def augmented(encoded: Any, corner: Any, size: Any, flip: Any) -> list[Any]:
        image = random_crop(transform, decoding, encoded, corner, size, flip)
        return [normalise(image, half, flip)]

    if uses_hopper_settings:
        return Pipeline(augmented, _HOPPER_QUEUE_DEPTH)
    return Pipeline(augmented if augments else centred)


def _suits_hopper_settings(plan: Plan, device: torch.device) -> bool:
    """Return whether NVIDIA's decoder settings are known to fit this run and GPU."""
    is_mlperf = plan.benchmark.manifest.mlperf_name and not plan.options.quick
    if not is_mlperf or device.type != "cuda" or plan.batch_size > _HOPPER_BATCH:
        return False
    gpu = torch.cuda.get_device_properties(device)
    return bool(gpu.major == 9 and gpu.total_memory > _HOPPER_MEMORY_BYTES)
