"""The region proposal network."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torchvision.models.detection.rpn import RPNHead

from trainmark.benchmarks.maskrcnn import boxes
from trainmark.benchmarks.maskrcnn.batch import Truths
from trainmark.benchmarks.maskrcnn.operators import as_matrix, compare_anchors, convolve, survivors
from trainmark.benchmarks.maskrcnn.recipe import MaskRcnnRecipe

Sizes = list[tuple[int, int]]
_PER_CELL = len(boxes.RATIOS)
_POSITIVE_IOU, _NEGATIVE_IOU, _SUPPRESS_IOU = 0.7, 0.3, 0.7
_SAMPLES_PER_IMAGE = 256
_BETA = 1 / 9


class ProposalNetwork(nn.Module):
    """Scores anchors, and proposes the best of them as regions that may hold an object."""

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
    def candidates(
        self, levels: list[torch.Tensor], anchors: list[torch.Tensor], limits: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return images x boxes, and scores that are minus infinity for those not proposed."""
        top_n = self._recipe.rpn_top_n if self.training else self._recipe.test_top_n
        top_n = min(top_n, len(anchors[0]))
        per_level = [
            self._best(level, level_anchors, top_n)
            for level, level_anchors in zip(levels, anchors, strict=True)
        ]
        scores, deltas, chosen = (torch.stack(part, dim=1) for part in zip(*per_level, strict=True))
        found = boxes.clip(boxes.decode(deltas, chosen, boxes.RPN_WEIGHTS), limits[:, None, None])
        scores = scores.masked_fill(~survivors(found, _SUPPRESS_IOU), -torch.inf).flatten(1)
        if self.training:
            # The images of a batch compete for one quota.
            quota = min(scores.numel(), self._recipe.candidates_for(len(scores)))
            best, indices = scores.flatten().topk(quota, sorted=False)
            scores = torch.full_like(scores, -torch.inf).put_(indices, best)
        return found.flatten(1, 2), scores

    def _best(self, level: torch.Tensor, anchors: torch.Tensor, top_n: int) -> list[torch.Tensor]:
        """Return a level's best scores, deltas and anchors, in order and padded to `top_n`."""
        conv, scorer, regressor = self.head.conv[0][0], self.head.cls_logits, self.head.bbox_pred
        hidden = convolve(level, conv.weight, conv.bias, relu=True)
        # One pass over `hidden` serves both, and a spare output makes it 16 wide for tensor cores.
        weight = torch.cat([scorer.weight, regressor.weight, scorer.weight[:1]])
        bias = torch.cat([scorer.bias, regressor.bias, scorer.bias[:1]])
        outputs = convolve(hidden, weight, bias).permute(0, 2, 3, 1).flatten(1, 2)
        logits = outputs[..., :_PER_CELL].float().flatten(1).nan_to_num()
        scores, indices = logits.topk(min(top_n, len(anchors)))
        if missing := top_n - indices.shape[1]:
            scores = functional.pad(scores, (0, missing), value=-torch.inf)
            indices = functional.pad(indices, (0, missing))
        deltas = outputs[..., _PER_CELL:-1].reshape(len(level), -1, 4)
        return [scores, deltas.gather(1, indices[..., None].expand(-1, -1, 4)), anchors[indices]]

    def propose(
        self, levels: list[torch.Tensor], anchors: list[torch.Tensor], sizes: Sizes
    ) -> list[torch.Tensor]:
        """Return each image's proposals, best first."""
        found, scores = self.candidates(levels, anchors, boxes.last_pixels(sizes, levels[0].device))
        order = scores.argsort(dim=1, descending=True, stable=True)
        if not self.training:
            order = order[:, : self._recipe.test_top_n]
        counts = (scores > -torch.inf).sum(dim=1).tolist()
        ordered = found.gather(1, order[..., None].expand(-1, -1, 4))
        return [proposed[:count] for proposed, count in zip(ordered, counts, strict=True)]

    def losses(
        self,
        levels: list[torch.Tensor],
        anchors: torch.Tensor,
        limits: torch.Tensor,
        truths: Truths,
    ) -> dict[str, torch.Tensor]:
        """Return the losses of objectness and of the boxes, over a sample of the anchors."""
        is_positive, is_negative, nearest = match_anchors(anchors, truths, limits)
        indices, in_use = boxes.draw_samples(is_positive, is_negative, _SAMPLES_PER_IMAGE, 0.5)
        logits, deltas = self.predict_at(levels, indices)
        is_object = is_positive.gather(1, indices) & in_use
        matched = truths.boxes.gather(1, nearest.gather(1, indices)[..., None].expand(-1, -1, 4))
        wanted = boxes.encode(matched, anchors[indices], boxes.RPN_WEIGHTS)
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
        self, levels: list[torch.Tensor], indices: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the head's output for a few anchors of each image.

        The loss reads 256 of some 250,000 anchors. Computing just those again gives the same
        gradients as a backward pass over the whole pyramid, for almost nothing.
        """
        cells = torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in levels], dim=1)
        neighbours = torch.cat(_neighbourhoods(levels))[indices // _PER_CELL]
        images = torch.arange(len(indices), device=indices.device)[:, None, None]
        rows = (images * cells.shape[1] + neighbours.clamp(min=0)).flatten()
        patches = cells.flatten(0, 1).index_select(0, rows).view(*neighbours.shape, -1)
        patches = patches * (neighbours >= 0)[..., None]
        conv, scorer, regressor = self.head.conv[0][0], self.head.cls_logits, self.head.bbox_pred
        hidden = functional.linear(patches.flatten(2), as_matrix(conv.weight), conv.bias).relu()
        logits = functional.linear(hidden, as_matrix(scorer.weight), scorer.bias)
        deltas = functional.linear(hidden, as_matrix(regressor.weight), regressor.bias)
        ratios = (indices % _PER_CELL)[..., None]
        deltas = deltas.unflatten(2, (_PER_CELL, 4)).gather(
            2, ratios[..., None].expand(-1, -1, 1, 4)
        )
        return logits.gather(2, ratios)[..., 0].float(), deltas[:, :, 0].float()


def _neighbourhoods(levels: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return for each cell the numbers of the 3 x 3 cells around it, with -1 beyond the edge."""
    tables, first = [], 0
    for level in levels:
        height, width = level.shape[2:]
        numbers = torch.arange(first, first + height * width, device=level.device)
        padded = functional.pad(numbers.view(height, width), (1, 1, 1, 1), value=-1)
        tables.append(padded.unfold(0, 3, 1).unfold(1, 3, 1).reshape(-1, 9))
        first += height * width
    return tables


def match_anchors(
    anchors: torch.Tensor, truths: Truths, limits: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return for each image the positive and the negative anchors, and each one's nearest box."""
    left, top, right, bottom = anchors.unbind(1)
    starts_inside = (left >= 0) & (top >= 0)
    is_inside = starts_inside & (right < limits[:, :1] + 1) & (bottom < limits[:, 1:2] + 1)
    best, nearest, is_best_for_a_box = compare_anchors(anchors, truths.boxes, truths.counts)
    is_positive = (best >= _POSITIVE_IOU) | is_best_for_a_box
    is_negative = (best < _NEGATIVE_IOU) & ~is_positive
    return is_positive & is_inside, is_negative & is_inside, nearest
