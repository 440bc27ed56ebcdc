"""Linear layers in fp8: the formats, the matmul, and the two ways to find a tensor's scale.

Inputs and weights are E4M3 and gradients are E5M2, each with one scale for the whole tensor.
`fp8_linear` measures each tensor before it rounds it (dynamic scaling). A fused kernel that rounds
a tensor while it computes it must go by earlier steps, and takes its scales from `DelayedScales`.
`frozen_fp8_linear` is for weights that are held in fp8, and has a scale for each row.
"""

from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from trainmark.kernels.linear import Linear

FORWARD_TYPE, GRADIENT_TYPE = torch.float8_e4m3fn, torch.float8_e5m2
# cuBLAS takes only inner dimensions that this divides.
_INNER_MULTIPLE = 16
# A delayed scale follows the largest value of recent steps, with a margin for that to grow.
_AMAX_DECAY = 0.95
_MARGINS = {FORWARD_TYPE: 2, GRADIENT_TYPE: 16}
_SMALLEST_AMAX, _SMALLEST_SCALE = 1e-20, 1e-30


class Quantized(NamedTuple):
    """A matrix in fp8, which stands for `values * scale`."""

    values: torch.Tensor
    scale: torch.Tensor


def scaled_matmul(
    left: Quantized, right: Quantized, dtype: torch.dtype, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """Return `left @ right.T` in `dtype`. A gradient must be the left operand."""
    # Gradients keep the slower, more exact accumulation.
    is_forward = left.values.dtype == FORWARD_TYPE
    return torch._scaled_mm(
        left.values,
        right.values.T,
        left.scale,
        right.scale,
        bias=bias,
        out_dtype=dtype,
        use_fast_accum=is_forward,
    )


def _dynamic_scale(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return the scale with which `values` just fill the range of `dtype`."""
    return values.abs().amax().float().clamp(min=_SMALLEST_AMAX) / torch.finfo(dtype).max


def _quantize(values: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> Quantized:
    """Round a matrix to `dtype`, and pad its rows with zeros for cuBLAS."""
    largest = torch.finfo(dtype).max
    padded = functional.pad(values, (0, -values.shape[1] % _INNER_MULTIPLE))
    scaled = (padded / scale).clamp(-largest, largest)
    return Quantized(scaled.contiguous().to(dtype), scale)


class _DynamicLinear(torch.autograd.Function):
    """Each tensor takes part in two matmuls, and is measured once for both."""

    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        left = _quantize(values, _dynamic_scale(values, FORWARD_TYPE), FORWARD_TYPE)
        right = _quantize(weight, _dynamic_scale(weight, FORWARD_TYPE), FORWARD_TYPE)
        ctx.save_for_backward(values, left.scale, weight, right.scale)
        return scaled_matmul(left, right, values.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        values, values_scale, weight, weight_scale = ctx.saved_tensors
        needs_values, needs_weight = ctx.needs_input_grad
        gradient_scale = _dynamic_scale(gradient, GRADIENT_TYPE)
        to_values = to_weight = None
        if needs_values:
            to_values = scaled_matmul(
                _quantize(gradient, gradient_scale, GRADIENT_TYPE),
                _quantize(weight.T, weight_scale, FORWARD_TYPE),
                values.dtype,
            )
        if needs_weight:
            to_weight = scaled_matmul(
                _quantize(gradient.T, gradient_scale, GRADIENT_TYPE),
                _quantize(values.T, values_scale, FORWARD_TYPE),
                weight.dtype,
            )
        return to_values, to_weight


def fp8_linear(
    values: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """Apply a linear layer to a matrix of `values` in fp8, with dynamic scaling.

    Values in fp32 outside autocast get an ordinary layer: that is the self-check's reference.
    """
    if torch.is_autocast_enabled(values.device.type):
        values = values.to(torch.get_autocast_dtype(values.device.type))
    if values.dtype == torch.float32:
        return functional.linear(values, weight, bias)
    output: torch.Tensor = _DynamicLinear.apply(values, weight)
    return output if bias is None else output + bias.to(output.dtype)


class Fp8Linear(Linear):
    """A linear layer that trains in fp8, and is an ordinary one in evaluation."""

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        if self.training:
            return fp8_linear(values, self.weight, self.bias)
        return super().forward(values)


def convert_to_fp8(module: nn.Module) -> None:
    """Make each `Linear` inside `module` an `Fp8Linear`, which keeps its weights and hooks."""
    for layer in module.modules():
        if type(layer) is Linear:
            layer.__class__ = Fp8Linear


def quantize_rows(values: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Round a matrix to `dtype`, and return it with a column of scales, one for each row."""
    amax = values.abs().amax(dim=1, keepdim=True).float().clamp(min=_SMALLEST_AMAX)
    # Powers of two are exact in the values' own type, so no wider copy of a matrix is needed.
    scales = (amax / torch.finfo(dtype).max).log2().ceil().exp2().to(values.dtype)
    return (values / scales).to(dtype), scales


def _matmul_by_rows(values: torch.Tensor, weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return `values @ weight.T`. The values are rounded to `dtype` row by row."""
    rounded, scales = quantize_rows(values, dtype)
    # The scales follow the matmul, since not every GPU's cuBLAS takes one for each row.
    one = torch.ones((), device=values.device)
    return scaled_matmul(Quantized(rounded, one), Quantized(weight, one), values.dtype) * scales


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor
    ) -> torch.Tensor:
        ctx.save_for_backward(weight, scales)
        # Not in place: compiled by torch 2.11, such an output gets no gradient (pytorch#180642).
        return _matmul_by_rows(values, weight, FORWARD_TYPE) * scales.T

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        weight, scales = ctx.saved_tensors
        # This matmul sums over the weight's rows, so their scales must come before it.
        scaled = gradient * scales.T
        return _matmul_by_rows(scaled, weight.T.contiguous(), GRADIENT_TYPE), None, None


def frozen_fp8_linear(
    values: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor
) -> torch.Tensor:
    """Apply in fp8 a linear layer that is not trained, and that `quantize_rows` has rounded.

    Each token is scaled alone, which takes no pass over the whole tensor and keeps an outlier from
    costing the others their precision. Both of the weight's dimensions must be multiples of 16,
    and the values and scales must be in bf16.
    """
    output: torch.Tensor = _FrozenLinear.apply(values, weight, scales)
    return output


class DelayedScales:
    """The largest recent magnitudes (amax) of several tensors, and the scales that follow."""

    def __init__(self, forward_tensors: int, gradient_tensors: int, device: torch.device) -> None:
        """The tensors are known by number, and the gradients come last."""
        self.dtypes = [FORWARD_TYPE] * forward_tensors + [GRADIENT_TYPE] * gradient_tensors
        #: A kernel that rounds a tensor raises its entry to the largest magnitude that it meets.
        self.amax = torch.zeros(len(self.dtypes), device=device)
        #: The tensors that have been measured at least once.
        self.measured: set[int] = set()
        # Filled on the device, since copying from a list would be a host sync.
        self._scale_per_amax = torch.full_like(self.amax, _scale_per_amax(FORWARD_TYPE))
        self._scale_per_amax[forward_tensors:].fill_(_scale_per_amax(GRADIENT_TYPE))

    def scales(self) -> torch.Tensor:
        scales = (self.amax * self._scale_per_amax).clamp_(min=_SMALLEST_SCALE)
        # cuBLAS wants each on a boundary of 16 bytes.
        return scales[:, None].repeat(1, 4)[:, 0]

    def decay(self) -> None:
        """Let earlier magnitudes count for less. Call it once in each forward pass."""
        self.amax.mul_(_AMAX_DECAY)


def _scale_per_amax(dtype: torch.dtype) -> float:
    return _MARGINS[dtype] / torch.finfo(dtype).max
