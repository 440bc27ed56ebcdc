"""The three matmuls of a linear layer through cuBLAS, in 16 bits or in fp8.

One kernel prepares their operands. It applies GELU on the way, and rounds to fp8 if asked to.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
import triton
import triton.language as tl

from trainmark.kernels.fp8 import DelayedScales, Quantized, scaled_matmul
from trainmark.kernels.fused.matmul import matmul_to_fp32
from trainmark.kernels.fused.tiles import Pointer, Tile, Value, blocks

_TO_16_BITS = Tile(32, 128)
_TO_8_BITS = Tile(64, 64)


class Gelu(NamedTuple):
    """A bias and a GELU to apply to values while they are prepared."""

    bias: torch.Tensor
    is_tanh: bool
    #: The gradients of GELU's output. If they are given, the result is the gradient of its input.
    gradients: torch.Tensor | None = None


class Rounding(NamedTuple):
    """How to round values to fp8: as `values / scale`, with their largest magnitude in `amax`."""

    dtype: torch.dtype
    scale: torch.Tensor
    amax: torch.Tensor


class Operand(NamedTuple):
    """One operand of a matmul, with what was computed from it on the way."""

    values: torch.Tensor
    #: An fp8 matmul needs a contiguous inner dimension, so this copy is kept, padded with zeros.
    transposed: torch.Tensor | None = None
    scale: torch.Tensor | None = None
    column_sums: torch.Tensor | None = None

    def for_weights(self) -> "Operand":
        """Return only what the weights' gradient needs, so that the rest can be freed."""
        if self.transposed is None:
            return Operand(self.values.detach())
        return Operand(self.values.new_empty(0), self.transposed, self.scale)


@triton.jit
def _gelu_and_slope(value: Value, IS_TANH: tl.constexpr) -> Value:
    square = value * value
    if IS_TANH:
        # (1 + tanh(u)) / 2 is sigmoid(2u), and 1.5958 is twice the root of 2 / pi.
        share = tl.sigmoid(1.5957691216057308 * value * (1 + 0.044715 * square))
        density = share * (1 - share) * 1.5957691216057308 * (1 + 3 * 0.044715 * square)
    else:
        share = 0.5 + 0.5 * tl.erf(value * 0.7071067811865476)
        density = 0.3989422804014327 * tl.exp(-0.5 * square)
    return value * share, share + value * density


