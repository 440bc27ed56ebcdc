"""Linear layers whose weights are frozen, in 16 bits or in fp8, and those with a LoRA adapter."""

from typing import Any

import torch
from torch import Tensor, nn

from trainmark import local_shard
from trainmark.kernels.dropout import cpu_mask
from trainmark.kernels.fp8 import FORWARD_TYPE, frozen_fp8_linear, quantize_rows
from trainmark.kernels.linear import Linear, linear


class FrozenLinear(nn.Module):
    """A linear layer that is never trained. Held in fp8, each row of its weight has a scale."""

    def __init__(self, inputs: int, outputs: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs, dtype=dtype), requires_grad=False)
        # A parameter, so that it is sharded and gathered with its rows.
        scales = nn.Parameter(torch.empty(outputs, 1, dtype=torch.bfloat16), requires_grad=False)
        self.scales = scales if dtype == FORWARD_TYPE else None

    def set_rows(self, rows: slice, values: Tensor) -> None:
        """Set some rows of this rank's shard."""
        if self.scales is not None:
            values, scales = quantize_rows(values.to(self.scales.dtype), FORWARD_TYPE)
            local_shard(self.scales)[rows] = scales
        local_shard(self.weight)[rows] = values

    def forward(self, values: Tensor) -> Tensor:
        if self.scales is None:
            return linear(values, self.weight)
        # Values in fp32 are the self-check's reference.
        if self.training and values.dtype != torch.float32:
            return frozen_fp8_linear(values, self.weight, self.scales)
        return linear(values, self.weight.to(values.dtype)).mul_(self.scales.T)


class AdaptedLinear(FrozenLinear):
    """A frozen layer with an adapter: `W x + alpha / rank * B A dropout(x)`."""

    def __init__(
        self, inputs: int, outputs: int, dtype: torch.dtype, rank: int, alpha: int, dropout: float
    ) -> None:
        super().__init__(inputs, outputs, dtype)
        self.lora_A = Linear(inputs, rank, bias=False)
        self.lora_B = Linear(rank, outputs, bias=False)
        self.scaling, self.dropout = alpha / rank, dropout

    def forward(self, values: Tensor) -> Tensor:
        output, scaling = super().forward(values), self.scaling
        if self.training and self.dropout:
            values = values * draw_mask(values.detach(), self.dropout)
            scaling /= 1 - self.dropout
        # Both factors are applied where the values are fewest.
        narrow = self.lora_A(values) * scaling
        return output.addmm_(narrow, self.lora_B.weight.to(narrow.dtype).T)


@torch.library.custom_op(
    "trainmark::draw_mask", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,)
)
def draw_mask(values: Tensor, probability: float) -> Tensor:
    """Draw which values dropout keeps.

    The compiler cannot see into this, and it ignores the values' type. So compiled code, eager code
    and the fp32 reference drop the same values, and the self-check can compare them.
    """
    if values.is_cpu:
        return cpu_mask(values, probability)
    return _empty_mask(values).bernoulli_(1 - probability)


def _empty_mask(values: Tensor, *_: Any) -> Tensor:
    # A CPU multiplies faster by a mask of the same type.
    return values.new_empty(values.shape, dtype=values.dtype if values.is_cpu else torch.bool)


draw_mask.register_fake(_empty_mask)
