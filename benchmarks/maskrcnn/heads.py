"""The box and mask heads, which work on proposed regions."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor

from trainmark.benchmarks.maskrcnn import boxes
from trainmark.benchmarks.maskrcnn.batch import Detections, Targets, Truths, with_spare
from trainmark.benchmarks.maskrcnn.operators import (
    as_matrix,
    convolve,
    for_eager_pooling,
    pool_all,
    request,
)
from trainmark.benchmarks.maskrcnn.proposals import Sizes
from trainmark.benchmarks.maskrcnn.recipe import MaskRcnnRecipe

MASK_SIZE = 28
MASK_BATCH_MULTIPLE = 64
_BOX_GRID, _MASK_GRID = 7, 14
_POSITIVE_IOU, _POSITIVE_SHARE = 0.5, 0.25
_LOWEST_SCORE, _SUPPRESS_IOU, _DETECTIONS = 0.05, 0.5, 100


class Regions(NamedTuple):
    """The regions of a batch on which the heads train."""

    #: Each row is the number of the image, and then the box.
    boxes: torch.Tensor
    #: The instance that each matches, or -1.
    owners: torch.Tensor
    in_use: torch.Tensor


class RegionHeads(nn.Module):
    """Classifies regions, refines their boxes and predicts their masks."""

    def __init__(self, recipe: MaskRcnnRecipe) -> None:
        super().__init__()
        channels, width = recipe.pyramid_channels, recipe.box_head_width
        classes = recipe.num_classes + 1  # with the background
        self._regions_per_image = recipe.regions_per_image
        self.box_head: Any = TwoMLPHead(channels * _BOX_GRID**2, width)
        self.box_predictor: Any = FastRCNNPredictor(width, classes)
        self.mask_head: Any = MaskRCNNHeads(channels, [channels] * 4, dilation=1)
        self.mask_predictor: Any = MaskRCNNPredictor(channels, channels, classes)
        for layer in (self.box_head.fc6, self.box_head.fc7):
            nn.init.kaiming_uniform_(layer.weight, a=1)
        nn.init.normal_(self.box_predictor.cls_score.weight, std=0.01)
        nn.init.normal_(self.box_predictor.bbox_pred.weight, std=0.001)
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(parameter)

    def sample(
        self, candidates: torch.Tensor, is_proposed: torch.Tensor, truths: Truths
    ) -> Regions:
        """Draw the regions to train on. Each image gets as many, so no host sync is needed."""
        is_real = truths.instances >= 0
        candidates = torch.cat([candidates, truths.boxes], dim=1)
        is_proposed = torch.cat([is_proposed, is_real], dim=1)
        best, nearest = (boxes.iou(truths.boxes, candidates) * is_real[..., None]).max(dim=1)
        is_object = is_proposed & (best >= _POSITIVE_IOU)
        chosen, in_use = boxes.draw_samples(
            is_object, is_proposed & ~is_object, self._regions_per_image, _POSITIVE_SHARE
        )
        count = min(self._regions_per_image, candidates.shape[1])
        order = in_use.byte().argsort(dim=1, descending=True, stable=True)[:, :count]
        chosen, in_use = chosen.gather(1, order), in_use.gather(1, order)
        owners = truths.instances.gather(1, nearest.gather(1, chosen))
        owners = owners.masked_fill(~(is_object.gather(1, chosen) & in_use), -1)
        found = candidates.gather(1, chosen[..., None].expand(-1, -1, 4))
        images = torch.arange(len(found), device=found.device)[:, None, None].expand(-1, count, 1)
        numbered = torch.cat([images.float(), found], dim=2)
        return Regions(numbered.flatten(0, 1), owners.flatten(), in_use.flatten())

    def losses(
        self, levels: list[torch.Tensor], regions: Regions, targets: Targets
    ) -> dict[str, torch.Tensor]:
        """Return the losses of the classes, the boxes and the masks."""
        labels = with_spare(targets.labels)[regions.owners]
        objects = _objects_first(regions.owners >= 0)
        instances, found, classes = regions.owners[objects], regions.boxes[objects], labels[objects]
        for_boxes, for_masks = pool_all(
            levels, [request(regions.boxes, _BOX_GRID), request(found, _MASK_GRID)]
        )
        mask_logits = self._mask_logits(for_masks, classes)
        logits, deltas = self._classify(for_boxes)

        class_errors = functional.cross_entropy(logits, labels, reduction="none")
        wanted = boxes.encode(
            with_spare(targets.boxes)[instances], found[:, 1:], boxes.HEAD_WEIGHTS
        )
        class_deltas = deltas.flatten(0, 1).index_select(0, objects * deltas.shape[1] + classes)
        # Padding may be no proper box, and a weight of zero would not remove its NaN.
        wanted = wanted.masked_fill((instances < 0)[:, None], 0)
        box_errors = functional.smooth_l1_loss(class_deltas, wanted, reduction="none", beta=1)

        spared = targets._replace(
            canvases=with_spare(targets.canvases), frames=with_spare(targets.frames)
        )
        mask_errors = functional.binary_cross_entropy_with_logits(
            mask_logits, mask_targets(spared, instances, found[:, 1:]), reduction="none"
        )
        # An instance without a usable polygon has an empty frame, and trains the boxes only.
        has_mask = (spared.frames[:, 2] > spared.frames[:, 0])[instances]
        sampled = regions.in_use.sum().clamp(min=1)
        return {
            "class": (class_errors * regions.in_use).sum() / sampled,
            "box": (box_errors.sum(dim=1) * (instances >= 0)).sum() / sampled,
            "mask": (mask_errors.mean(dim=(1, 2)) * has_mask).sum() / has_mask.sum().clamp(min=1),
        }

    def detect(
        self, levels: list[torch.Tensor], proposals: list[torch.Tensor], sizes: Sizes
    ) -> list[Detections]:
        """Return each image's detections, with a mask for each."""
        levels = for_eager_pooling(levels)
        limits = boxes.last_pixels(sizes, levels[0].device)
        logits, deltas = self._classify(pool(levels, _numbered(proposals), _BOX_GRID))
        counts = [len(proposed) for proposed in proposals]
        scores = logits.softmax(dim=1).split(counts)
        per_image = zip(proposals, scores, deltas.split(counts), limits, strict=True)
        best = [_best_boxes(*image) for image in per_image]
        kept_boxes, kept_labels, kept_scores = zip(*best, strict=True)

        regions, classes = _numbered(kept_boxes), torch.cat(kept_labels)
        spare = padded_count(len(regions), regions.device) - len(regions)
        regions = functional.pad(regions, (0, 0, 0, spare))
        classes = functional.pad(classes, (0, spare))
        probabilities = self._mask_logits(pool(levels, regions, _MASK_GRID), classes).sigmoid()
        kept_counts = [len(found) for found in kept_boxes]
        masks = probabilities[: sum(kept_counts)].split(kept_counts)
        return list(map(Detections, kept_boxes, kept_labels, kept_scores, masks))

    def _classify(self, pooled: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        logits, deltas = self.box_predictor(self.box_head(pooled))
        return logits.float(), deltas.float().unflatten(1, (-1, 4))

    def _mask_logits(self, pooled: torch.Tensor, classes: torch.Tensor) -> torch.Tensor:
        """Return the mask of each region's class. The others are never used, so not computed."""
        hidden = pooled.contiguous(memory_format=torch.channels_last)
        for conv, _ in self.mask_head:
            hidden = convolve(hidden, conv.weight, conv.bias, relu=True)
        # A 2 x 2 transposed convolution of stride 2 is a 1 x 1 one for each of four corners.
        upsampler, last = self.mask_predictor.conv5_mask, self.mask_predictor.mask_fcn_logits
        corners = upsampler.weight.permute(2, 3, 1, 0).flatten(0, 2).contiguous()[..., None, None]
        hidden = convolve(hidden, corners, upsampler.bias.repeat(4), relu=True)
        cells = hidden.permute(0, 2, 3, 1).reshape(len(hidden), MASK_SIZE**2, last.in_channels)
        logits: torch.Tensor = cells @ as_matrix(last.weight).index_select(0, classes)[..., None]
        logits = logits.float().view(-1, _MASK_GRID, _MASK_GRID, 2, 2).transpose(2, 3)
        biases: torch.Tensor = last.bias.index_select(0, classes)[:, None, None]
        return biases + logits.reshape(-1, MASK_SIZE, MASK_SIZE)


def _best_boxes(
    proposals: torch.Tensor, scores: torch.Tensor, deltas: torch.Tensor, limits: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the boxes, labels and scores of one image that outlast non-maximum suppression."""
    rows, labels = (scores[:, 1:] > _LOWEST_SCORE).nonzero(as_tuple=True)
    labels = labels + 1
    decoded = boxes.decode(deltas[rows, labels], proposals[rows], boxes.HEAD_WEIGHTS)
    decoded, scores = boxes.clip(decoded, limits), scores[rows, labels]
    kept = boxes.suppress(decoded, scores, labels, _SUPPRESS_IOU)[:_DETECTIONS]
    return decoded[kept], labels[kept], scores[kept]


def _objects_first(is_object: torch.Tensor) -> torch.Tensor:
    """Return the objects' indices, and on a GPU a few more. Their count takes a host sync."""
    order = is_object.byte().argsort(descending=True, stable=True)
    return order[: padded_count(int(is_object.sum()), is_object.device)]


def padded_count(regions: int, device: torch.device) -> int:
    """Round up the mask head's batch on a GPU, since cuDNN plans anew for each size."""
    multiple = MASK_BATCH_MULTIPLE if device.type == "cuda" else 1
    return max(1, math.ceil(regions / multiple)) * multiple


def _numbered(per_image: Sequence[torch.Tensor]) -> torch.Tensor:
    """Join the images' boxes into one table, with each image's number as first column."""
    return torch.cat(
        [functional.pad(found, (1, 0), value=image) for image, found in enumerate(per_image)]
    )


def pool(levels: list[torch.Tensor], regions: torch.Tensor, grid: int) -> torch.Tensor:
    """Pool each region into a square of `grid` cells a side, by ROIAlign."""
    return pool_all(levels, [request(regions, grid)])[0]


def mask_targets(targets: Targets, instances: torch.Tensor, regions: torch.Tensor) -> torch.Tensor:
    """Return whether the centre of each cell of each region lies in its instance's mask."""
    frames, side = targets.frames[instances], targets.canvases.shape[-1]
    centres = (torch.arange(MASK_SIZE, device=regions.device) + 0.5) / MASK_SIZE
    spans = (regions[:, 2:] - regions[:, :2]).clamp(min=1)
    points = (regions[:, :2] - frames[:, :2])[..., None] + spans[..., None] * centres
    pixels = (points * side / (frames[:, 2:] - frames[:, :2]).clamp(min=1e-3)[..., None]).floor()
    is_inside = (pixels >= 0) & (pixels < side)
    pixels = pixels.clamp(0, side - 1).long()
    values = targets.canvases[
        instances[:, None, None], pixels[:, 1, :, None], pixels[:, 0, None, :]
    ]
    return (values * (is_inside[:, 1, :, None] & is_inside[:, 0, None, :])).float()
