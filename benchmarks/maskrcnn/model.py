"""Mask R-CNN as the MLPerf reference defines it, from torchvision's parts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torchvision.models.resnet import Bottleneck
from torchvision.ops import FrozenBatchNorm2d
from torchvision.ops.feature_pyramid_network import FeaturePyramidNetwork

from trainmark.benchmarks.maskrcnn import boxes
from trainmark.benchmarks.maskrcnn.batch import Batch, Detections, Truths, by_image, with_spare
from trainmark.benchmarks.maskrcnn.heads import RegionHeads
from trainmark.benchmarks.maskrcnn.operators import convolve
from trainmark.benchmarks.maskrcnn.proposals import ProposalNetwork
from trainmark.benchmarks.maskrcnn.recipe import MaskRcnnRecipe


class Detector(nn.Module):
    """The backbone, the feature pyramid, the proposal network and the heads, in that order."""

    def __init__(self, recipe: MaskRcnnRecipe, caffe: bool) -> None:
        super().__init__()
        self.backbone = Backbone(recipe.width, recipe.blocks, recipe.frozen_stages, caffe)
        self.fpn: Any = FeaturePyramidNetwork(self.backbone.channels, recipe.pyramid_channels)
        self.rpn = ProposalNetwork(recipe)
        self.roi_heads = RegionHeads(recipe)

    def pyramid(self, images: torch.Tensor) -> list[torch.Tensor]:
        """Return the five levels of the feature pyramid, finest first."""
        stages = self.backbone(images)
        parts = zip(stages, self.fpn.inner_blocks, self.fpn.layer_blocks, strict=True)
        levels: list[torch.Tensor] = []
        merged = None
        for stage, (lateral,), (output,) in reversed(list(parts)):
            above = None if merged is None else _doubled(merged)
            merged = convolve(stage, lateral.weight, lateral.bias, residual=above)
            levels.insert(0, convolve(merged, output.weight, output.bias))
        coarsest = levels[-1][:, :, ::2, ::2].contiguous(memory_format=torch.channels_last)
        return [*levels, coarsest]

    def compile_pyramid(self) -> None:
        # Otherwise Inductor fixes the strides of each backward convolution, and compiles anew for
        # each size of image. The maps are channels-last already.
        options: dict[str, Any] = {"force_layout_optimization": True}
        self.pyramid = torch.compile(self.pyramid, dynamic=True, options=options)  # type: ignore[method-assign]

    def forward(self, batch: Batch) -> dict[str, torch.Tensor] | list[Detections]:
        """Return the five losses if the batch has targets, and else each image's detections."""
        levels = self.pyramid(batch.images)
        anchors = self.rpn.anchors(levels)
        if batch.targets is None:
            proposals = self.rpn.propose(levels, anchors, batch.sizes)
            return self.roi_heads.detect(levels[:-1], proposals, batch.sizes)
        truths = by_image(batch.targets)
        limits = boxes.last_pixels(batch.sizes, levels[0].device)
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
    """Return the proposals of a synthetic batch as images x slots, and which are in use."""
    near = with_spare(near_boxes)[truths.instances]
    is_near = (truths.instances >= 0)[..., None].expand(near.shape[:3])
    return near.flatten(1, 2), is_near.flatten(1)


def _doubled(maps: torch.Tensor) -> torch.Tensor:
    # Autocast would widen this copy to 32 bits.
    with torch.autocast(maps.device.type, enabled=False):
        doubled: torch.Tensor = functional.interpolate(maps, scale_factor=2)
    return doubled


class Backbone(nn.Module):
    """ResNet with frozen batch norm, under torchvision's names.

    A Caffe-style backbone strides in its first 1 x 1 convolution and takes BGR. torchvision's does
    neither.
    """

    is_caffe: torch.Tensor

    def __init__(self, width: int, blocks: Sequence[int], frozen_stages: int, caffe: bool) -> None:
        super().__init__()
        self.register_buffer("is_caffe", torch.tensor(caffe))

        def norm(channels: int) -> Any:
            return FrozenBatchNorm2d(channels, eps=0.0 if caffe else 1e-5)

        self.conv1 = nn.Conv2d(3, width, 7, stride=2, padding=3, bias=False)
        self.bn1 = norm(width)
        self.channels = [width * 2**stage * Bottleneck.expansion for stage in range(4)]
        inputs = width
        for stage, (count, outputs) in enumerate(zip(blocks, self.channels, strict=True)):
            stride = 2 if stage else 1
            planes = outputs // Bottleneck.expansion
            shortcut = nn.Sequential(
                nn.Conv2d(inputs, outputs, 1, stride, bias=False), norm(outputs)
            )
            first = Bottleneck(inputs, planes, stride, shortcut, norm_layer=norm)
            if caffe:
                first.conv1.stride, first.conv2.stride = first.conv2.stride, (1, 1)
            rest = (Bottleneck(outputs, planes, norm_layer=norm) for _ in range(count - 1))
            self.add_module(f"layer{stage + 1}", nn.Sequential(first, *rest))
            inputs = outputs
        self._initialise(caffe)
        for frozen in [self.conv1, *self._stages()][:frozen_stages]:
            frozen.requires_grad_(False)

    def _stages(self) -> list[Any]:
        return [self.layer1, self.layer2, self.layer3, self.layer4]

    def _initialise(self, caffe: bool) -> None:
        """Draw weights that keep values small, since frozen batch norm does not normalise."""
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, nonlinearity="relu")
            elif isinstance(module, Bottleneck):
                module.bn3.weight.fill_(0.25)
                if module.downsample:
                    module.downsample[1].weight.fill_(0.7)
        self.bn1.weight.fill_(1 / 128 if caffe else 0.5)

    def forward(self, images: torch.Tensor) -> list[torch.Tensor]:
        folds = _folds([norm for norm in self.modules() if isinstance(norm, FrozenBatchNorm2d)])

        def layer(maps: torch.Tensor, conv: Any, norm: Any, **rest: Any) -> torch.Tensor:
            scale, shift = folds[norm]
            return convolve(maps, conv.weight, shift, scale=scale, stride=conv.stride[0], **rest)

        maps = functional.max_pool2d(layer(images, self.conv1, self.bn1, relu=True), 3, 2, 1)
        outputs = []
        for stage in self._stages():
            for block in stage:
                shortcut = layer(maps, *block.downsample) if block.downsample else maps
                maps = layer(maps, block.conv1, block.bn1, relu=True)
                maps = layer(maps, block.conv2, block.bn2, relu=True)
                maps = layer(maps, block.conv3, block.bn3, residual=shortcut, relu=True)
            outputs.append(maps)
        return outputs


def _folds(norms: list[Any]) -> dict[Any, tuple[torch.Tensor, torch.Tensor]]:
    """Return each frozen batch norm as a scale and a shift, to fold into its convolution.

    All are worked out together, which takes so few launches that no cache is needed.
    """
    weight, bias, mean, variance = (
        torch.cat([getattr(norm, name) for norm in norms])
        for name in ("weight", "bias", "running_mean", "running_var")
    )
    sizes = [len(norm.bias) for norm in norms]
    scale = weight * (variance + norms[0].eps).rsqrt()
    scales = scale.view(-1, 1, 1, 1).split(sizes)
    shifts = (bias - mean * scale).split(sizes)
    return dict(zip(norms, zip(scales, shifts, strict=True), strict=True))
