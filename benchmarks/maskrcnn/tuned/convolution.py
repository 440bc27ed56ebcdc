"""A convolution whose bias, residual and ReLU take one pass over its output, or none."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch.nn import functional

from trainmark import KernelContext
from trainmark.kernels.fused.matmul import multiply
from trainmark.kernels.fused.tiles import Pointer, Tile, Value, as_maps, as_rows, blocks

_TILE = Tile(64, 64)


@triton.jit(do_not_specialize=["rows"])
def _finish(
    values: Pointer,
    bias: Pointer,
    residual: Pointer,
    rows: Value,
    columns: Value,
    RELU: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    across = tl.cdiv(columns, COLUMNS)
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    place, inside = row * columns + column, (row < rows) & (column < columns)
    value = tl.load(values + place, inside) + tl.load(bias + column, column < columns)
    if residual is not None:
        value += tl.load(residual + place, inside)
    if RELU:
        value = tl.where(value < 0, 0, value)
    tl.store(values + place, value, inside)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        maps: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor,
        residual: torch.Tensor | None,
        scale: torch.Tensor | None,
        stride: int,
        relu: bool,
    ) -> torch.Tensor:
        rounded = torch.empty_like(weight, dtype=maps.dtype)
        if scale is None:
            rounded.copy_(weight)
        else:
            torch.mul(weight, scale, out=rounded)
        padding = weight.shape[2] // 2
        added = None if residual is None else as_rows(residual)
        if padding == 0 and stride == 1:
            shape, right = maps.shape, rounded.flatten(1).T
            rows = multiply(as_rows(maps), right, bias=bias, residual=added, relu=relu)
        else:
            convolved = functional.conv2d(maps, rounded, None, stride, padding)
            shape, rows = convolved.shape, as_rows(convolved)
            programs = blocks(len(rows), _TILE.rows) * blocks(shape[1], _TILE.columns)
            _finish[(programs,)](rows, bias, added, *rows.shape, relu, **_TILE.launch)
        out = as_maps(rows, shape)
        ctx.save_for_backward(maps, rounded, scale, out if relu else None)
        ctx.geometry = [stride] * 2, [padding] * 2, [1, 1], False, [0, 0], 1
        return out

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        maps, rounded, scale, out = ctx.saved_tensors
        needs_maps, needs_weight, needs_bias, needs_residual = ctx.needs_input_grad[:4]
        if out is not None:
            gradient = torch.ops.aten.threshold_backward(gradient, out, 0)
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        to_maps, to_weight, _ = torch.ops.aten.convolution_backward(
            gradient, maps, rounded, None, *ctx.geometry, [needs_maps, needs_weight, False]
        )
        if needs_weight and scale is not None:
            to_weight = to_weight * scale
        to_bias = as_rows(gradient).sum(dim=0, dtype=torch.float32) if needs_bias else None
        return to_maps, to_weight, to_bias, gradient if needs_residual else None, None, None, None


def convolve(
    context: KernelContext,
    maps: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    residual: torch.Tensor | None,
    scale: torch.Tensor | None,
    stride: int,
    relu: bool,
) -> torch.Tensor:
    maps = maps.to(context.dtype)
    residual = None if residual is None else residual.to(context.dtype)
    out: torch.Tensor = _Convolve.apply(maps, weight, bias, residual, scale, stride, relu)
    return out
