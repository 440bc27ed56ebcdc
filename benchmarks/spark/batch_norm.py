"""Batch norm whose statistics span all ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn


class SharedBatchNorm(nn.BatchNorm2d):
    """Batch norm over all ranks. It is no `SyncBatchNorm`, because DDP refuses those on a CPU."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not (self.training and dist.is_initialized() and dist.get_world_size() > 1):
            return super().forward(input)
        if input.is_cuda and not torch.compiler.is_compiling():
            output: torch.Tensor = _SharedBatchNormOnGpu.apply(input, self.weight, self.bias, self)
            return output
        assert self.running_mean is not None and self.running_var is not None  # noqa: PT018
        assert self.momentum is not None
        values = input.float()
        local_variance, local_mean = torch.var_mean(values, dim=(0, 2, 3), correction=0)
        # Every rank has as many values, so means of means are exact. Squares need the precision.
        moments = torch.stack([local_mean.double(), local_variance + local_mean.double() ** 2])
        mean, mean_square = _MeanOverRanks.apply(moments)
        mean, variance = mean.float(), (mean_square - mean**2).float()
        count = values[:, 0].numel() * dist.get_world_size()
        with torch.no_grad():
            self.running_mean.lerp_(mean, self.momentum)
            self.running_var.lerp_(variance * count / (count - 1), self.momentum)
        scale = self.weight * (variance + self.eps).rsqrt()
        shift = self.bias - mean * scale
        return torch.addcmul(shift[:, None, None], values, scale[:, None, None]).to(input.dtype)


class _SharedBatchNormOnGpu(torch.autograd.Function):
    """Runs `SyncBatchNorm`'s kernels, without that module's host sync to find empty ranks."""

    @staticmethod
    def forward(
        ctx: Any, maps: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, norm: Any
    ) -> torch.Tensor:
        if not maps.is_contiguous(memory_format=torch.channels_last):
            maps = maps.contiguous()
        world_size = dist.get_world_size()
        local = torch.stack(torch.batch_norm_stats(maps, norm.eps))
        gathered = local.new_empty(world_size, *local.shape)
        dist.all_gather_into_tensor(gathered.flatten(0, 1), local)
        means, inverse_stds = gathered.transpose(0, 1).contiguous()
        counts = local.new_full((world_size,), maps.numel() // maps.shape[1])
        mean, inverse_std = torch.batch_norm_gather_stats_with_counts(
            maps,
            means,
            inverse_stds,
            norm.running_mean,
            norm.running_var,
            norm.momentum,
            norm.eps,
            counts,
        )
        ctx.save_for_backward(maps, mean, inverse_std, weight, counts.int())
        return torch.batch_norm_elemt(maps, weight, bias, mean, inverse_std, norm.eps)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        maps, mean, inverse_std, weight, counts = ctx.saved_tensors
        if not gradient.is_contiguous(memory_format=torch.channels_last):
            gradient = gradient.contiguous()
        inputs = gradient, maps, mean, inverse_std, weight
        sum_dy, sum_dy_xmu, to_weight, to_bias = torch.batch_norm_backward_reduce(
            *inputs, input_g=True, weight_g=True, bias_g=True
        )
        sums = torch.stack([sum_dy, sum_dy_xmu])
        dist.all_reduce(sums)
        to_maps = torch.batch_norm_backward_elemt(*inputs, sums[0], sums[1], counts)
        return to_maps, to_weight, to_bias, None


class _MeanOverRanks(torch.autograd.Function):
    """Averages a tensor over the ranks, and its gradient too."""

    @staticmethod
    def forward(ctx: Any, values: torch.Tensor) -> torch.Tensor:
        return _mean_over_ranks(values)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return _mean_over_ranks(gradient)


def _mean_over_ranks(values: torch.Tensor) -> torch.Tensor:
    share = (values / dist.get_world_size()).contiguous()
    dist.all_reduce(share)
    return share
