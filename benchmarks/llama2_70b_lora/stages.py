"""Cuts a block into the stages that are compiled, and that activation checkpointing repeats."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainmark import fill_randomly
from trainmark.benchmarks.llama2_70b_lora.layers import AdaptedLinear
from trainmark.benchmarks.llama31_8b.loss import SoftmaxLoss, softmax_loss
from trainmark.benchmarks.llama31_8b.model import MLP, Heads, Llama, before_attention
from trainmark.benchmarks.llama31_8b.parallelize import (
    as_fused,
    as_operator,
    checkpointed,
    compiled,
)

#: Roughly what training makes of the values of B, against the self-check's of about 1.
_TRAINED_B = 0.01


class _SwiGLU(torch.autograd.Function):
    """This keeps its two inputs, where autograd would also keep the activated gates."""

    @staticmethod
    def forward(ctx: Any, gates: Tensor, values: Tensor) -> Tensor:
        ctx.save_for_backward(gates, values)
        # Not in place: compiled by torch 2.11, such an output gets no gradient (pytorch#180642).
        return functional.silu(gates) * values

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gates, values = ctx.saved_tensors
        to_gates = torch.ops.aten.silu_backward(gradient * values, gates)
        return to_gates, functional.silu(gates).mul_(gradient)


def up_to_gating(
    o_proj: nn.Module, norm: nn.Module, mlp: MLP, hidden: Tensor, attended: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the hidden state after attention, and the input of the MLP's last layer."""
    hidden = hidden + o_proj(attended.reshape(len(hidden), -1))
    normalised = norm(hidden)
    return hidden, _SwiGLU.apply(mlp.gate_proj(normalised), mlp.up_proj(normalised))


def after_gating(down_proj: nn.Module, hidden: Tensor, gated: Tensor) -> Tensor:
    """Finish the block. This keeps no activation, so it never has to be repeated."""
    output: Tensor = hidden + down_proj(gated)
    return output


class Stages(NamedTuple):
    """One implementation of all that can be compiled."""

    before_attention: Callable[..., Heads]
    up_to_gating: Callable[..., tuple[Tensor, Tensor]]
    after_gating: Callable[..., Tensor]
    softmax_loss: SoftmaxLoss


def _with_trained_adapters(stage: Callable[..., Any], *arguments: Any) -> Any:
    """Call a stage on the self-check's copies. B starts at 0, which would hide a fault."""
    for module in arguments:
        for layer in module.modules() if isinstance(module, nn.Module) else ():
            if isinstance(layer, AdaptedLinear):
                fill_randomly(layer.lora_B.weight)
                layer.lora_B.weight.detach().mul_(_TRAINED_B)
    return stage(*arguments)


_as_operator = partial(as_operator, __name__, call_in_check=_with_trained_adapters)
EAGER = Stages(before_attention, up_to_gating, after_gating, softmax_loss)
FUSED = Stages(*map(as_fused, EAGER))
#: Each stage is compiled if that proves right and faster on the device.
COMPILED_IF_FASTER = Stages(*map(_as_operator, Stages._fields, EAGER))


def always_compiled() -> Stages:
    return Stages(*map(compiled, EAGER))


def apply_stages(model: Llama, stages: Stages, checkpointed_blocks: int) -> None:
    """Run the model through `stages`, with activation checkpointing in its first blocks.

    Those blocks repeat neither attention nor the MLP's last layer.
    """
    recomputing = stages._replace(
        before_attention=partial(checkpointed, stages.before_attention),
        up_to_gating=partial(checkpointed, stages.up_to_gating),
    )
    model.softmax_loss = stages.softmax_loss
    for number, block in enumerate(model.blocks):
        chosen = recomputing if number < checkpointed_blocks else stages
        block.before_attention = chosen.before_attention
        block.after_attention = partial(_after_attention, chosen)


def _after_attention(
    stages: Stages, o_proj: nn.Module, norm: nn.Module, mlp: MLP, hidden: Tensor, attended: Tensor
) -> Tensor:
    hidden, gated = stages.up_to_gating(o_proj, norm, mlp, hidden, attended)
    return stages.after_gating(mlp.down_proj, hidden, gated)
