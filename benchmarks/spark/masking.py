"""Moves between whole feature maps and their visible patches."""

from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn


class Mask:
    """Every image keeps the same number of patches, so all shapes are static."""

    def __init__(self, keys: torch.Tensor, visible: int) -> None:
        """`keys` has a random number for each patch of each image; the lowest stay visible."""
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
        return patches.index_select(0, self.visible if which is None else which).permute(0, 3, 1, 2)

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
        return joined.reshape(-1, self.grid * side, self.grid * side, channels).permute(0, 3, 1, 2)


class SharedBatchNorm(nn.BatchNorm2d):
    """Statistics over all ranks. It is no `SyncBatchNorm`, because DDP refuses those on a CPU."""

    # What `SyncBatchNorm.forward` needs, to lend its fused kernels on a GPU.
    process_group = None
    _check_non_zero_input_channels = nn.SyncBatchNorm._check_non_zero_input_channels

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not (self.training and dist.is_initialized() and dist.get_world_size() > 1):
            return super().forward(input)
        if input.is_cuda:
            return nn.SyncBatchNorm.forward(cast(nn.SyncBatchNorm, self), input)
        assert self.running_mean is not None and self.running_var is not None  # noqa: PT018
        assert self.momentum is not None
        values = input.float()
        own_variance, own_mean = torch.var_mean(values, dim=(0, 2, 3), correction=0)
        # Every rank has as many values, so means of means are exact. Squares need the precision.
        moments = torch.stack([own_mean.double(), own_variance + own_mean.double() ** 2])
        mean, mean_square = _MeanOverRanks.apply(moments)
        mean, variance = mean.float(), (mean_square - mean**2).float()
        count = values[:, 0].numel() * dist.get_world_size()
        with torch.no_grad():
            self.running_mean.lerp_(mean, self.momentum)
            self.running_var.lerp_(variance * count / (count - 1), self.momentum)
        scale = self.weight * (variance + self.eps).rsqrt()
        shift = self.bias - mean * scale
        return torch.addcmul(shift[:, None, None], values, scale[:, None, None]).to(input.dtype)


class _MeanOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: torch.Tensor) -> torch.Tensor:
        return _mean_over_ranks(values)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:
        return _mean_over_ranks(gradient)


def _mean_over_ranks(values: torch.Tensor) -> torch.Tensor:
    share = (values / dist.get_world_size()).contiguous()
    dist.all_reduce(share)
    return share
