"""Applies compilation, activation checkpointing and context parallelism to a built model."""

import contextvars
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from trainmark import Operator, kernel_requirements
from trainmark.benchmarks.llama31_8b.loss import SoftmaxLoss, softmax_loss
from trainmark.benchmarks.llama31_8b.model import (
    Heads,
    Llama,
    after_attention,
    before_attention,
    causal_attention,
)

_TOKEN_AXIS, _HEAD_AXIS = 1, 2


class Stages(NamedTuple):
    """One implementation of all that can be compiled: the halves of a block, and the loss."""

    before_attention: Callable[..., Heads]
    after_attention: Callable[..., Tensor]
    softmax_loss: SoftmaxLoss


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a stage. Its modules are arguments, so blocks that are alike share the code."""
    return torch.compile(function, fullgraph=True, dynamic=False)


def as_fused(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the compiled stage, with the arguments of an operator's fused implementation."""
    return lambda context, *arguments: compiled(function)(*arguments)


def as_operator(module: str, name: str, eager: Callable[..., Any], **check: Any) -> Operator[Any]:
    """Return the operator that chooses between a stage and its like in `module`'s `FUSED`."""
    fused_path = f"{module}:FUSED.{name}"
    return Operator(f"compiled_{name}", eager, fused_path, kernel_requirements.compiler, **check)


EAGER = Stages(before_attention, after_attention, softmax_loss)
FUSED = Stages(*map(as_fused, EAGER))
#: Each stage is compiled if that proves right and faster on the device.
COMPILED_IF_FASTER = Stages(*map(functools.partial(as_operator, __name__), Stages._fields, EAGER))


def always_compiled() -> Stages:
    return Stages(*map(compiled, EAGER))


def apply_stages(model: Llama, stages: Stages, checkpointed_blocks: int) -> None:
    """Run the model through `stages`, with activation checkpointing in its first blocks.

    Those blocks keep the activations of attention, and recompute all that follows it.
    """
    model.softmax_loss = stages.softmax_loss
    for number, block in enumerate(model.blocks):
        block.before_attention = stages.before_attention
        if number < checkpointed_blocks:
            block.after_attention = functools.partial(checkpointed, stages.after_attention)
        else:
            block.after_attention = stages.after_attention


def checkpointed(stage: Callable[..., Any], *arguments: Any) -> Any:
    """Run a stage under activation checkpointing. Its dropout masks are drawn again alike."""
    if not torch.is_grad_enabled():
        return stage(*arguments)
    # The backward pass must take the same kernels, and their choice lives in a context variable.
    with_same_kernels = contextvars.copy_context().run
    return checkpoint(with_same_kernels, stage, *arguments, use_reentrant=False)


def apply_context_parallelism(model: Llama, group: dist.ProcessGroup) -> None:
    """Let each rank of `group` hold one stretch of every sequence, and still attend to all of it.

    Around attention the ranks trade tokens for heads, as in DeepSpeed-Ulysses. That is exact, and
    each rank has the same share of the causal triangle.
    """
    model.cos = model.cos.chunk(group.size())[group.rank()].clone()
    model.sin = model.sin.chunk(group.size())[group.rank()].clone()
    for block in model.blocks:
        block.attend = functools.partial(_attend_across, group)


def _attend_across(group: dist.ProcessGroup, *heads: Tensor) -> Tensor:
    whole_sequences = [_AllToAll.apply(part, _HEAD_AXIS, _TOKEN_AXIS, group) for part in heads]
    attended = causal_attention(*whole_sequences)
    stretch: Tensor = _AllToAll.apply(attended, _TOKEN_AXIS, _HEAD_AXIS, group)
    return stretch


def _all_to_all(values: Tensor, scattered: int, gathered: int, group: dist.ProcessGroup) -> Tensor:
    """Scatter one axis over the ranks, and gather their parts along another."""
    sent = values.unflatten(scattered, (group.size(), -1)).movedim(scattered, 0).contiguous()
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    return received.movedim(0, gathered).flatten(gathered, gathered + 1)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: Tensor, scattered: int, gathered: int, group: dist.ProcessGroup
    ) -> Tensor:
        ctx.way_back = gathered, scattered, group
        return _all_to_all(values, scattered, gathered, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _all_to_all(gradient, *ctx.way_back), None, None, None
