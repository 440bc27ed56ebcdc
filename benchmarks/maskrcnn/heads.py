"""The box and mask heads, which work on proposed regions."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torchvision import ops
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor

from trainmark.benchmarks.maskrcnn import boxes
from trainmark.benchmarks.maskrcnn.batch import Detections, Targets
from trainmark.benchmarks.maskrcnn.proposals import Sizes
from trainmark.benchmarks.maskrcnn.recipe import MaskRcnnRecipe

MASK_SIZE = 28
_BOX_GRID, _MASK_GRID = 7, 14
_POSITIVE_IOU, _POSITIVE_SHARE = 0.5, 0.25
_LOWEST_SCORE, _SUPPRESS_IOU, _DETECTIONS = 0.05, 0.5, 100
# A region of this size is pooled from the third level.
_CANONICAL_SIZE = 224


class RegionHeads(nn.Module):
    def __init__(self, recipe: MaskRcnnRecipe) -> None:
        super().__init__()
        channels, width, classes = (
            recipe.pyramid_channels,
            recipe.box_head_width,
            recipe.num_classes + 1,
        )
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

    def losses(
        self, levels: list[torch.Tensor], proposals: list[torch.Tensor], targets: Targets
    ) -> dict[str, torch.Tensor]:
        regions, owners = self._sample(proposals, targets)
        logits, deltas = self._classify(levels, regions)
        objects = (owners >= 0).nonzero()[:, 0]
        instances, found = owners[objects], regions[objects]
        classes = targets.labels[instances]
        labels = torch.zeros_like(owners).index_copy(0, objects, classes)
        wanted = boxes.encode(targets.boxes[instances], found[:, 1:], boxes.HEAD_WEIGHTS)
        box_error = functional.smooth_l1_loss(
            deltas[objects, classes], wanted, reduction="sum", beta=1
        )

        errors = functional.binary_cross_entropy_with_logits(
            self._mask_logits(levels, found, classes),
            mask_targets(targets, instances, found[:, 1:]),
            reduction="none",
        )
        # An instance without a usable polygon has an empty frame, and trains the boxes only.
        has_mask = targets.frames[instances, 2] > targets.frames[instances, 0]
        sampled = max(1, len(labels))
        return {
            "class": functional.cross_entropy(logits, labels, reduction="sum") / sampled,
            "box": box_error / sampled,
            "mask": (errors.mean(dim=(1, 2)) * has_mask).sum() / has_mask.sum().clamp(min=1),
        }

    def _sample(
        self, proposals: list[torch.Tensor], targets: Targets
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Regions as (image, box), and the instance that each matches, or -1."""
        regions, owners, in_use, first = [], [], [], 0
        for proposed, truths in zip(proposals, targets.boxes.split(targets.counts), strict=True):
            candidates = torch.cat([proposed, truths])
            owner = candidates.new_full((len(candidates),), -1, dtype=torch.long)
            if len(truths):
                best, nearest = boxes.iou(truths, candidates).max(dim=0)
                owner = torch.where(best >= _POSITIVE_IOU, nearest + first, owner)
            chosen, used = boxes.draw_samples(
                owner >= 0, owner < 0, self._regions_per_image, _POSITIVE_SHARE
            )
            regions.append(candidates[chosen])
            owners.append(owner[chosen])
            in_use.append(used)
            first += len(truths)
        kept = torch.cat(in_use).nonzero()[:, 0]
        return _numbered(regions)[kept], torch.cat(owners)[kept]

    def detect(
        self, levels: list[torch.Tensor], proposals: list[torch.Tensor], sizes: Sizes
    ) -> list[Detections]:
        logits, deltas = self._classify(levels, _numbered(proposals))
        counts, found = [*map(len, proposals)], []
        for proposed, scores, own_deltas, size in zip(
            proposals, logits.softmax(dim=1).split(counts), deltas.split(counts), sizes, strict=True
        ):
            rows, labels = (scores[:, 1:] > _LOWEST_SCORE).nonzero(as_tuple=True)
            labels = labels + 1
            decoded = boxes.decode(own_deltas[rows, labels], proposed[rows], boxes.HEAD_WEIGHTS)
            decoded, scores = boxes.clip(decoded, *size), scores[rows, labels]
            kept = boxes.suppress(decoded, scores, labels, _SUPPRESS_IOU)[:_DETECTIONS]
            found.append((decoded[kept], labels[kept], scores[kept]))
        regions, classes = (
            _numbered([own[0] for own in found]),
            torch.cat([own[1] for own in found]),
        )
        masks = (
            self._mask_logits(levels, regions, classes)
            .sigmoid()
            .split([len(own[0]) for own in found])
        )
        return [Detections(*own, own_masks) for own, own_masks in zip(found, masks, strict=True)]

    def _classify(
        self, levels: list[torch.Tensor], regions: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        logits, deltas = self.box_predictor(self.box_head(pool(levels, regions, _BOX_GRID)))
        return logits.float(), deltas.float().unflatten(1, (-1, 4))

    def _mask_logits(
        self, levels: list[torch.Tensor], regions: torch.Tensor, classes: torch.Tensor
    ) -> torch.Tensor:
        """Only the mask of each region's own class is ever used, so only that is computed."""
        pooled = pool(levels, regions, _MASK_GRID).contiguous(memory_format=torch.channels_last)
        hidden = self.mask_predictor.conv5_mask(self.mask_head(pooled)).relu_()
        last = self.mask_predictor.mask_fcn_logits
        kernels = last.weight.flatten(1).index_select(0, classes)
        logits = hidden.permute(0, 2, 3, 1).flatten(1, 2) @ kernels[..., None]
        biases: torch.Tensor = last.bias.index_select(0, classes)[:, None, None]
        return biases.add(logits.float().view(-1, MASK_SIZE, MASK_SIZE))


def _numbered(per_image: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat(
        [functional.pad(own, (1, 0), value=image) for image, own in enumerate(per_image)]
    )


def pool(levels: list[torch.Tensor], regions: torch.Tensor, grid: int) -> torch.Tensor:
    """Unaligned ROIAlign, from the level that suits each region's size."""
    sides = (regions[:, 3:] - regions[:, 1:3] + 1).prod(dim=1).clamp(min=1).sqrt()
    level_of = (2 + torch.log2(sides / _CANONICAL_SIZE + 1e-6)).floor().clamp(0, len(levels) - 1)
    order = level_of.argsort(stable=True)
    counts = torch.stack([(level_of == number).sum() for number in range(len(levels))]).tolist()
    pooled = [
        ops.roi_align(level, own, grid, 1 / stride, sampling_ratio=2, aligned=False)
        for level, stride, own in zip(
            levels, boxes.STRIDES, regions[order].split(counts), strict=False
        )
    ]
    return torch.cat(pooled).index_select(0, order.argsort())


def mask_targets(targets: Targets, instances: torch.Tensor, regions: torch.Tensor) -> torch.Tensor:
    """Whether the centre of each cell of each region lies in its instance's mask."""
    frames, side = targets.frames[instances], targets.canvases.shape[-1]
    centres = (torch.arange(MASK_SIZE, device=regions.device) + 0.5) / MASK_SIZE
    spans = (regions[:, 2:] - regions[:, :2]).clamp(min=1)
    points = (regions[:, :2] - frames[:, :2])[..., None] + spans[..., None] * centres
    pixels = (points * side / (frames[:, 2:] - frames[:, :2]).clamp(min=1e-3)[..., None]).floor()
    is_inside, pixels = (pixels >= 0) & (pixels < side), pixels.clamp(0, side - 1).long()
    values = targets.canvases[
        instances[:, None, None], pixels[:, 1, :, None], pixels[:, 0, None, :]
    ]
    return (values * (is_inside[:, 1, :, None] & is_inside[:, 0, None, :])).float()
