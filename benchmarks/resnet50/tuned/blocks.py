"""The fused stem and bottleneck. ResNet-50 is bound by memory traffic, so they save passes."""

from typing import Any

import torch
from torch.nn import functional

from trainmark import KernelContext
from trainmark.benchmarks.resnet50.tuned.batch_norm import norm_relu
from trainmark.benchmarks.resnet50.tuned.pooled_norm import norm_relu_pool
from trainmark.benchmarks.resnet50.tuned.projected_norm import project_norm
from trainmark.kernels.fused.matmul import matmul_to_fp32, multiply
from trainmark.kernels.fused.tiles import as_maps, as_rows


def _convolve(convolution: Any, maps: torch.Tensor) -> torch.Tensor:
    weight = convolution.weight.to(maps.dtype)
    return functional.conv2d(maps, weight, None, convolution.stride, convolution.padding)


def stem(
    context: KernelContext, convolution: Any, norm: Any, pool: Any, images: torch.Tensor
) -> torch.Tensor:
    return norm_relu_pool(_convolve(convolution, images.to(context.dtype)), norm)


class _Fork(torch.autograd.Function):
    """A block's first convolution, and the pixels that its shortcut takes.

    Going backward, one matmul joins the two gradients and undoes the ReLU that made the input.
    """

    @staticmethod
    def forward(
        ctx: Any, maps: torch.Tensor, weights: torch.Tensor, stride: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        rows, rounded = as_rows(maps), weights.to(maps.dtype)
        shortcut = as_rows(maps[:, :, ::stride, ::stride])
        ctx.save_for_backward(rows, rounded, shortcut)
        ctx.shape, ctx.stride = maps.shape, stride
        return rows @ rounded.T, shortcut

    @staticmethod
    def backward(
        ctx: Any, gradients: torch.Tensor, from_shortcut: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, None]:
        (rows, rounded, shortcut), stride = ctx.saved_tensors, ctx.stride
        residual = from_shortcut.contiguous() if stride == 1 else None
        to_maps = as_maps(multiply(gradients, rounded, residual=residual, gate=rows), ctx.shape)
        if stride > 1:
            taken = to_maps[:, :, ::stride, ::stride]
            gated = torch.ops.aten.threshold_backward(from_shortcut, shortcut, 0)
            taken += as_maps(gated, taken.shape)
        return to_maps, matmul_to_fp32(gradients.T, rows), None


def bottleneck(context: KernelContext, block: Any, maps: torch.Tensor) -> torch.Tensor:
    """Run a block on the output of a ReLU. Another fused block or a ReLU must follow."""
    rows, shortcut = _Fork.apply(maps.to(context.dtype), as_rows(block.conv1.weight), block.stride)
    middle = _convolve(block.conv2, as_maps(norm_relu(rows, block.bn1), maps.shape))
    if block.downsample is not None:
        shortcut = project_norm(shortcut, *block.downsample)
    rows = project_norm(norm_relu(as_rows(middle), block.bn2), block.conv3, block.bn3, shortcut)
    return as_maps(rows, middle.shape)
