"""Bias, dropout, the residual and layer norm in one pass, over tokens x width."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import nn

from trainmark.benchmarks.bert.tuned.dropout import are_kept
from trainmark.kernels.dropout import Draw
from trainmark.kernels.fused.tiles import Pointer, Tile, Value, blocks, resident_programs

# Their columns are set to cover a whole token.
_FORWARD = Tile(4, 0)
_BACKWARD = Tile(2, 0)


class Normalised(NamedTuple):
    """What the backward pass needs from the forward pass."""

    #: The values before the layer norm's weight and bias.
    values: torch.Tensor
    inverse_deviations: torch.Tensor
    dropout: Draw


@triton.jit(do_not_specialize=["rows"])
def _add_norm(
    out: Pointer,
    inverses: Pointer,
    values: Pointer,
    bias: Pointer,
    residual: Pointer,
    norm_weight: Pointer,
    norm_bias: Pointer,
    epsilon: Value,
    seed: Pointer,
    threshold: Value,
    kept_scale: Value,
    rows: Value,
    columns: Value,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    is_column = column < columns
    place, inside = row * columns + column, (row < rows) & is_column
    value = tl.load(values + place, inside, other=0) + tl.load(bias + column, is_column, other=0)
    if seed is not None:
        kept = are_kept(seed, threshold, 0, row, 0, COLUMNS)
        value = tl.where(kept, value * kept_scale, 0)
    value += tl.load(residual + place, inside, other=0)
    centred = tl.where(is_column, value - tl.sum(value, 1, keep_dims=True) / columns, 0)
    inverse = tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) / columns + epsilon)
    normalised = centred * inverse
    tl.store(inverses + row, inverse, row < rows)
    tl.store(values + place, normalised, inside)
    scaled = normalised * tl.load(norm_weight + column, is_column)
    tl.store(out + place, scaled + tl.load(norm_bias + column, is_column), inside)


@triton.jit(do_not_specialize=["rows"])
def _add_norm_backward(
    to_values: Pointer,
    to_residual: Pointer,
    parts: Pointer,
    gradients: Pointer,
    more_gradients: Pointer,
    norm_weight: Pointer,
    values: Pointer,
    inverses: Pointer,
    seed: Pointer,
    threshold: Value,
    kept_scale: Value,
    rows: Value,
    columns: Value,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.arange(0, COLUMNS)[None, :]
    is_column = column < columns
    weight = tl.load(norm_weight + column, is_column, other=0)
    to_bias = tl.zeros((ROWS, COLUMNS), tl.float32)
    to_norm_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
    to_norm_bias = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first_row in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = (first_row + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        place, inside = row * columns + column, (row < rows) & is_column
        normalised = tl.load(values + place, inside, other=0).to(tl.float32)
        inverse = tl.load(inverses + row, row < rows, other=0)
        gradient = tl.load(gradients + place, inside, other=0).to(tl.float32)
        if more_gradients is not None:
            gradient += tl.load(more_gradients + place, inside, other=0)
        to_norm_weight += gradient * normalised
        to_norm_bias += gradient
        gradient *= weight
        offset = tl.sum(gradient, 1, keep_dims=True) / columns
        slope = tl.sum(gradient * normalised, 1, keep_dims=True) / columns
        gradient = (gradient - offset - normalised * slope) * inverse
        tl.store(to_residual + place, gradient, inside)
        if seed is not None:
            kept = are_kept(seed, threshold, 0, row, 0, COLUMNS)
            gradient = tl.where(kept, gradient * kept_scale, 0)
        tl.store(to_values + place, gradient, inside)
        to_bias += gradient
    parts += tl.program_id(0) * 3 * columns + column
    tl.store(parts, tl.sum(to_bias, 0, keep_dims=True), is_column)
    tl.store(parts + columns, tl.sum(to_norm_weight, 0, keep_dims=True), is_column)
    tl.store(parts + 2 * columns, tl.sum(to_norm_bias, 0, keep_dims=True), is_column)


def add_norm(
    values: torch.Tensor,
    bias: torch.Tensor,
    dropout_rate: float,
    residual: torch.Tensor,
    norm: nn.LayerNorm,
) -> tuple[torch.Tensor, Normalised]:
    """Return `norm(dropout(values + bias) + residual)`, and overwrite `values`."""
    rows, columns = values.shape
    dropout = Draw.of(dropout_rate, values.device)
    out, inverses = torch.empty_like(values), values.new_empty(rows, dtype=torch.float32)
    inputs = values, bias, residual, norm.weight, norm.bias, norm.eps
    _add_norm[(blocks(rows, _FORWARD.rows),)](
        out, inverses, *inputs, *dropout, rows, columns, **_covering(_FORWARD, columns)
    )
    return out, Normalised(values, inverses, dropout)


def add_norm_backward(
    gradients: torch.Tensor,
    more_gradients: torch.Tensor | None,
    norm: nn.LayerNorm,
    saved: Normalised,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the gradients of the values, the residual, and (bias, norm.weight, norm.bias)."""
    rows, columns = gradients.shape
    to_values, to_residual = torch.empty_like(gradients), torch.empty_like(gradients)
    inputs = gradients, more_gradients, norm.weight, saved.values, saved.inverse_deviations
    rest = (*inputs, *saved.dropout, rows, columns)
    tile = _covering(_BACKWARD, columns)
    # Each program loops over rows, so any beyond those that fit at once would run as a thin wave.
    programs = resident_programs(
        _add_norm_backward, to_values, to_residual, torch.float32, *rest, **tile
    )
    parts = gradients.new_empty(programs, 3, columns, dtype=torch.float32)
    _add_norm_backward[(programs,)](to_values, to_residual, parts, *rest, **tile)
    return to_values, to_residual, parts.sum(dim=0)


def _covering(tile: Tile, columns: int) -> dict[str, int]:
    return tile._replace(columns=1 << (columns - 1).bit_length()).launch
