"""Batch norm and ReLU in training, over pixels x channels."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import nn

from trainmark.kernels.fused.tiles import Pointer, Tile, Value, blocks, multiprocessors

_SUMMING = Tile(64, 64)
_APPLYING = Tile(64, 64)
_FINISHING = Tile(256, 8)
_PROGRAMS_PER_MULTIPROCESSOR = 4


@triton.jit
def load_statistics(statistics: Pointer, column: Value, columns: Value) -> Value:
    """Load mean and inverse deviation, and the scale and shift that include weight and bias."""
    inside = column < columns
    return (
        tl.load(statistics + column, inside, other=0),
        tl.load(statistics + columns + column, inside, other=0),
        tl.load(statistics + 2 * columns + column, inside, other=0),
        tl.load(statistics + 3 * columns + column, inside, other=0),
    )


@triton.jit
def track(
    running_mean: Pointer,
    running_variance: Pointer,
    batches: Pointer,
    channel: Value,
    inside: Value,
    mean: Value,
    variance: Value,
    count: Value,
    momentum: Value,
) -> None:
    old_mean = tl.load(running_mean + channel, inside)
    old_variance = tl.load(running_variance + channel, inside)
    unbiased = variance * count / tl.maximum(count - 1, 1)
    tl.store(running_mean + channel, old_mean + momentum * (mean - old_mean), inside)
    tl.store(
        running_variance + channel, old_variance + momentum * (unbiased - old_variance), inside
    )
    if tl.program_id(0) == 0:
        tl.atomic_add(batches, 1)


def tracked_by(norm: nn.BatchNorm2d) -> tuple[Any, ...]:
    return norm.running_mean, norm.running_var, norm.num_batches_tracked, norm.momentum, norm.eps


@triton.jit(do_not_specialize=["rows"])
def _sum_columns(
    parts: Pointer,
    values: Pointer,
    gradients: Pointer,
    statistics: Pointer,
    rows: Value,
    columns: Value,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sum values and their squares; or, given gradients, the gradients of bias and weight."""
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    if gradients is not None:
        mean, inverse, scale, shift = load_statistics(statistics, column, columns)
    firsts = tl.zeros((ROWS, COLUMNS), tl.float32)
    seconds = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first_row in range(tl.program_id(1) * ROWS, rows, tl.num_programs(1) * ROWS):
        row = (first_row + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        place, inside = row * columns + column, (row < rows) & (column < columns)
        value = tl.load(values + place, inside, other=0).to(tl.float32)
        if gradients is None:
            firsts += value
            seconds += value * value
        else:
            gradient = tl.load(gradients + place, inside, other=0).to(tl.float32)
            gradient = tl.where(value * scale + shift > 0, gradient, 0)
            firsts += gradient
            seconds += gradient * (value - mean)
    if gradients is not None:
        seconds *= inverse
    parts += tl.program_id(1) * 2 * columns + column
    tl.store(parts, tl.sum(firsts, 0, keep_dims=True), column < columns)
    tl.store(parts + columns, tl.sum(seconds, 0, keep_dims=True), column < columns)


def sum_columns(
    values: torch.Tensor,
    gradients: torch.Tensor | None = None,
    statistics: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return each program's two sums for each column."""
    rows, columns = values.shape
    across = blocks(columns, _SUMMING.columns)
    programs = _PROGRAMS_PER_MULTIPROCESSOR * multiprocessors(values.device)
    down = min(blocks(rows, _SUMMING.rows), max(1, programs // across))
    parts = values.new_empty(down, 2, columns, dtype=torch.float32)
    _sum_columns[(across, down)](
        parts, values, gradients, statistics, rows, columns, **_SUMMING.launch
    )
    return parts


@triton.jit(do_not_specialize=["rows", "count"])
def _finish_statistics(
    statistics: Pointer,
    parts: Pointer,
    weight: Pointer,
    bias: Pointer,
    running_mean: Pointer,
    running_variance: Pointer,
    batches: Pointer,
    momentum: Value,
    epsilon: Value,
    rows: Value,
    columns: Value,
    count: Value,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < columns
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first_row in range(0, rows, ROWS):
        row = first_row + tl.arange(0, ROWS)[:, None]
        place, exists = row * 2 * columns + column[None, :], (row < rows) & inside[None, :]
        sums += tl.load(parts + place, exists, other=0)
        squares += tl.load(parts + columns + place, exists, other=0)
    mean = tl.sum(sums, 0) / count
    variance = tl.maximum(tl.sum(squares, 0) / count - mean * mean, 0)
    inverse = tl.rsqrt(variance + epsilon)
    scale = tl.load(weight + column, inside) * inverse
    shift = tl.load(bias + column, inside) - mean * scale
    tl.store(statistics + column, mean, inside)
    tl.store(statistics + columns + column, inverse, inside)
    tl.store(statistics + 2 * columns + column, scale, inside)
    tl.store(statistics + 3 * columns + column, shift, inside)
    track(running_mean, running_variance, batches, column, inside, mean, variance, count, momentum)


def gather_statistics(values: torch.Tensor, norm: nn.BatchNorm2d) -> torch.Tensor:
    """Compute what `load_statistics` reads, and update the running statistics."""
    parts, (count, columns) = sum_columns(values), values.shape
    statistics = parts.new_empty(4, columns)
    sizes = len(parts), columns, count
    _finish_statistics[(blocks(columns, _FINISHING.columns),)](
        statistics, parts, norm.weight, norm.bias, *tracked_by(norm), *sizes, **_FINISHING.launch
    )
    return statistics


@triton.jit
def input_gradient(
    gradient: Value,
    value: Value,
    statistics: Pointer,
    sums: Pointer,
    column: Value,
    columns: Value,
    count: Value,
) -> Value:
    """Take a gradient back through the ReLU and the batch norm."""
    mean, inverse, scale, shift = load_statistics(statistics, column, columns)
    offset = tl.load(sums + column, column < columns) / count
    slope = tl.load(sums + columns + column, column < columns) * inverse / count
    gradient = tl.where(value * scale + shift > 0, gradient, 0)
    return scale * (gradient - offset - (value - mean) * slope)


@triton.jit(do_not_specialize=["rows"])
def _apply(
    out: Pointer,
    values: Pointer,
    statistics: Pointer,
    gradients: Pointer,
    sums: Pointer,
    rows: Value,
    columns: Value,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Compute the output; or, given its gradients, those of the input."""
    across = tl.cdiv(columns, COLUMNS)
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    place, inside = row * columns + column, (row < rows) & (column < columns)
    value = tl.load(values + place, inside).to(tl.float32)
    if gradients is None:
        _, _, scale, shift = load_statistics(statistics, column, columns)
        normalised = value * scale + shift
        result = tl.where(normalised < 0, 0, normalised)
    else:
        gradient = tl.load(gradients + place, inside).to(tl.float32)
        result = input_gradient(gradient, value, statistics, sums, column, columns, rows)
    tl.store(out + place, result, inside)


def _applied(
    values: torch.Tensor,
    statistics: torch.Tensor,
    gradients: torch.Tensor | None = None,
    sums: torch.Tensor | None = None,
) -> torch.Tensor:
    out, (rows, columns) = torch.empty_like(values), values.shape
    programs = blocks(rows, _APPLYING.rows) * blocks(columns, _APPLYING.columns)
    _apply[(programs,)](out, values, statistics, gradients, sums, rows, columns, **_APPLYING.launch)
    return out


class _NormRelu(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: torch.Tensor, norm: nn.BatchNorm2d, *weights: torch.Tensor
    ) -> torch.Tensor:
        statistics = gather_statistics(values, norm)
        ctx.save_for_backward(values, statistics)
        return _applied(values, statistics)

    @staticmethod
    def backward(ctx: Any, gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (values, statistics), gradients = ctx.saved_tensors, gradients.contiguous()
        sums = sum_columns(values, gradients, statistics).sum(dim=0)
        return _applied(values, statistics, gradients, sums), None, sums[1], sums[0]


def norm_relu(values: torch.Tensor, norm: nn.BatchNorm2d) -> torch.Tensor:
    """Apply batch norm and ReLU to pixels x channels."""
    out: torch.Tensor = _NormRelu.apply(values, norm, norm.weight, norm.bias)
    return out
