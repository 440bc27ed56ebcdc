"""Mask R-CNN as the MLPerf reference defines it, from torchvision's parts."""

from typing import Any

import torch
from torch import nn
from torchvision.ops.feature_pyramid_network import FeaturePyramidNetwork, LastLevelMaxPool

from trainmark.benchmarks.maskrcnn.backbone import Backbone
from trainmark.benchmarks.maskrcnn.batch import Batch, Detections
from trainmark.benchmarks.maskrcnn.heads import RegionHeads
from trainmark.benchmarks.maskrcnn.proposals import ProposalNetwork
from trainmark.benchmarks.maskrcnn.recipe import MaskRcnnRecipe


class Detector(nn.Module):
    def __init__(self, recipe: MaskRcnnRecipe, caffe: bool) -> None:
        super().__init__()
        self.backbone = Backbone(recipe.width, recipe.blocks, recipe.frozen_stages, caffe)
        self.fpn: Any = FeaturePyramidNetwork(
            self.backbone.channels, recipe.pyramid_channels, LastLevelMaxPool()
        )
        self.rpn = ProposalNetwork(recipe)
        self.roi_heads = RegionHeads(recipe)

    def forward(self, batch: Batch) -> dict[str, torch.Tensor] | list[Detections]:
        """The five losses if the batch has targets, and otherwise each image's detections."""
        stages = self.backbone(batch.images)
        levels = list(
            self.fpn({str(number): stage for number, stage in enumerate(stages)}).values()
        )
        anchors = self.rpn.anchors(levels)
        proposals = self.rpn.propose(levels, anchors, batch.sizes)
        # ROIAlign wants this type and layout, and would otherwise convert on each call.
        pooled_from = [
            level.to(torch.float32, memory_format=torch.contiguous_format).contiguous()
            for level in levels[:-1]
        ]
        if batch.targets is None:
            return self.roi_heads.detect(pooled_from, proposals, batch.sizes)
        return {
            **self.rpn.losses(levels, torch.cat(anchors), batch.sizes, batch.targets),
            **self.roi_heads.losses(pooled_from, proposals, batch.targets),
        }
