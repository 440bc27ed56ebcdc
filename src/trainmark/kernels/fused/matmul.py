"""Matmuls of tall matrices, with epilogues that save further passes over memory."""

import torch
import triton
import triton.language as tl

from trainmark.kernels.fused.tiles import (
    Pointer,
    Tile,
    Value,
    blocks,
    fastest_tile,
    multiprocessors,
    variant_of,
)

_SHALLOW = (Tile(64, 128, 64, warps=4, stages=2),)
# With some epilogues, and on some GPUs, only one of the largest fits a multiprocessor. All have
# one depth, so that they sum in the same order.
_DEEP = (Tile(128, 128, 64, warps=8), Tile(128, 64, 64, warps=8), *_SHALLOW)
_CROSS = Tile(128, 128, 64, warps=8)
# Uncapped, it takes a few more, and only one program fits a multiprocessor.
_CROSS_REGISTERS, _CROSS_PROGRAMS = 128, 2
_SHALLOW_UP_TO = 128
_SMALLEST_SIDE = 64


@triton.jit
def _accumulate(
    total: Value,
    left: Pointer,
    right: Pointer,
    row: Value,
    column: Value,
    rows: Value,
    columns: Value,
    depth: Value,
    depth_stride: Value,
    column_stride: Value,
    DEPTH: tl.constexpr,
) -> Value:
    inner = tl.arange(0, DEPTH)
    left += row * depth + inner[None, :]
    right += inner[:, None] * depth_stride + column * column_stride
    for done in range(0, depth, DEPTH):
        remains = inner < depth - done
        left_tile = tl.load(left, (row < rows) & remains[None, :], other=0)
        right_tile = tl.load(right, remains[:, None] & (column < columns), other=0)
        total = tl.dot(left_tile, right_tile, total)
        left += DEPTH
        right += DEPTH * depth_stride
    return total


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    out: Pointer,
    left: Pointer,
    right: Pointer,
    square_left: Pointer,
    square: Pointer,
    bias: Pointer,
    residual: Pointer,
    gate: Pointer,
    rows: Value,
    columns: Value,
    depth: Value,
    depth_stride: Value,
    column_stride: Value,
    RELU: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    # Neighbouring programs share their rows of `left`, which so stay in the cache.
    across = tl.cdiv(columns, COLUMNS)
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    total = _accumulate(
        total, left, right, row, column, rows, columns, depth, depth_stride, column_stride, DEPTH
    )
    if square is not None:
        total = _accumulate(
            total, square_left, square, row, column, rows, columns, columns, columns, 1, DEPTH
        )
    place, inside = row * columns + column, (row < rows) & (column < columns)
    if bias is not None:
        total += tl.load(bias + column, column < columns)
    if residual is not None:
        total += tl.load(residual + place, inside)
    if RELU:
        total = tl.where(total < 0, 0, total)  # unlike `maximum`, this passes NaN on
    if gate is not None:
        total = tl.where(tl.load(gate + place, inside) > 0, total, 0)
    tl.store(out + place, total, inside)


def multiply(
    left: torch.Tensor,
    right: torch.Tensor,
    *,
    plus_matmul: tuple[torch.Tensor, torch.Tensor] | None = None,
    bias: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    relu: bool = False,
    gate: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return `left @ right` plus the other terms, and zero wherever `gate` is not positive.

    All but `right` must be contiguous. The second operand of `plus_matmul` is square.
    """
    (rows, depth), columns = left.shape, right.shape[1]
    out = left.new_empty(rows, columns)
    square_left, square = plus_matmul or (None, None)
    tensors = out, left, right, square_left, square, bias, residual, gate
    sizes = columns, depth, *right.stride(), relu

    def launch(tile: Tile) -> None:
        tile = tile._replace(columns=_fitted(tile.columns, columns))
        programs = blocks(rows, tile.rows) * blocks(columns, tile.columns)
        _multiply[(programs,)](*tensors, rows, *sizes, **tile.launch)

    tiles = _SHALLOW if depth <= _SHALLOW_UP_TO else _DEEP
    # The key leaves out the rows, which change from step to step in Mask R-CNN.
    launch(fastest_tile((variant_of(*tensors), sizes), tiles, launch, left.device))
    return out


@triton.jit(do_not_specialize=["count", "share"])
def _cross(
    parts: Pointer,
    left: Pointer,
    right: Pointer,
    count: Value,
    share: Value,
    rows: Value,
    columns: Value,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    first = tl.program_id(2).to(tl.int64) * share
    length = tl.minimum(share, count - first).to(tl.int32)
    inner = tl.arange(0, DEPTH)
    left += (first + inner[None, :]) * rows + row[:, None]
    right += (first + inner[:, None]) * columns + column[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    # The matrix unit adds up faster than the ordinary ones, and 16 is its narrowest matmul.
    ones = tl.full((DEPTH, 16), 1, tl.float32).to(left.dtype.element_ty)
    sums = tl.zeros((ROWS, 16), tl.float32)
    for done in range(0, length, DEPTH):
        remains = inner < length - done
        left_tile = tl.load(left, remains[None, :] & (row < rows)[:, None], other=0)
        right_tile = tl.load(right, remains[:, None] & (column < columns)[None, :], other=0)
        total = tl.dot(left_tile, right_tile, total)
        sums = tl.dot(left_tile, ones, sums)
        left += DEPTH * rows
        right += DEPTH * columns
    parts += tl.program_id(2) * rows * (columns + 1)
    inside = (row < rows)[:, None] & (column < columns)[None, :]
    tl.store(parts + row[:, None] * columns + column[None, :], total, inside)
    if tl.program_id(0) == 0:
        tl.store(parts + rows * columns + row, tl.sum(sums, 1) / 16, row < rows)


def cross(left: torch.Tensor, right: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `left.T @ right` and the sum of each column of `left`, in 32 bits."""
    (count, rows), columns = left.shape, right.shape[1]
    tile = _CROSS._replace(
        rows=_fitted(_CROSS.rows, rows), columns=_fitted(_CROSS.columns, columns)
    )
    tile = tile._replace(warps=min(tile.warps, tile.rows // 16))
    across, down = blocks(columns, tile.columns), blocks(rows, tile.rows)
    splits = max(1, _CROSS_PROGRAMS * multiprocessors(left.device) // (across * down))
    share = blocks(count, splits * tile.depth) * tile.depth
    parts = left.new_empty(blocks(count, share), rows * (columns + 1), dtype=torch.float32)
    _cross[(across, down, len(parts))](
        parts, left, right, count, share, rows, columns, maxnreg=_CROSS_REGISTERS, **tile.launch
    )
    crossed, sums = parts.sum(dim=0).split([rows * columns, rows])
    return crossed.view(rows, columns), sums


def matmul_to_fp32(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Return `left @ right` from cuBLAS in the 32 bits in which it was accumulated."""
    if not left.is_cuda:
        return left.float() @ right.float()  # beside Triton's interpreter
    return torch.mm(left, right, out_dtype=torch.float32)


def _fitted(side: int, size: int) -> int:
    return _SMALLEST_SIDE if size <= _SMALLEST_SIDE else side