@triton.jit(do_not_specialize=["rows", "row_blocks"], do_not_specialize_on_alignment=["amax"])
def _prepare(
    out: Pointer,
    transposed: Pointer,
    parts: Pointer,
    values: Pointer,
    bias: Pointer,
    gradients: Pointer,
    scale: Pointer,
    amax: Pointer,
    rows: Value,
    row_blocks: Value,
    columns: Value,
    IS_TANH: tl.constexpr,
    LARGEST: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_column = column < columns
    place, inside = row * columns + column, (row < rows) & is_column
    value = tl.load(values + place, inside, other=0).to(tl.float32)
    if bias is not None:
        value, slope = _gelu_and_slope(value + tl.load(bias + column, is_column), IS_TANH)
        if gradients is not None:
            value = slope * tl.load(gradients + place, inside, other=0)
        value = tl.where(inside, value, 0)
    if parts is not None:
        sums = tl.sum(value, 0, keep_dims=True)
        tl.store(parts + tl.program_id(1) * columns + column, sums, is_column)
    if scale is not None:
        tl.atomic_max(amax, tl.max(tl.abs(value)), sem="relaxed")
        value *= 1 / tl.load(scale)
        value = tl.clamp(value, -LARGEST, LARGEST, propagate_nan=tl.PropagateNan.ALL)
        value = value.to(out.dtype.element_ty)
        tl.store(transposed + column.to(tl.int64) * (row_blocks * ROWS) + row, value, is_column)
    tl.store(out + place, value, inside)


def prepare(
    values: torch.Tensor,
    gelu: Gelu | None = None,
    rounding: Rounding | None = None,
    with_sums: bool = False,
) -> Operand:
    """Make an operand of `values` in one pass, and sum its columns if `with_sums`."""
    rows, columns = values.shape
    tile = _TO_8_BITS if rounding else _TO_16_BITS
    down = blocks(rows, tile.rows)
    dtype, scale, amax = rounding or (values.dtype, None, None)
    bias, is_tanh, gradients = gelu or (None, False, None)
    out = torch.empty_like(values, dtype=dtype)
    transposed = out.new_empty(columns, down * tile.rows) if rounding else None
    parts = values.new_empty(down, columns, dtype=torch.float32) if with_sums else None
    _prepare[(blocks(columns, tile.columns), down)](
        out,
        transposed,
        parts,
        values,
        bias,
        gradients,
        scale,
        amax,
        rows,
        down,
        columns,
        IS_TANH=is_tanh,
        LARGEST=torch.finfo(dtype).max if rounding else 0,
        **tile.launch,
    )
    return Operand(out, transposed, scale, None if parts is None else parts.sum(dim=0))


class Linears(Protocol):
    """The linear layers of one block during one pass, each known by its number."""

    def inputs(self, number: int, values: torch.Tensor, gelu: Gelu | None = None) -> Operand:
        """Prepare a layer's inputs."""

    def gradients(
        self, number: int, values: torch.Tensor, gelu: Gelu | None = None, with_sums: bool = False
    ) -> Operand:
        """Prepare the gradients of a layer's outputs."""

    def forward(
        self, number: int, inputs: Operand, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Return a layer's outputs."""

    def to_inputs(
        self, number: int, gradients: Operand, add_to: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Return the gradients of a layer's inputs, added in place to `add_to` if it is given."""

    def to_weights(self, gradients: Operand, inputs: Operand) -> torch.Tensor:
        """Return the gradients of a layer's weights, in 32 bits."""


class Linears16:
    """A block's linear layers in 16 bits."""

    def __init__(self, weights: Sequence[Sequence[torch.Tensor]], dtype: torch.dtype) -> None:
        """The weights of one layer may come in equal parts, which are stacked."""
        self._weights = [
            parts[0].new_empty(len(parts) * len(parts[0]), parts[0].shape[1], dtype=dtype)
            for parts in weights
        ]
        pairs = zip(self._weights, weights, strict=True)
        places = [place for whole, parts in pairs for place in whole.chunk(len(parts))]
        torch._foreach_copy_(places, [part.detach() for parts in weights for part in parts])

    def inputs(self, number: int, values: torch.Tensor, gelu: Gelu | None = None) -> Operand:
        return prepare(values, gelu) if gelu else Operand(values)

    def gradients(
        self, number: int, values: torch.Tensor, gelu: Gelu | None = None, with_sums: bool = False
    ) -> Operand:
        if gelu:
            return prepare(values, gelu, with_sums=with_sums)
        sums = values.sum(dim=0, dtype=torch.float32) if with_sums else None
        return Operand(values, column_sums=sums)

    def forward(
        self, number: int, inputs: Operand, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        return torch.nn.functional.linear(inputs.values, self._weights[number], bias)

    def to_inputs(
        self, number: int, gradients: Operand, add_to: torch.Tensor | None = None
    ) -> torch.Tensor:
        if add_to is None:
            return gradients.values @ self._weights[number]
        return add_to.addmm_(gradients.values, self._weights[number])

    def to_weights(self, gradients: Operand, inputs: Operand) -> torch.Tensor:
        return matmul_to_fp32(gradients.values.T, inputs.values)


class LinearsFp8:
    """A block's linear layers in fp8, with each tensor rounded in the pass that makes it."""

    def __init__(
        self, weights: Sequence[Sequence[torch.Tensor]], dtype: torch.dtype, history: DelayedScales
    ) -> None:
        """`history` numbers all layers' weights first, then their inputs, then their gradients."""
        self._dtype, self._history, self._layers = dtype, history, len(weights)
        self._scales = list(history.scales().unbind())
        history.decay()
        self._amax = history.amax.unbind()
        self._weights = [
            self._round(number, _stacked(parts)) for number, parts in enumerate(weights)
        ]

    def _round(
        self, tensor: int, values: torch.Tensor, gelu: Gelu | None = None, with_sums: bool = False
    ) -> Operand:
        history = self._history
        rounding = Rounding(history.dtypes[tensor], self._scales[tensor], self._amax[tensor])
        if tensor not in history.measured:
            # With no earlier step to go by, one pass is made just to find the range.
            prepare(values, gelu, rounding, with_sums)
            history.measured.add(tensor)
            rounding = rounding._replace(scale=history.scales()[tensor])
        return prepare(values, gelu, rounding, with_sums)

    def inputs(self, number: int, values: torch.Tensor, gelu: Gelu | None = None) -> Operand:
        return self._round(self._layers + number, values, gelu)

    def gradients(
        self, number: int, values: torch.Tensor, gelu: Gelu | None = None, with_sums: bool = False
    ) -> Operand:
        return self._round(2 * self._layers + number, values, gelu, with_sums)

    def forward(
        self, number: int, inputs: Operand, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        return scaled_matmul(_upright(inputs), _upright(self._weights[number]), self._dtype, bias)

    def to_inputs(
        self, number: int, gradients: Operand, add_to: torch.Tensor | None = None
    ) -> torch.Tensor:
        weights, scale = _transposed(self._weights[number])
        unpadded = Quantized(weights[:, : gradients.values.shape[1]], scale)
        to_inputs = scaled_matmul(_upright(gradients), unpadded, self._dtype)
        return to_inputs if add_to is None else add_to.add_(to_inputs)

    def to_weights(self, gradients: Operand, inputs: Operand) -> torch.Tensor:
        return scaled_matmul(_transposed(gradients), _transposed(inputs), torch.float32)


def _stacked(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.cat([part.detach() for part in parts]) if len(parts) > 1 else parts[0]


def _upright(operand: Operand) -> Quantized:
    assert operand.scale is not None
    return Quantized(operand.values, operand.scale)


def _transposed(operand: Operand) -> Quantized:
    assert operand.transposed is not None
    assert operand.scale is not None
    return Quantized(operand.transposed, operand.scale)
