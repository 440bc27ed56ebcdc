"""Batch norm, ReLU and a 3 x 3 max-pool of stride 2, with no full-size map between them."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import nn

from trainmark.benchmarks.resnet50.tuned.batch_norm import (
    gather_statistics,
    input_gradient,
    load_statistics,
    sum_columns,
)
from trainmark.kernels.fused.tiles import Pointer, Tile, Value, as_maps, as_rows, blocks

_TILE = Tile(16, 64)


@triton.jit
def _locate(
    rows: Value, height: Value, width: Value, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> Value:
    """Return this program's pooled pixels, where each lies, and its channels."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    pooled_height, pooled_width = (height + 1) // 2, (width + 1) // 2
    image = (row // (pooled_width * pooled_height)).to(tl.int64)
    y, x = row // pooled_width % pooled_height, row % pooled_width
    return row.to(tl.int64), column, image, y, x


@triton.jit(do_not_specialize=["rows"])
def _pool(
    out: Pointer,
    winners: Pointer,
    corners: Pointer,
    values: Pointer,
    statistics: Pointer,
    rows: Value,
    columns: Value,
    height: Value,
    width: Value,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, image, y, x = _locate(rows, height, width, ROWS, COLUMNS)
    inside = (row < rows) & (column < columns)
    _, _, scale, shift = load_statistics(statistics, column, columns)
    best = tl.full((ROWS, COLUMNS), -float("inf"), tl.float32)
    winner = tl.zeros((ROWS, COLUMNS), tl.float32)
    corner = tl.zeros((ROWS, COLUMNS), tl.int32)
    for cell in tl.static_range(9):
        input_y, input_x = 2 * y - 1 + cell // 3, 2 * x - 1 + cell % 3
        exists = inside & (input_y >= 0) & (input_y < height) & (input_x >= 0) & (input_x < width)
        place = ((image * height + input_y) * width + input_x) * columns + column
        value = tl.load(values + place, exists, other=0).to(tl.float32)
        wins = exists & (value * scale > best)
        best = tl.where(wins, value * scale, best)
        winner = tl.where(wins, value, winner)
        corner = tl.where(wins, cell, corner)
    normalised = winner * scale + shift
    tl.store(out + row * columns + column, tl.where(normalised < 0, 0, normalised), inside)
    tl.store(winners + row * columns + column, winner, inside)
    tl.store(corners + row * columns + column, corner, inside)


@triton.jit(do_not_specialize=["rows", "count"])
def _unpool(
    out: Pointer,
    values: Pointer,
    gradients: Pointer,
    corners: Pointer,
    statistics: Pointer,
    sums: Pointer,
    rows: Value,
    count: Value,
    columns: Value,
    height: Value,
    width: Value,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Compute the gradients of the 2 x 2 input pixels from the centre of each pooling window."""
    row, column, image, y, x = _locate(rows, height, width, ROWS, COLUMNS)
    inside = (row < rows) & (column < columns)
    pooled_height, pooled_width = (height + 1) // 2, (width + 1) // 2
    for pixel in tl.static_range(4):
        gradient = tl.zeros((ROWS, COLUMNS), tl.float32)
        # A pixel in an odd row or column also lies in the next window that way.
        for down in tl.static_range(1 + pixel // 2):
            for right in tl.static_range(1 + pixel % 2):
                has_window = inside & (y + down < pooled_height) & (x + right < pooled_width)
                window = (row + down * pooled_width + right) * columns + column
                cell = 3 * (1 + pixel // 2 - 2 * down) + 1 + pixel % 2 - 2 * right
                has_won = tl.load(corners + window, has_window, other=-1) == cell
                gradient += tl.where(has_won, tl.load(gradients + window, has_window), 0)
        input_y, input_x = 2 * y + pixel // 2, 2 * x + pixel % 2
        exists = inside & (input_y < height) & (input_x < width)
        place = ((image * height + input_y) * width + input_x) * columns + column
        value = tl.load(values + place, exists).to(tl.float32)
        result = input_gradient(gradient, value, statistics, sums, column, columns, count)
        tl.store(out + place, result, exists)


class _NormReluPool(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, maps: torch.Tensor, norm: nn.BatchNorm2d, *weights: torch.Tensor
    ) -> torch.Tensor:
        values, (images, columns, height, width) = as_rows(maps), maps.shape
        statistics = gather_statistics(values, norm)
        pooled = torch.Size([images, columns, (height + 1) // 2, (width + 1) // 2])
        out = values.new_empty(pooled.numel() // columns, columns)
        winners, corners = torch.empty_like(out), torch.empty_like(out, dtype=torch.int8)
        _pool[_grid(out)](
            out, winners, corners, values, statistics, *out.shape, height, width, **_TILE.launch
        )
        ctx.save_for_backward(values, winners, corners, statistics)
        ctx.shape = maps.shape
        return as_maps(out, pooled)

    @staticmethod
    def backward(ctx: Any, gradient_maps: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        values, winners, corners, statistics = ctx.saved_tensors
        gradients, out = as_rows(gradient_maps), torch.empty_like(values)
        # Only the winners have a gradient, so the batch norm's sums need no other pixel.
        sums = sum_columns(winners, gradients, statistics).sum(dim=0)
        sizes = len(winners), *values.shape, *ctx.shape[2:]
        _unpool[_grid(winners)](
            out, values, gradients, corners, statistics, sums, *sizes, **_TILE.launch
        )
        return as_maps(out, ctx.shape), None, sums[1], sums[0]


def _grid(pooled: torch.Tensor) -> tuple[int, int]:
    return blocks(len(pooled), _TILE.rows), blocks(pooled.shape[1], _TILE.columns)


def norm_relu_pool(maps: torch.Tensor, norm: nn.BatchNorm2d) -> torch.Tensor:
    out: torch.Tensor = _NormReluPool.apply(maps, norm, norm.weight, norm.bias)
    return out
