"""SparK's masked encoder, its hierarchical decoder and its loss."""

import itertools
from typing import Any

import torch
import torchvision
from torch import nn

from trainmark.benchmarks.spark.batch_norm import SharedBatchNorm
from trainmark.benchmarks.spark.recipe import SparkRecipe

_STAGE_CHANNELS = (2048, 1024, 512, 256)
_DEVIATION = 0.02


class Mask:
    """Every image keeps the same number of patches, so all shapes are static."""

    def __init__(
        self, keys: torch.Tensor, visible: int, layout: torch.memory_format = torch.channels_last
    ) -> None:
        """`keys` has a random number for each patch of each image; the lowest stay visible."""
        self._layout = layout
        self.images, patches = keys.shape
        self.grid = round(patches**0.5)
        order = (
            keys.argsort(dim=1) + patches * torch.arange(self.images, device=keys.device)[:, None]
        )
        self.visible, self.hidden = order[:, :visible].flatten(), order[:, visible:].flatten()

    def gather(self, maps: torch.Tensor, which: torch.Tensor | None = None) -> torch.Tensor:
        """The visible patches, or `which`, as a batch of small maps."""
        side, channels = maps.shape[2] // self.grid, maps.shape[1]
        cut = maps.permute(0, 2, 3, 1).reshape(-1, self.grid, side, self.grid, side, channels)
        patches = cut.transpose(2, 3).reshape(-1, side, side, channels)
        chosen = patches.index_select(0, self.visible if which is None else which)
        return self._as_maps(chosen)

    def scatter(
        self,
        patches: torch.Tensor,
        fill: torch.Tensor | None = None,
        which: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Whole maps, with zeros or the vector `fill` wherever there is no patch."""
        _, channels, side, _ = patches.shape
        shape = (self.images * self.grid**2, side, side, channels)
        base = (
            patches.new_zeros(shape)
            if fill is None
            else fill.to(patches.dtype).expand(shape).clone()
        )
        base.index_copy_(0, self.visible if which is None else which, patches.permute(0, 2, 3, 1))
        joined = base.view(-1, self.grid, self.grid, side, side, channels).transpose(2, 3)
        return self._as_maps(joined.reshape(-1, self.grid * side, self.grid * side, channels))

    def _as_maps(self, pixels: torch.Tensor) -> torch.Tensor:
        return pixels.permute(0, 3, 1, 2).contiguous(memory_format=self._layout)


class MaskedAutoencoder(nn.Module):
    def __init__(self, recipe: SparkRecipe) -> None:
        super().__init__()
        self._drop_path = recipe.drop_path
        # As timm initialises it, with each block's last norm at zero.
        self.encoder: Any = torchvision.models.resnet50(
            norm_layer=SharedBatchNorm, zero_init_residual=True
        )
        del self.encoder.fc
        widths = [recipe.decoder_width // 2**level for level in range(6)]
        self.norms = nn.ModuleList(map(SharedBatchNorm, _STAGE_CHANNELS))
        self.fills = nn.ParameterList(
            nn.init.trunc_normal_(
                torch.empty(channels), std=_DEVIATION, a=-_DEVIATION, b=_DEVIATION
            )
            for channels in _STAGE_CHANNELS
        )
        self.projections = nn.ModuleList(
            nn.Conv2d(channels, width, 3 if level else 1, padding="same")
            if level or channels != width
            else nn.Identity()
            for level, (channels, width) in enumerate(zip(_STAGE_CHANNELS, widths, strict=False))
        )
        self.decoder = nn.ModuleList(_decoder_block(*pair) for pair in itertools.pairwise(widths))
        self.to_rgb = nn.Conv2d(widths[-1], 3, 1)
        for module in (*self.decoder.modules(), self.to_rgb):
            if isinstance(module, nn.Conv2d):
                nn.init.trunc_normal_(module.weight, std=_DEVIATION)
            elif isinstance(module, nn.ConvTranspose2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
            if isinstance(module, nn.Conv2d | nn.ConvTranspose2d) and module.bias is not None:
                nn.init.zeros_(module.bias)

    def encode(self, images: torch.Tensor, mask: Mask) -> list[torch.Tensor]:
        """Each stage's visible patches, finest first.

        Features stay gathered, so norms and 1 x 1 convolutions never touch hidden positions.
        Only a kernel that reaches into neighbouring patches sees a whole map, with zeros there.
        """
        net, outputs = self.encoder, []

        def across_patches(layer: nn.Module, patches: torch.Tensor) -> torch.Tensor:
            return mask.gather(layer(mask.scatter(patches)))

        features = net.bn1(across_patches(net.conv1, mask.gather(images))).relu_()
        features = across_patches(net.maxpool, features)
        stages = (net.layer1, net.layer2, net.layer3, net.layer4)
        rates = iter(
            self._drop_path * block / (sum(map(len, stages)) - 1)
            for block in range(sum(map(len, stages)))
        )
        for stage in stages:
            for block in stage:
                branch = block.bn1(block.conv1(features)).relu_()
                branch = block.bn2(across_patches(block.conv2, branch)).relu_()
                branch = self._dropped(block.bn3(block.conv3(branch)), mask, next(rates))
                features = (
                    branch + (block.downsample(features) if block.downsample else features)
                ).relu_()
            outputs.append(features)
        return outputs

    def _dropped(self, branch: torch.Tensor, mask: Mask, rate: float) -> torch.Tensor:
        """Stochastic depth, decided for each image."""
        if not (self.training and rate):
            return branch
        kept = branch.new_empty(mask.images, 1).bernoulli_(1 - rate).div_(1 - rate)
        return branch * kept.expand(-1, len(branch) // mask.images).reshape(-1, 1, 1, 1)

    def forward(self, images: torch.Tensor, mask: Mask) -> torch.Tensor:
        stages, decoded = self.encode(images, mask)[::-1], 0
        for level, block in enumerate(self.decoder):
            if level < len(stages):
                dense = mask.scatter(self.norms[level](stages[level]), self.fills[level])
                decoded = decoded + self.projections[level](dense)
            decoded = block(decoded)
        rgb: torch.Tensor = self.to_rgb(decoded)
        return rgb


def _decoder_block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.ConvTranspose2d(inputs, inputs, 4, stride=2, padding=1),
        nn.Conv2d(inputs, inputs, 3, padding=1, bias=False),
        SharedBatchNorm(inputs),
        nn.ReLU6(inplace=True),
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        SharedBatchNorm(outputs),
    )


def hidden_targets(
    images: torch.Tensor, mask: Mask
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Each hidden patch standardised over its own values, with its mean and deviation."""
    patches = mask.gather(images, mask.hidden).float()
    variance, mean = torch.var_mean(patches, dim=(1, 2, 3), keepdim=True)
    deviation = (variance + 1e-6).sqrt()
    return (patches - mean) / deviation, mean, deviation


def reconstruction_loss(predicted: torch.Tensor, images: torch.Tensor, mask: Mask) -> torch.Tensor:
    return nn.functional.mse_loss(
        mask.gather(predicted, mask.hidden).float(), hidden_targets(images, mask)[0]
    )
