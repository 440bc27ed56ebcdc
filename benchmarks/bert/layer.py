"""Defines one encoder layer over packed tokens, as an operator. tuned/ has its fused code."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from trainmark import Operator, kernel_requirements
from trainmark.benchmarks.bert.attention import attention
from trainmark.data.text.packing import Batch
from trainmark.kernels.dropout import DropoutAsFused
from trainmark.kernels.fp8 import fp8_linear
from trainmark.kernels.linear import linear

_FUSED_ACTIVATIONS = ("gelu", "gelu_pytorch_tanh", "gelu_new")
_FUSED_HEAD_WIDTHS = (16, 32, 64)


def project(layer: Any, hidden: torch.Tensor, in_fp8: bool) -> torch.Tensor:
    """Compute query, key and value in one matmul."""
    heads = layer.attention.self
    weight = torch.cat([heads.query.weight, heads.key.weight, heads.value.weight])
    bias = torch.cat([heads.query.bias, heads.key.bias, heads.value.bias])
    projected = (fp8_linear if in_fp8 else linear)(hidden, weight, bias)
    return projected.view(hidden.shape[0], 3, heads.num_attention_heads, -1)


def attend(layer: Any, projected: torch.Tensor, batch: Batch) -> torch.Tensor:
    implementation = attention if projected.shape[3] in _FUSED_HEAD_WIDTHS else attention.eager
    return implementation(projected, batch, dropout_rate(layer.attention.self.dropout))


def finish(layer: Any, context: torch.Tensor, hidden: torch.Tensor, in_fp8: bool) -> torch.Tensor:
    """Compute what follows attention: its projection, the feed-forward part, and layer norms."""

    def dense(part: Any, values: torch.Tensor) -> torch.Tensor:
        return (fp8_linear if in_fp8 else linear)(values, part.dense.weight, part.dense.bias)

    def add_norm(part: Any, values: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        normalised: torch.Tensor = part.LayerNorm(part.dropout(dense(part, values)) + residual)
        return normalised

    attended = add_norm(layer.attention.output, context, hidden)
    widened = layer.intermediate.intermediate_act_fn(dense(layer.intermediate, attended))
    return add_norm(layer.output, widened, attended)


class Style(NamedTuple):
    """What all layers of a model share."""

    activation: str
    in_fp8: bool
    #: The eager implementation's two halves, which `--compile` replaces.
    project: Callable[..., torch.Tensor] = project
    finish: Callable[..., torch.Tensor] = finish


def _encode(
    layer: Any, hidden: torch.Tensor, batch: Batch, rows: torch.Tensor | None, style: Style
) -> torch.Tensor:
    """Return the next hidden state of every token, or only of `rows`."""

    def any_length(tokens: torch.Tensor) -> torch.Tensor:
        if style.project is not project:
            torch._dynamo.maybe_mark_dynamic(tokens, 0)
        return tokens

    projected = style.project(layer, any_length(hidden), style.in_fp8)
    context = attend(layer, projected, batch)
    if rows is not None:
        context, hidden = context.index_select(0, rows), hidden.index_select(0, rows)
    return style.finish(layer, any_length(context), any_length(hidden), style.in_fp8)


def dropout_rate(dropout: nn.Dropout) -> float:
    return dropout.p if dropout.training else 0.0


def _on_one_mask(implementation: Callable[..., torch.Tensor], layer: Any, *rest: Any) -> Any:
    """Let both implementations drop the same hidden values.

    Attention's dropout has its own check.
    """
    layer.attention.self.dropout.eval()
    for part in (layer.attention.output, layer.output):
        part.dropout = DropoutAsFused(dropout_rate(part.dropout))
    return implementation(layer, *rest)


def has_fused_kernels(config: Any) -> bool:
    return config.hidden_act in _FUSED_ACTIVATIONS


encoder_layer = Operator(
    "encoder_layer",
    _encode,
    "trainmark.benchmarks.bert.tuned.encoder_layer:encoder_layer",
    kernel_requirements.triton_in_16_bits,
    _on_one_mask,
)
