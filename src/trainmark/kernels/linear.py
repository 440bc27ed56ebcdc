"""Linear layers that go through the faster matmul library on a CPU."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from trainmark.kernels import requirements
from trainmark.kernels.operator import KernelContext, Operator

# Smaller matmuls are too short to time reliably, and too cheap to matter.
_LEAST_WEIGHTS = 512 * 512


def _onednn_matmul(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Return `left @ right.T` as a convolution, which torch gives to oneDNN instead of MKL."""
    pixels = left.contiguous().view(1, len(left), 1, -1).permute(0, 3, 1, 2)
    convolved = functional.conv2d(pixels, right.contiguous()[:, :, None, None])
    return convolved.permute(0, 2, 3, 1).reshape(len(left), len(right))


class _OnednnLinear(torch.autograd.Function):
    """This replaces oneDNN's backward pass, which is slow when the number of rows varies."""

    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(values if ctx.needs_input_grad[1] else None, weight)
        # As a view, the output could not be changed in place, as that of eager code can.
        return _onednn_matmul(values, weight).detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        values, weight = ctx.saved_tensors
        needs_values, needs_weight = ctx.needs_input_grad
        to_values = _onednn_matmul(gradient, weight.T) if needs_values else None
        to_weight = _onednn_matmul(gradient.T, values.T) if needs_weight else None
        return to_values, to_weight


def through_onednn(
    context: KernelContext, values: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    output: torch.Tensor = _OnednnLinear.apply(values, weight)
    return output if bias is None else output + bias


_LINEAR = Operator(
    "linear", functional.linear, f"{__name__}:through_onednn", requirements.cpu_in_fp32
)


def linear(
    values: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """Apply a linear layer to a matrix of `values`, through oneDNN if the run has chosen that."""
    if values.is_cuda or weight.numel() < _LEAST_WEIGHTS or not len(values):
        return functional.linear(values, weight, bias)
    return _LINEAR(values, weight, bias)


class Linear(nn.Linear):
    """An `nn.Linear` for a matrix of values, which computes in their type without autocast."""

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        bias = None if self.bias is None else self.bias.to(values.dtype)
        return linear(values, self.weight.to(values.dtype), bias)
