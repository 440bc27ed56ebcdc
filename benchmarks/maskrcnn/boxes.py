"""Box arithmetic in the reference's convention, where a box's width is x2 - x1 + 1."""

import math
from functools import cache

import torch
from torchvision import ops

from trainmark.data.prefetch import to_device

Weights = tuple[float, float]
#: The weights of the deltas, for centres and for sizes.
RPN_WEIGHTS, HEAD_WEIGHTS = (1.0, 1.0), (10.0, 5.0)
STRIDES = (4, 8, 16, 32, 64)
RATIOS = (0.5, 1.0, 2.0)
_ANCHOR_SCALE = 8
_LARGEST_LOG_SCALE = math.log(1000 / 16)


def outer(boxes: torch.Tensor) -> torch.Tensor:
    """Return the same boxes in torchvision's convention, where the width is x2 - x1."""
    return torch.cat([boxes[..., :2], boxes[..., 2:] + 1], dim=-1)


def iou(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Return the IoU of each box of `first` with each of `second`, over any leading dimensions."""
    first, second = outer(first)[..., :, None, :], outer(second)[..., None, :, :]
    starts = torch.maximum(first[..., :2], second[..., :2])
    shared = _area((torch.minimum(first[..., 2:], second[..., 2:]) - starts).clamp(min=0))
    first_area = _area(first[..., 2:] - first[..., :2])
    second_area = _area(second[..., 2:] - second[..., :2])
    return shared / (first_area + second_area - shared)


def _area(sides: torch.Tensor) -> torch.Tensor:
    return sides[..., 0] * sides[..., 1]


def suppress(
    boxes: torch.Tensor, scores: torch.Tensor, groups: torch.Tensor, threshold: float
) -> torch.Tensor:
    """Return the indices that non-maximum suppression keeps within each group, best first."""
    kept: torch.Tensor = ops.batched_nms(outer(boxes), scores, groups, threshold)
    return kept


def _centres_and_sizes(boxes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    sizes = boxes[..., 2:] - boxes[..., :2] + 1
    return boxes[..., :2] + sizes / 2, sizes


def encode(targets: torch.Tensor, anchors: torch.Tensor, weights: Weights) -> torch.Tensor:
    """Return the deltas that move each anchor onto its target."""
    centres, sizes = _centres_and_sizes(targets)
    anchor_centres, anchor_sizes = _centres_and_sizes(anchors)
    shifts, scales = (centres - anchor_centres) / anchor_sizes, (sizes / anchor_sizes).log()
    return torch.cat([weights[0] * shifts, weights[1] * scales], dim=-1)


def decode(deltas: torch.Tensor, anchors: torch.Tensor, weights: Weights) -> torch.Tensor:
    """Return the boxes that the deltas make of the anchors."""
    anchor_centres, anchor_sizes = _centres_and_sizes(anchors)
    centres = anchor_centres + deltas[..., :2].float() / weights[0] * anchor_sizes
    log_scales = (deltas[..., 2:].float() / weights[1]).clamp(max=_LARGEST_LOG_SCALE)
    sizes = anchor_sizes * log_scales.exp()
    return torch.cat([centres - sizes / 2, centres + sizes / 2 - 1], dim=-1)


def last_pixels(sizes: list[tuple[int, int]], device: torch.device) -> torch.Tensor:
    """Return the limits to which `clip` holds a box, for images of these heights and widths."""
    corners = [[width - 1, height - 1] * 2 for height, width in sizes]
    return to_device(torch.tensor(corners, dtype=torch.float32), device)


def clip(boxes: torch.Tensor, limits: torch.Tensor) -> torch.Tensor:
    # A diverged model must end in a non-finite loss, not in a kernel that indexes with NaN.
    return boxes.nan_to_num().clamp(min=0).minimum(limits)


def level_anchors(stride: int, height: int, width: int, device: torch.device) -> torch.Tensor:
    """Return the anchors of one pyramid level, ordered by row, column and aspect ratio."""
    rows, columns = (
        torch.arange(0, count * stride, stride, device=device) for count in (height, width)
    )
    xs, ys = torch.meshgrid(columns, rows, indexing="xy")
    shifts = torch.stack([xs, ys, xs, ys], dim=-1)
    return (shifts[:, :, None] + _first_anchors(stride, device)).view(-1, 4)


@cache
def _first_anchors(stride: int, device: torch.device) -> torch.Tensor:
    centre, anchors = (stride - 1) / 2, []
    for ratio in RATIOS:
        cell_width = round(stride / math.sqrt(ratio))
        sides = (cell_width, round(cell_width * ratio))
        reach_x, reach_y = ((side * _ANCHOR_SCALE - 1) / 2 for side in sides)
        anchors.append([centre - reach_x, centre - reach_y, centre + reach_x, centre + reach_y])
    return to_device(torch.tensor(anchors), device)


def draw_samples(
    is_positive: torch.Tensor, is_negative: torch.Tensor, count: int, positive_share: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Draw for each row random positives up to their share, then negatives up to `count`.

    Returns indices and whether each is in use. The shapes are fixed, so there is no host sync.
    """
    keys = 1 + torch.rand(is_positive.shape, device=is_positive.device)
    limit = is_positive.shape[-1]
    positive_keys, positives = (keys * is_positive).topk(min(limit, int(count * positive_share)))
    negative_keys, negatives = (keys * is_negative).topk(min(limit, count))
    room = count - (positive_keys > 0).sum(dim=-1, keepdim=True)
    fits = torch.arange(negatives.shape[-1], device=keys.device) < room
    in_use = torch.cat([positive_keys > 0, (negative_keys > 0) & fits], dim=-1)
    return torch.cat([positives, negatives], dim=-1), in_use
