"""Mask R-CNN as the MLPerf reference defines it, from torchvision's parts."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torchvision.ops.feature_pyramid_network import FeaturePyramidNetwork

from trainmark.benchmarks.maskrcnn import boxes
from trainmark.benchmarks.maskrcnn.backbone import Backbone
from trainmark.benchmarks.maskrcnn.batch import Batch, Detections, Truths, by_image, with_spare
from trainmark.benchmarks.maskrcnn.heads import RegionHeads
from trainmark.benchmarks.maskrcnn.operators import convolve
from trainmark.benchmarks.maskrcnn.proposals import ProposalNetwork
from trainmark.benchmarks.maskrcnn.recipe import MaskRcnnRecipe


class Detector(nn.Module):
    def __init__(self, recipe: MaskRcnnRecipe, caffe: bool) -> None:
        super().__init__()
        self.backbone = Backbone(recipe.width, recipe.blocks, recipe.frozen_stages, caffe)
        self.fpn: Any = FeaturePyramidNetwork(self.backbone.channels, recipe.pyramid_channels)
        self.rpn = ProposalNetwork(recipe)
        self.roi_heads = RegionHeads(recipe)

    def pyramid(self, images: torch.Tensor) -> list[torch.Tensor]:
        """The five levels, finest first."""
        parts = zip(
            self.backbone(images), self.fpn.inner_blocks, self.fpn.layer_blocks, strict=True
        )
        levels: list[torch.Tensor] = []
        merged = None
        for stage, (lateral,), (output,) in reversed(list(parts)):
            above = None if merged is None else _doubled(merged)
            merged = convolve(stage, lateral.weight, lateral.bias, residual=above)
            levels.insert(0, convolve(merged, output.weight, output.bias))
        return [*levels, levels[-1][:, :, ::2, ::2].contiguous(memory_format=torch.channels_last)]

    def compile_pyramid(self) -> None:
        # Otherwise Inductor fixes the strides of each backward convolution, and compiles anew for
        # each size of image. The maps are channels-last already.
        options: dict[str, Any] = {"force_layout_optimization": True}
        self.pyramid = torch.compile(self.pyramid, dynamic=True, options=options)  # type: ignore[method-assign]

    def forward(self, batch: Batch) -> dict[str, torch.Tensor] | list[Detections]:
        """The five losses if the batch has targets, and otherwise each image's detections."""
        levels = self.pyramid(batch.images)
        anchors = self.rpn.anchors(levels)
        if batch.targets is None:
            proposals = self.rpn.propose(levels, anchors, batch.sizes)
            return self.roi_heads.detect(levels[:-1], proposals, batch.sizes)
        truths, limits = by_image(batch.targets), boxes.last_pixels(batch.sizes, levels[0].device)
        rpn_losses = self.rpn.losses(levels, torch.cat(anchors), limits, truths)
        candidates, scores = self.rpn.candidates(levels, anchors, limits)
        is_proposed = scores > -torch.inf
        if batch.near_boxes is not None:
            near, is_near = near_candidates(batch.near_boxes, truths)
            candidates = torch.cat([candidates, near], dim=1)
            is_proposed = torch.cat([is_proposed, is_near], dim=1)
        regions = self.roi_heads.sample(candidates, is_proposed, truths)
        return rpn_losses | self.roi_heads.losses(levels[:-1], regions, batch.targets)


def near_candidates(near_boxes: torch.Tensor, truths: Truths) -> tuple[torch.Tensor, torch.Tensor]:
    """Made-up proposals as images x places, and which places are in use."""
    near = with_spare(near_boxes)[truths.instances]
    is_near = (truths.instances >= 0)[..., None].expand(near.shape[:3])
    return near.flatten(1, 2), is_near.flatten(1)


def _doubled(maps: torch.Tensor) -> torch.Tensor:
    # Autocast would widen this copy to 32 bits.
    with torch.autocast(maps.device.type, enabled=False):
        doubled: torch.Tensor = functional.interpolate(maps, scale_factor=2)
    return doubled
