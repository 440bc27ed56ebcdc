"""The three products of a linear layer, in 16 bits or in fp8, through cuBLAS."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
import triton
import triton.language as tl

from trainmark.kernels.fused.matmul import matmul_to_fp32
from trainmark.kernels.fused.tiles import Pointer, Tile, Value, blocks

_TO_16_BITS = Tile(32, 128)
_TO_8_BITS = Tile(64, 64)


class Gelu(NamedTuple):
    bias: torch.Tensor
    is_tanh: bool
    #: Of GELU's output. If given, the result is the gradient of its input.
    gradients: torch.Tensor | None = None


class Rounding(NamedTuple):
    """To fp8, as `values / scale`. The largest magnitude met is left in `peak`."""

    dtype: torch.dtype
    scale: torch.Tensor
    peak: torch.Tensor


class Operand(NamedTuple):
    values: torch.Tensor
    #: fp8 products need their depth to be contiguous, so both forms are kept. Padded with zeros.
    transposed: torch.Tensor | None = None
    scale: torch.Tensor | None = None
    column_sums: torch.Tensor | None = None

    def for_weights(self) -> "Operand":
        """Just what the gradient of the weights needs, so that the rest can be freed."""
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


@triton.jit(do_not_specialize=["rows", "row_blocks"], do_not_specialize_on_alignment=["peak"])
def _prepare(
    out: Pointer,
    transposed: Pointer,
    parts: Pointer,
    values: Pointer,
    bias: Pointer,
    gradients: Pointer,
    scale: Pointer,
    peak: Pointer,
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
        tl.atomic_max(peak, tl.max(tl.abs(value)), sem="relaxed")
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
    (rows, columns), tile = values.shape, _TO_8_BITS if rounding else _TO_16_BITS
    down = blocks(rows, tile.rows)
    dtype, scale, peak = rounding or (values.dtype, None, None)
    bias, is_tanh, gradients = gelu or (None, False, None)
    out = torch.empty_like(values, dtype=dtype)
    transposed = out.new_empty(columns, down * tile.rows) if rounding else None
    parts = values.new_empty(down, columns, dtype=torch.float32) if with_sums else None
    _prepare[(blocks(columns, tile.columns), down)](
        *(out, transposed, parts, values, bias, gradients, scale, peak, rows, down, columns),
        *(is_tanh, torch.finfo(dtype).max if rounding else 0),
        **tile.launch,
    )
    return Operand(out, transposed, scale, None if parts is None else parts.sum(dim=0))


# Each scale follows the largest value of recent steps, with room for that to grow.
_FADING = 0.95
_FORWARD_TYPE, _FORWARD_ROOM = torch.float8_e4m3fn, 2
_BACKWARD_TYPE, _BACKWARD_ROOM = torch.float8_e5m2, 16
_SMALLEST_SCALE = 1e-30


class Linears(Protocol):
    """The linear layers of one block during one pass, each known by its number."""

    def inputs(self, number: int, values: torch.Tensor, gelu: Gelu | None = None) -> Operand: ...

    def gradients(
        self, number: int, values: torch.Tensor, gelu: Gelu | None = None, with_sums: bool = False
    ) -> Operand: ...

    def forward(
        self, number: int, inputs: Operand, bias: torch.Tensor | None = None
    ) -> torch.Tensor: ...

    def to_inputs(
        self, number: int, gradients: Operand, add_to: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Overwrites `add_to`."""

    def to_weights(self, gradients: Operand, inputs: Operand) -> torch.Tensor:
        """In 32 bits."""


class Linears16:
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


class History:
    """The largest recent values of a block's weights, inputs and gradients."""

    def __init__(self, layers: int, device: torch.device) -> None:
        self.peaks = torch.zeros(3 * layers, device=device)
        self.steps = torch.full_like(self.peaks, _FORWARD_ROOM / torch.finfo(_FORWARD_TYPE).max)
        self.steps[2 * layers :].fill_(_BACKWARD_ROOM / torch.finfo(_BACKWARD_TYPE).max)
        self.seen: set[int] = set()

    def scales(self) -> torch.Tensor:
        scales = (self.peaks * self.steps).clamp_(min=_SMALLEST_SCALE)
        # cuBLAS wants each on a boundary of 16 bytes.
        return scales[:, None].repeat(1, 4)[:, 0]


class Linears8:
    """Delayed scaling: a tensor is rounded in the pass that makes it, by earlier steps' range."""

    def __init__(
        self, weights: Sequence[Sequence[torch.Tensor]], dtype: torch.dtype, history: History
    ) -> None:
        self._dtype, self._history, self._layers = dtype, history, len(weights)
        self._scales = list(history.scales().unbind())
        self._peaks = history.peaks.mul_(_FADING).unbind()
        self._weights = [
            self._round(number, _FORWARD_TYPE, _stacked(parts), None, False)
            for number, parts in enumerate(weights)
        ]

    def _round(
        self, site: int, dtype: torch.dtype, values: torch.Tensor, gelu: Gelu | None, sums: bool
    ) -> Operand:
        if site not in self._history.seen:
            # With no earlier step to go by, one pass is made just to find the range.
            prepare(values, gelu, Rounding(dtype, self._scales[site], self._peaks[site]), sums)
            self._scales[site] = self._history.scales()[site]
            self._history.seen.add(site)
        return prepare(values, gelu, Rounding(dtype, self._scales[site], self._peaks[site]), sums)

    def inputs(self, number: int, values: torch.Tensor, gelu: Gelu | None = None) -> Operand:
        return self._round(self._layers + number, _FORWARD_TYPE, values, gelu, False)

    def gradients(
        self, number: int, values: torch.Tensor, gelu: Gelu | None = None, with_sums: bool = False
    ) -> Operand:
        return self._round(2 * self._layers + number, _BACKWARD_TYPE, values, gelu, with_sums)

    def forward(
        self, number: int, inputs: Operand, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        weights = self._weights[number]
        return _product(inputs, weights, self._dtype, bias, is_forward=True)

    def to_inputs(
        self, number: int, gradients: Operand, add_to: torch.Tensor | None = None
    ) -> torch.Tensor:
        weights = _turned(self._weights[number])
        unpadded = weights._replace(values=weights.values[:, : gradients.values.shape[1]])
        product = _product(gradients, unpadded, self._dtype)
        return product if add_to is None else add_to.add_(product)

    def to_weights(self, gradients: Operand, inputs: Operand) -> torch.Tensor:
        return _product(_turned(gradients), _turned(inputs), torch.float32)


def _stacked(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.cat([part.detach() for part in parts]) if len(parts) > 1 else parts[0]


def _turned(operand: Operand) -> Operand:
    assert operand.transposed is not None
    return Operand(operand.transposed, scale=operand.scale)


def _product(
    left: Operand,
    right: Operand,
    dtype: torch.dtype,
    bias: torch.Tensor | None = None,
    is_forward: bool = False,
) -> torch.Tensor:
    """`left @ right.T`. Gradients keep the slower, more exact accumulation."""
    assert left.scale is not None
    assert right.scale is not None
    return torch._scaled_mm(
        *(left.values, right.values.T, left.scale, right.scale),
        bias=bias,
        out_dtype=dtype,
        use_fast_accum=is_forward,
    )
