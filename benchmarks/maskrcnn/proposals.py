"""The region proposal network."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torchvision.models.detection.rpn import RPNHead

from trainmark.benchmarks.maskrcnn import boxes
from trainmark.benchmarks.maskrcnn.batch import Targets
from trainmark.benchmarks.maskrcnn.recipe import MaskRcnnRecipe

Sizes = list[tuple[int, int]]
_PER_CELL = len(boxes.RATIOS)
_POSITIVE_IOU, _NEGATIVE_IOU, _SUPPRESS_IOU = 0.7, 0.3, 0.7
_SAMPLES_PER_IMAGE = 256
_BETA = 1 / 9


class ProposalNetwork(nn.Module):
    def __init__(self, recipe: MaskRcnnRecipe) -> None:
        super().__init__()
        self.head: Any = RPNHead(recipe.pyramid_channels, _PER_CELL)
        self._recipe = recipe

    @staticmethod
    def anchors(levels: list[torch.Tensor]) -> list[torch.Tensor]:
        return [
            boxes.level_anchors(stride, level.shape[2], level.shape[3], level.device)
            for stride, level in zip(boxes.STRIDES, levels, strict=True)
        ]

    @torch.no_grad()
    def propose(
        self, levels: list[torch.Tensor], anchors: list[torch.Tensor], sizes: Sizes
    ) -> list[torch.Tensor]:
        recipe, count = self._recipe, len(sizes)
        top_n = recipe.rpn_top_n if self.training else recipe.test_top_n
        found, scores, origins = [], [], []
        for number, (logits, deltas, own) in enumerate(
            zip(*self.head(levels), anchors, strict=True)
        ):
            logits = logits.permute(0, 2, 3, 1).reshape(count, -1).float().nan_to_num()
            best, places = logits.topk(min(top_n, len(own)))
            deltas = deltas.permute(0, 2, 3, 1).reshape(count, -1, 4)
            chosen = deltas.gather(1, places[..., None].expand(-1, -1, 4))
            found.append(boxes.decode(chosen, own[places], boxes.RPN_WEIGHTS))
            scores.append(best)
            origins.append(torch.full_like(places[0], number))

        proposals, kept_scores, level_of = [], [], torch.cat(origins)
        for own, own_scores, size in zip(
            torch.cat(found, 1), torch.cat(scores, 1), sizes, strict=True
        ):
            own = boxes.clip(own, *size)
            kept = boxes.suppress(own, own_scores, level_of, _SUPPRESS_IOU)
            proposals.append(own[kept])
            kept_scores.append(own_scores[kept])
        if not self.training:
            return [own[: recipe.test_top_n] for own in proposals]
        # In training the images of a batch compete for one quota. Each list is already sorted.
        joined = torch.cat(kept_scores)
        is_chosen = torch.zeros_like(joined, dtype=torch.long)
        is_chosen.index_fill_(0, joined.topk(min(len(joined), recipe.candidates_for(count)))[1], 1)
        shares = torch.stack([part.sum() for part in is_chosen.split([*map(len, proposals)])])
        return [own[:share] for own, share in zip(proposals, shares.tolist(), strict=True)]

    def losses(
        self, levels: list[torch.Tensor], anchors: torch.Tensor, sizes: Sizes, targets: Targets
    ) -> dict[str, torch.Tensor]:
        matches = [
            match_anchors(anchors, truths, size)
            for truths, size in zip(targets.boxes.split(targets.counts), sizes, strict=True)
        ]
        is_positive, is_negative, matched = (
            torch.stack(part) for part in zip(*matches, strict=True)
        )
        places, in_use = boxes.draw_samples(is_positive, is_negative, _SAMPLES_PER_IMAGE, 0.5)
        logits, deltas = self.predict_at(levels, places)
        is_object = is_positive.gather(1, places) & in_use
        truths = matched.gather(1, places[..., None].expand(-1, -1, 4))
        wanted = boxes.encode(truths, anchors[places], boxes.RPN_WEIGHTS)
        box_errors = functional.smooth_l1_loss(deltas, wanted, reduction="none", beta=_BETA)
        errors = functional.binary_cross_entropy_with_logits(
            logits, is_object.float(), reduction="none"
        )
        sampled = in_use.sum().clamp(min=1)
        return {
            "objectness": (errors * in_use).sum() / sampled,
            "rpn_box": (box_errors.sum(dim=2) * is_object).sum() / sampled,
        }

    def predict_at(
        self, levels: list[torch.Tensor], places: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The head's output for a few anchors of each image.

        The loss reads 256 of some 250,000 anchors. Computing just those again gives the same
        gradients as a backward pass over the whole pyramid, for almost nothing.
        """
        cells = torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in levels], dim=1)
        neighbours = torch.cat([*_neighbourhoods(levels)])[places // _PER_CELL]
        images = torch.arange(len(places), device=places.device)[:, None, None]
        rows = (images * cells.shape[1] + neighbours.clamp(min=0)).flatten()
        patches = cells.flatten(0, 1).index_select(0, rows).view(*neighbours.shape, -1)
        patches = patches * (neighbours >= 0)[..., None]
        conv, scorer, regressor = self.head.conv[0][0], self.head.cls_logits, self.head.bbox_pred
        kernel = conv.weight.permute(0, 2, 3, 1).flatten(1)
        hidden = functional.linear(patches.flatten(2), kernel, conv.bias).relu()
        logits = functional.linear(hidden, scorer.weight.flatten(1), scorer.bias)
        deltas = functional.linear(hidden, regressor.weight.flatten(1), regressor.bias)
        ratios = (places % _PER_CELL)[..., None]
        deltas = deltas.unflatten(2, (_PER_CELL, 4)).gather(
            2, ratios[..., None].expand(-1, -1, 1, 4)
        )
        return logits.gather(2, ratios)[..., 0].float(), deltas[:, :, 0].float()


def _neighbourhoods(levels: list[torch.Tensor]) -> list[torch.Tensor]:
    """For each cell, the numbers of the 3 x 3 cells around it; -1 beyond the edge."""
    tables, first = [], 0
    for level in levels:
        height, width = level.shape[2:]
        numbers = torch.arange(first, first + height * width, device=level.device).view(
            height, width
        )
        padded = functional.pad(numbers, (1, 1, 1, 1), value=-1)
        tables.append(padded.unfold(0, 3, 1).unfold(1, 3, 1).reshape(-1, 9))
        first += height * width
    return tables


def match_anchors(
    anchors: torch.Tensor, truths: torch.Tensor, size: tuple[int, int]
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Which anchors are positive, which negative, and the box nearest to each."""
    left, top, right, bottom = anchors.unbind(1)
    is_inside = (left >= 0) & (top >= 0) & (right < size[1]) & (bottom < size[0])
    if not len(truths):
        return torch.zeros_like(is_inside), is_inside, anchors
    overlaps = boxes.iou(truths, anchors)
    best, nearest = overlaps.max(dim=0)
    is_best_for_a_box = (overlaps == overlaps.amax(dim=1, keepdim=True)).any(dim=0)
    is_positive = (best >= _POSITIVE_IOU) | is_best_for_a_box
    is_negative = (best < _NEGATIVE_IOU) & ~is_positive
    return is_positive & is_inside, is_negative & is_inside, truths[nearest]
