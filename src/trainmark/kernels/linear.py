"""Linear layers: through the faster matrix library on a CPU, and plainly in fp8."""

from typing import Any

import torch
from torch.nn import functional

from trainmark.kernels import requirements
from trainmark.kernels.operator import KernelContext, Operator

# Smaller products are too short to time reliably, and too cheap to matter.
_LEAST_WEIGHTS = 512 * 512
_FP8_MULTIPLE = 16


def _onednn_product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """`left @ right.T`. torch multiplies through MKL, but convolves through oneDNN."""
    pixels = left.contiguous().view(1, len(left), 1, -1).permute(0, 3, 1, 2)
    convolved = functional.conv2d(pixels, right.contiguous()[:, :, None, None])
    return convolved.permute(0, 2, 3, 1).reshape(len(left), len(right))


class _OnednnLinear(torch.autograd.Function):
    """oneDNN's own backward pass is slow when the count of rows keeps changing."""

    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(values, weight)
        return _onednn_product(values, weight)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        values, weight = ctx.saved_tensors
        return _onednn_product(gradient, weight.T), _onednn_product(gradient.T, values.T)


def through_onednn(
    context: KernelContext, values: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    product: torch.Tensor = _OnednnLinear.apply(values, weight)
    return product if bias is None else product + bias


_LINEAR = Operator(
    "linear", functional.linear, f"{__name__}:through_onednn", requirements.cpu_in_fp32
)


def linear(
    values: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """For a matrix of `values`."""
    if values.is_cuda or weight.numel() < _LEAST_WEIGHTS or not len(values):
        return functional.linear(values, weight, bias)
    return _LINEAR(values, weight, bias)


def _fp8_product(
    left: torch.Tensor, right: torch.Tensor, left_type: torch.dtype, dtype: torch.dtype
) -> torch.Tensor:
    """`left @ right.T`, with each factor scaled to fill the range of its fp8 type."""
    factors, scales = [], []
    for values, own_type in ((left, left_type), (right, torch.float8_e4m3fn)):
        largest = torch.finfo(own_type).max
        scales.append(values.abs().amax().float().clamp(min=1e-20) / largest)
        padded = functional.pad(values, (0, -values.shape[1] % _FP8_MULTIPLE))
        scaled = (padded / scales[-1]).clamp(-largest, largest)
        factors.append(scaled.contiguous().to(own_type))
    # Gradients keep the slower, more exact accumulation.
    is_forward = left_type == torch.float8_e4m3fn
    return torch._scaled_mm(
        factors[0], factors[1].T, scales[0], scales[1], out_dtype=dtype, use_fast_accum=is_forward
    )


class _Fp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(values, weight)
        return _fp8_product(values, weight, torch.float8_e4m3fn, values.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        values, weight = ctx.saved_tensors
        return (
            _fp8_product(gradient, weight.T, torch.float8_e5m2, values.dtype),
            _fp8_product(gradient.T, values.T, torch.float8_e5m2, weight.dtype),
        )


def in_fp8(values: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """`values @ weight.T`, in E4M3 for values and weights, and E5M2 for gradients."""
    product: torch.Tensor = _Fp8Linear.apply(values, weight)
    return product


def fp8_linear(values: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """Without autocast, an ordinary layer."""
    if not torch.is_autocast_enabled(values.device.type):
        return functional.linear(values, weight, bias)
    dtype = torch.get_autocast_dtype(values.device.type)
    return in_fp8(values.to(dtype), weight) + bias.to(dtype)
