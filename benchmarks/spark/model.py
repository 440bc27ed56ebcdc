"""SparK's mask, its masked encoder, its hierarchical decoder and its loss."""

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
    """Says which patches of each image are visible, and moves between those and whole maps.

    Every image keeps the same number of patches, so all shapes are static.
    """

    def __init__(
        self,
        keys: torch.Tensor,
        visible: int,
        memory_format: torch.memory_format = torch.channels_last,
    ) -> None:
        """Show the `visible` patches of each image whose random `keys` are lowest."""
        self._memory_format = memory_format
        self.images, patches = keys.shape
        self.grid = round(patches**0.5)
        first_patches = patches * torch.arange(self.images, device=keys.device)[:, None]
        order = keys.argsort(dim=1) + first_patches
        self.visible, self.hidden = order[:, :visible].flatten(), order[:, visible:].flatten()

    def gather(self, maps: torch.Tensor, which: torch.Tensor | None = None) -> torch.Tensor:
        """Return the visible patches, or `which`, as a batch of small maps."""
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
        """Return whole maps, with zeros or the vector `fill` wherever there is no patch."""
        _, channels, side, _ = patches.shape
        shape = (self.images * self.grid**2, side, side, channels)
        if fill is None:
            base = patches.new_zeros(shape)
        else:
            base = fill.to(patches.dtype).expand(shape).clone()
        base.index_copy_(0, self.visible if which is None else which, patches.permute(0, 2, 3, 1))
        joined = base.view(-1, self.grid, self.grid, side, side, channels).transpose(2, 3)
        return self._as_maps(joined.reshape(-1, self.grid * side, self.grid * side, channels))

    def _as_maps(self, pixels: torch.Tensor) -> torch.Tensor:
        return pixels.permute(0, 3, 1, 2).contiguous(memory_format=self._memory_format)


class MaskedAutoencoder(nn.Module):
    """A ResNet-50 that sees only the visible patches, and a decoder that predicts the image."""

    def __init__(self, recipe: SparkRecipe) -> None:
        super().__init__()
        self._drop_path = recipe.drop_path
        # As timm initialises it, with each block's last batch norm at zero.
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
            _projection(level, channels, width)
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
        """Return each stage's visible patches, finest first.

        Features stay gathered, so batch norms and 1 x 1 convolutions skip hidden positions.
        Only a kernel that reaches into neighbouring patches sees a whole map, with zeros there.
        """
        net, outputs = self.encoder, []

        def across_patches(layer: nn.Module, patches: torch.Tensor) -> torch.Tensor:
            return mask.gather(layer(mask.scatter(patches)))

        features = net.bn1(across_patches(net.conv1, mask.gather(images))).relu_()
        features = across_patches(net.maxpool, features)
        stages = (net.layer1, net.layer2, net.layer3, net.layer4)
        blocks = sum(map(len, stages))
        drop_rates = (self._drop_path * number / (blocks - 1) for number in range(blocks))
        for stage in stages:
            for block in stage:
                branch = block.bn1(block.conv1(features)).relu_()
                branch = block.bn2(across_patches(block.conv2, branch)).relu_()
                branch = self._dropped(block.bn3(block.conv3(branch)), mask, next(drop_rates))
                shortcut = block.downsample(features) if block.downsample else features
                features = (branch + shortcut).relu_()
            outputs.append(features)
        return outputs

    def _dropped(self, branch: torch.Tensor, mask: Mask, drop_rate: float) -> torch.Tensor:
        """Apply stochastic depth, which drops the branch for a whole image at a time."""
        if not (self.training and drop_rate):
            return branch
        kept = branch.new_empty(mask.images, 1).bernoulli_(1 - drop_rate).div_(1 - drop_rate)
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


def _projection(level: int, channels: int, width: int) -> nn.Module:
    """Return the layer that brings a stage's features to the decoder's width."""
    if level > 0:
        return nn.Conv2d(channels, width, 3, padding="same")
    return nn.Identity() if channels == width else nn.Conv2d(channels, width, 1, padding="same")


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
    """Return each hidden patch standardised, with its mean and standard deviation."""
    patches = mask.gather(images, mask.hidden).float()
    variance, mean = torch.var_mean(patches, dim=(1, 2, 3), keepdim=True)
    deviation = (variance + 1e-6).sqrt()
    return (patches - mean) / deviation, mean, deviation


def reconstruction_loss(predicted: torch.Tensor, images: torch.Tensor, mask: Mask) -> torch.Tensor:
    """Return the mean squared error over the hidden patches."""
    return nn.functional.mse_loss(
        mask.gather(predicted, mask.hidden).float(), hidden_targets(images, mask)[0]
    )
