"""Defines self-attention over sequences that lie end to end, as an operator.

Each implementation takes tokens x (query, key, value) x heads x width, the batch and a dropout
rate, and gives tokens x hidden.
"""

import math
from collections.abc import Callable
from functools import cache

import torch
from torch.nn import functional

from trainmark import KernelContext, Operator, kernel_requirements
from trainmark.data.text.packing import Batch
from trainmark.kernels.dropout import cpu_mask, is_drawn_by_numpy

Attend = Callable[[torch.Tensor, Batch, float], torch.Tensor]
_CUDNN_LENGTH_MULTIPLE = 512
# FlashAttention rounds its dropout rate to 8 bits, and other libraries may.
_RATE_ROUNDING, _RATE_DEVIATIONS = 2**-8, 6


def _attend(projected: torch.Tensor, batch: Batch, dropout: float) -> torch.Tensor:
    suits_flash = (
        projected.is_cuda and projected.element_size() == 2 and projected.shape[3] % 8 == 0
    )
    if suits_flash and _has_flash(projected.device):
        return flash_attention(projected, batch, dropout)
    return grouped_attention(projected, batch, dropout)


@cache
def _has_flash(device: torch.device) -> bool:
    is_ampere = not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0)
    return is_ampere and torch.backends.cuda.is_flash_attention_available()


def flash_attention(projected: torch.Tensor, batch: Batch, dropout: float) -> torch.Tensor:
    starts, longest = batch.starts_in_32_bits, batch.groups[0].length
    # The kernel behind `varlen_attn`, which itself leaves out the reference's dropout.
    outputs = torch.ops.aten._flash_attention_forward(
        *projected.unbind(1), starts, starts, longest, longest, dropout, False, False
    )
    context: torch.Tensor = outputs[0].flatten(1)
    return context


def cudnn_attention(
    context: KernelContext, projected: torch.Tensor, batch: Batch, dropout: float
) -> torch.Tensor:
    """Attend through cuDNN.

    torch plans anew for each count of tokens, so cuDNN is always given room for as many. Queries,
    keys and values each get dense memory, since their gradients take the same offsets.
    """
    starts, tokens = batch.starts_in_32_bits, len(projected)
    longest = math.ceil(batch.groups[0].length / _CUDNN_LENGTH_MULTIPLE) * _CUDNN_LENGTH_MULTIPLE
    spare = (len(starts) - 1) * longest - tokens
    inputs = (
        functional.pad(part, (0, 0, 0, 0, 0, spare)).contiguous() for part in projected.unbind(1)
    )
    outputs = torch.ops.aten._cudnn_attention_forward(
        *inputs, None, starts, starts, longest, longest, True, dropout
    )
    attended: torch.Tensor = outputs[0][:tokens].flatten(1)
    return attended


def grouped_attention(projected: torch.Tensor, batch: Batch, dropout: float) -> torch.Tensor:
    """Attend on any device. Sequences of similar length share a call, padded to the longest."""
    groups = batch.groups
    is_padded = any(group.is_padded for group in groups)
    padded = projected.index_select(0, batch["pad"]) if is_padded else projected
    parts = padded.split([group.sequences * group.length for group in groups])
    contexts = []
    for group, part, mask in zip(groups, parts, batch.real_keys, strict=True):
        by_head = part.unflatten(0, (group.sequences, group.length)).permute(2, 0, 3, 1, 4)
        query, key, value = by_head.unbind()
        on_cpu = is_drawn_by_numpy(query, dropout)
        attend = _attend_on_cpu if on_cpu else functional.scaled_dot_product_attention
        context = attend(query, key, value, mask, dropout)
        contexts.append(context.transpose(1, 2).reshape(len(part), -1))
    joined = torch.cat(contexts)
    return joined.index_select(0, batch["unpad"]) if is_padded else joined


def _attend_on_cpu(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    dropout: float,
) -> torch.Tensor:
    """Attend with dropout, for which torch's CPU code makes many more passes over the scores."""
    scores = (query / math.sqrt(query.shape[3])) @ key.mT
    if mask is not None:
        scores += torch.where(mask, 0.0, -math.inf)
    weights = scores.softmax(dim=3)
    return (weights * cpu_mask(weights, dropout)) @ (value / (1 - dropout))


def _eager_with_same_dropout(
    implementation: Attend, projected: torch.Tensor, batch: Batch, dropout: float
) -> Attend | None:
    """Return textbook attention with the dropout mask that `implementation` draws.

    Return None if that mask drops an unlikely share of the weights.
    """
    if not dropout:
        return _attend
    lengths = batch["lengths"].tolist()
    by_sequence = _kept_by(implementation, projected, batch, dropout).split(lengths)
    masks = [kept[:, :, : len(kept)].transpose(0, 1) for kept in by_sequence]
    count = sum(mask.numel() for mask in masks)
    dropped = 1 - torch.stack([mask.sum() for mask in masks]).sum().item() / count
    if abs(dropped - dropout) > _RATE_ROUNDING + _RATE_DEVIATIONS * math.sqrt(dropout / count):
        return None

    def attend(projected: torch.Tensor, batch: Batch, dropout: float) -> torch.Tensor:
        contexts = []
        for sequence, mask in zip(projected.split(lengths), masks, strict=True):
            query, key, value = sequence.permute(1, 2, 0, 3)
            weights = (query @ key.mT / math.sqrt(query.shape[2])).softmax(dim=2)
            contexts.append(((weights * mask / (1 - dropout)) @ value).transpose(0, 1).flatten(1))
        return torch.cat(contexts)

    return attend


@torch.no_grad()
def _kept_by(
    implementation: Attend, projected: torch.Tensor, batch: Batch, dropout: float
) -> torch.Tensor:
    """Read a dropout mask from an output, as tokens x heads x positions of the keys.

    With all scores equal and one-hot values, each output is one weight of the softmax, or zero.
    """
    width, probe, blocks = projected.shape[3], torch.zeros_like(projected), []
    for first in range(0, batch.groups[0].length, width):
        shown = torch.arange(first, first + width, device=probe.device)
        probe[:, 2] = batch["positions"][:, None, None] == shown
        blocks.append(implementation(probe, batch, dropout).unflatten(1, (-1, width)) > 0)
    return torch.cat(blocks, dim=2)


_IN_CUDNN = Operator(
    "cudnn_attention",
    _attend,
    f"{__name__}:cudnn_attention",
    kernel_requirements.packed_cudnn_attention,
    eager_with_same_dropout=_eager_with_same_dropout,
)
attention = Operator(
    "attention",
    _attend,
    "trainmark.benchmarks.bert.tuned.encoder_layer:attention",
    kernel_requirements.triton_in_16_bits,
    eager_with_same_dropout=_eager_with_same_dropout,
    alternatives=(_IN_CUDNN,),
)
