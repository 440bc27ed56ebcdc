"""The operators of Mask R-CNN, with their eager implementations. tuned/ has the fused ones."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torchvision import ops

from trainmark import Operator, fill_randomly, kernel_requirements
from trainmark.benchmarks.maskrcnn import boxes

#: The fused implementations lie in the folder tuned/, beside this file.
_FUSED = "trainmark.benchmarks.maskrcnn.tuned"
# A region of this size is pooled from the third of four levels.
_CANONICAL_SIZE, _POOLED_LEVELS = 224, 4


def _convolve(
    maps: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    residual: torch.Tensor | None,
    scale: torch.Tensor | None,
    stride: int,
    relu: bool,
) -> torch.Tensor:
    scaled = weight if scale is None else weight * scale
    output = functional.conv2d(maps, scaled, bias, stride, weight.shape[2] // 2)
    if residual is not None:
        output = output.add_(residual)
    return output.relu_() if relu else output


def _with_random_batch_norm(
    implementation: Callable[..., torch.Tensor],
    maps: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    residual: torch.Tensor | None,
    scale: torch.Tensor | None,
    *rest: Any,
) -> torch.Tensor:
    """Run with a random shift and scale, since untrained ones would hide faults from the check."""
    if scale is not None:
        fill_randomly(bias, scale)
    return implementation(maps, weight, bias, residual, scale, *rest)


def _shape_of(
    maps: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    residual: torch.Tensor | None,
    scale: torch.Tensor | None,
    stride: int,
    relu: bool,
) -> str:
    """Name the shape of a call, without the size of the maps, which changes with each batch."""
    outputs, inputs, side, _ = weight.shape
    shape = f"{side}x{side} from {inputs} to {outputs}"
    if stride > 1:
        shape += f" at stride {stride}"
    if residual is not None:
        shape += " with residual"
    return shape


_CONVOLVE = Operator(
    "convolution",
    _convolve,
    f"{_FUSED}.convolution:convolve",
    kernel_requirements.triton_in_16_bits,
    _with_random_batch_norm,
    shape_of=_shape_of,
)


def convolve(
    maps: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    *,
    residual: torch.Tensor | None = None,
    scale: torch.Tensor | None = None,
    stride: int = 1,
    relu: bool = False,
) -> torch.Tensor:
    """Convolve with padding that keeps the size, then add `residual`, then apply the ReLU.

    `scale` multiplies the weights.
    """
    return _CONVOLVE(maps, weight, bias, residual, scale, stride, relu)


def as_matrix(weight: torch.Tensor) -> torch.Tensor:
    """Return a convolution's weights as a matrix, with a row for each output.

    A 1 x 1 kernel could simply be flattened, but its gradient would then not have the strides of
    the channels-last weight, which DistributedDataParallel expects.
    """
    return weight.permute(0, 2, 3, 1).flatten(1)


def _survivors(found: torch.Tensor, threshold: float) -> torch.Tensor:
    """Return which of images x levels x boxes outlast their level's non-maximum suppression.

    Each level's boxes must be sorted, best first.
    """
    corners = boxes.outer(found)
    if found.is_cuda:
        # Each call is a host sync, so an image's levels are moved apart and share one.
        numbers = torch.arange(found.shape[1], device=found.device)[:, None, None]
        groups = (corners + numbers * (corners.amax() + 1)).flatten(1, 2)
    else:
        groups = corners.flatten(0, 1)
    ranks = torch.arange(groups.shape[1], 0, -1, dtype=torch.float32, device=found.device)
    kept = found.new_zeros(groups.shape[:2], dtype=torch.bool)
    for is_kept, group in zip(kept, groups, strict=True):
        is_kept.index_fill_(0, ops.nms(group, ranks, threshold), True)
    return kept.view(found.shape[:3])


# An overlap that rounds across the threshold changes a few boxes in ten thousand.
survivors = Operator(
    "suppression",
    _survivors,
    f"{_FUSED}.boxes:survivors",
    kernel_requirements.triton,
    tolerance=2e-3,
)


def _compare_anchors(
    anchors: torch.Tensor, truths: torch.Tensor, counts: list[int]
) -> tuple[torch.Tensor, ...]:
    """Return for each image and anchor its best IoU, with which box, and if it is a box's best."""
    per_image = []
    for padded, count in zip(truths, counts, strict=True):
        overlaps = boxes.iou(padded[: max(1, count)], anchors)
        best, nearest = overlaps.max(dim=0)
        is_best = (overlaps == overlaps.amax(dim=1, keepdim=True)).any(dim=0)
        if not count:
            best, is_best = torch.full_like(best, -1), torch.zeros_like(is_best)
        per_image.append((best, nearest, is_best))
    return tuple(torch.stack(part) for part in zip(*per_image, strict=True))


compare_anchors = Operator(
    "anchor_matching",
    _compare_anchors,
    f"{_FUSED}.boxes:compare_anchors",
    kernel_requirements.triton,
    tolerance=1e-6,
)


class Request(NamedTuple):
    """What ROIAlign is asked for: regions as (image, box), their levels, and cells on a side."""

    regions: torch.Tensor
    levels: torch.Tensor
    grid: int


def request(regions: torch.Tensor, grid: int) -> Request:
    """Return the request that pools each region from the level that suits its size."""
    widths, heights = (regions[:, 3:] - regions[:, 1:3] + 1).unbind(1)
    sides = (widths * heights).clamp(min=1).sqrt()
    levels = (2 + torch.log2(sides / _CANONICAL_SIZE + 1e-6)).floor().clamp(0, _POOLED_LEVELS - 1)
    return Request(regions.contiguous(), levels, grid)


def for_eager_pooling(pyramid: list[torch.Tensor]) -> list[torch.Tensor]:
    """Convert the maps to what torchvision's ROIAlign would otherwise convert on each call."""
    return [
        maps.to(torch.float32, memory_format=torch.contiguous_format).contiguous()
        for maps in pyramid
    ]


def _pool_all(pyramid: list[torch.Tensor], requests: list[Request]) -> list[torch.Tensor]:
    """Pool the regions of each request by unaligned ROIAlign."""
    pyramid = for_eager_pooling(pyramid)
    outputs = []
    numbers = torch.arange(len(pyramid), device=pyramid[0].device)[:, None]
    counts = torch.stack([(each.levels == numbers).sum(dim=1) for each in requests]).tolist()
    for (regions, levels, grid), level_counts in zip(requests, counts, strict=True):
        order = levels.argsort(stable=True)
        shares = zip(pyramid, boxes.STRIDES, regions[order].split(level_counts), strict=False)
        pooled = [
            ops.roi_align(maps, share, grid, 1 / stride, sampling_ratio=2, aligned=False)
            for maps, stride, share in shares
        ]
        outputs.append(torch.cat(pooled).index_select(0, order.argsort()))
    return outputs


pool_all = Operator(
    "roi_align", _pool_all, f"{_FUSED}.roi_align:pool_all", kernel_requirements.triton
)
