"""A 1 x 1 convolution and its batch norm as one matmul, in training.

The convolution is linear, so its output's statistics follow from the input's mean m and
covariance S: a channel with weights w has mean w.m and variance w.S.w. The batch norm can then be
folded into the weights, and its input is never stored. The gradients follow in the same way. In a
bottleneck the input is a quarter as wide as the output, which is where the gain comes from.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import nn

from trainmark.benchmarks.resnet50.tuned.batch_norm import track, tracked_by
from trainmark.kernels.fused.matmul import cross, multiply
from trainmark.kernels.fused.tiles import Pointer, Value, as_rows

_BLOCK = 1024


@triton.jit(do_not_specialize=["count"])
def _fold(
    folded: Pointer,
    shifts: Pointer,
    inverses: Pointer,
    weights: Pointer,
    spread: Pointer,
    input_mean: Pointer,
    norm_weight: Pointer,
    norm_bias: Pointer,
    running_mean: Pointer,
    running_variance: Pointer,
    batches: Pointer,
    momentum: Value,
    epsilon: Value,
    count: Value,
    depth: Value,
    BLOCK: tl.constexpr,
) -> None:
    """Fold one channel's batch norm into its weights. `spread` is weights times covariance."""
    channel, inner = tl.program_id(0), tl.arange(0, BLOCK)
    place, inside = channel * depth + inner, inner < depth
    weight = tl.load(weights + place, inside, other=0)
    means = tl.load(input_mean + inner, inside, other=0)
    variance = tl.maximum(tl.sum(weight * tl.load(spread + place, inside, other=0)), 0)
    inverse = tl.rsqrt(variance + epsilon)
    rounded = (weight * tl.load(norm_weight + channel) * inverse).to(folded.dtype.element_ty)
    tl.store(folded + place, rounded, inside)
    # From the rounded weights, so that the matmul's mean is removed exactly.
    tl.store(shifts + channel, tl.load(norm_bias + channel) - tl.sum(rounded * means))
    tl.store(inverses + channel, inverse)
    mean = tl.sum(weight * means)
    track(running_mean, running_variance, batches, channel, None, mean, variance, count, momentum)


@triton.jit(do_not_specialize=["count"])
def _unfold(
    weight_gradients: Pointer,
    norm_gradients: Pointer,
    pulls: Pointer,
    crossed: Pointer,
    gradient_sums: Pointer,
    weights: Pointer,
    spread: Pointer,
    input_mean: Pointer,
    norm_weight: Pointer,
    inverses: Pointer,
    count: Value,
    depth: Value,
    BLOCK: tl.constexpr,
) -> None:
    """Compute one channel's gradients. `pulls` is what its variance adds to the input's."""
    channel, inner = tl.program_id(0), tl.arange(0, BLOCK)
    place, inside = channel * depth + inner, inner < depth
    weight = tl.load(weights + place, inside, other=0)
    inverse = tl.load(inverses + channel)
    scale = tl.load(norm_weight + channel) * inverse
    centred = tl.load(crossed + place, inside, other=0)
    centred -= tl.load(gradient_sums + channel) * tl.load(input_mean + inner, inside, other=0)
    norm_gradient = inverse * tl.sum(centred * weight)
    through_variance = norm_gradient * inverse * tl.load(spread + place, inside, other=0)
    tl.store(norm_gradients + channel, norm_gradient)
    tl.store(weight_gradients + place, scale * (centred - through_variance), inside)
    tl.store(pulls + place, -scale * inverse * norm_gradient / count * weight, inside)


class _ProjectNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        values: torch.Tensor,
        residual: torch.Tensor | None,
        weights: torch.Tensor,
        norm: nn.BatchNorm2d,
        *norm_weights: torch.Tensor,
    ) -> torch.Tensor:
        count, depth = values.shape
        squares, sums = cross(values, values)
        mean = sums / count
        spread = weights @ squares.addr_(mean, mean, beta=1 / count, alpha=-1)
        folded = torch.empty_like(weights, dtype=values.dtype)
        shifts, inverses = weights.new_empty(len(weights)), weights.new_empty(len(weights))
        inputs = weights, spread, mean, *norm_weights, *tracked_by(norm)
        _fold[(len(weights),)](folded, shifts, inverses, *inputs, count, depth, _block_for(depth))
        ctx.save_for_backward(values, folded, weights, spread, mean, norm.weight, inverses)
        ctx.has_residual = residual is not None
        return multiply(values, folded.T, bias=shifts, residual=residual, relu=ctx.has_residual)

    @staticmethod
    def backward(ctx: Any, gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        values, folded, weights, spread, mean, norm_weight, inverses = ctx.saved_tensors
        (count, depth), gradients = values.shape, gradients.contiguous()
        crossed, sums = cross(gradients, values)
        weight_gradients, pulls = torch.empty_like(weights), torch.empty_like(weights)
        norm_gradients = torch.empty_like(norm_weight)
        outputs = weight_gradients, norm_gradients, pulls
        inputs = crossed, sums, weights, spread, mean, norm_weight, inverses
        _unfold[(len(weights),)](*outputs, *inputs, count, depth, _block_for(depth))
        pull = (weights.T @ pulls).to(values.dtype)
        offset = (mean @ pull.float()).addmv_(folded.float().T, sums, beta=-1, alpha=-1 / count)
        value_gradients = multiply(gradients, folded, plus_matmul=(values, pull), bias=offset)
        residual_gradients = gradients if ctx.has_residual else None
        return value_gradients, residual_gradients, weight_gradients, None, norm_gradients, sums


def _block_for(depth: int) -> int:
    """Return one block size for all usual depths, so that each kernel is compiled once."""
    return max(_BLOCK, 1 << (depth - 1).bit_length())


def project_norm(
    values: torch.Tensor,
    convolution: nn.Conv2d,
    norm: nn.BatchNorm2d,
    residual: torch.Tensor | None = None,
) -> torch.Tensor:
    """Apply a 1 x 1 convolution and batch norm. With a `residual`, add it and apply ReLU.

    The backward pass leaves that ReLU out: whatever reads the output must itself return a zero
    gradient where the output is zero.
    """
    weights = as_rows(convolution.weight)
    out: torch.Tensor = _ProjectNorm.apply(values, residual, weights, norm, norm.weight, norm.bias)
    return out
