"""The fused attention and encoder layer: cuBLAS's matmuls with fused kernels between.

The residual stream is in 16 bits. Layer norms, softmax and weight gradients are summed in 32.
"""

from typing import Any

import torch

from trainmark import KernelContext
from trainmark.benchmarks.bert import layer as eager
from trainmark.benchmarks.bert.layer import Style, dropout_rate
from trainmark.benchmarks.bert.tuned.attention import Sequences, attend, attend_backward
from trainmark.benchmarks.bert.tuned.layer_norm import Normalised, add_norm, add_norm_backward
from trainmark.benchmarks.bert.tuned.linear import Gelu, Linears, Linears16, LinearsFp8
from trainmark.data.text.packing import Batch
from trainmark.kernels.dropout import Draw
from trainmark.kernels.fp8 import DelayedScales

_PROJECT, _MERGE, _WIDEN, _NARROW = range(4)


class _Project(torch.autograd.Function):
    """Queries, keys and values. `hidden` is handed on, so that one matmul joins its gradients."""

    @staticmethod
    def forward(
        ctx: Any, hidden: torch.Tensor, linears: Linears, *weights_then_biases: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        inputs = linears.inputs(_PROJECT, hidden)
        bias = torch.cat(weights_then_biases[3:]).to(hidden.dtype)
        ctx.kept = linears, inputs.for_weights()
        return linears.forward(_PROJECT, inputs, bias), hidden

    @staticmethod
    def backward(ctx: Any, to_projected: torch.Tensor, to_hidden: torch.Tensor) -> Any:
        linears, inputs = ctx.kept
        del ctx.kept
        gradients = linears.gradients(_PROJECT, to_projected.contiguous(), with_sums=True)
        return (
            linears.to_inputs(_PROJECT, gradients, add_to=to_hidden),
            None,
            *linears.to_weights(gradients, inputs).chunk(3),
            *gradients.column_sums.chunk(3),
        )


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, projected: torch.Tensor, sequences: Sequences, dropout: Draw
    ) -> torch.Tensor:
        attended, log_sums = attend(projected, sequences, dropout)
        ctx.save_for_backward(attended, log_sums, projected)
        ctx.settings = sequences, dropout
        return attended

    @staticmethod
    def backward(ctx: Any, gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return (
            attend_backward(gradients.contiguous(), *ctx.saved_tensors, *ctx.settings),
            None,
            None,
        )


def attention(
    context: KernelContext, projected: torch.Tensor, batch: Batch, dropout: float
) -> torch.Tensor:
    sequences = Sequences(batch["starts"], batch.groups[0].length, projected.shape[2])
    rows = projected.flatten(1).contiguous()
    attended: torch.Tensor = _Attend.apply(rows, sequences, Draw.of(dropout, context.device))
    return attended


class _FeedForward(torch.autograd.Function):
    """The part of a layer that follows the attention."""

    @staticmethod
    def forward(
        ctx: Any,
        attended: torch.Tensor,
        hidden: torch.Tensor,
        layer: Any,
        linears: Linears,
        is_tanh: bool,
        *parameters: torch.Tensor,
    ) -> torch.Tensor:
        def close(
            part: Any, values: torch.Tensor, residual: torch.Tensor
        ) -> tuple[torch.Tensor, Normalised]:
            rate = dropout_rate(part.dropout)
            return add_norm(values, part.dense.bias, rate, residual, part.LayerNorm)

        merged = linears.inputs(_MERGE, attended)
        middle, first_norm = close(layer.attention.output, linears.forward(_MERGE, merged), hidden)
        narrow = linears.inputs(_WIDEN, middle)
        widened = linears.forward(_WIDEN, narrow)
        gelu = Gelu(layer.intermediate.dense.bias, is_tanh)
        wide = linears.inputs(_NARROW, widened, gelu)
        output, last_norm = close(layer.output, linears.forward(_NARROW, wide), middle)
        inputs = [operand.for_weights() for operand in (merged, narrow, wide)]
        ctx.kept = layer, linears, inputs, first_norm, last_norm, widened, gelu
        return output

    @staticmethod
    def backward(ctx: Any, to_output: torch.Tensor) -> Any:
        layer, linears, (merged, narrow, wide), first_norm, last_norm, widened, gelu = ctx.kept
        del ctx.kept
        values, to_middle, last_vectors = add_norm_backward(
            to_output.contiguous(), None, layer.output.LayerNorm, last_norm
        )
        narrowing = linears.gradients(_NARROW, values)
        gelu = gelu._replace(gradients=linears.to_inputs(_NARROW, narrowing))
        widening = linears.gradients(_WIDEN, widened, gelu, with_sums=True)
        values, to_hidden, first_vectors = add_norm_backward(
            linears.to_inputs(_WIDEN, widening),
            to_middle,
            layer.attention.output.LayerNorm,
            first_norm,
        )
        merging = linears.gradients(_MERGE, values)
        to_attended = linears.to_inputs(_MERGE, merging)
        to_merge = linears.to_weights(merging, merged), *first_vectors
        to_widen = linears.to_weights(widening, narrow), widening.column_sums
        to_narrow = linears.to_weights(narrowing, wide), *last_vectors
        return to_attended, to_hidden, None, None, None, *to_merge, *to_widen, *to_narrow


def encoder_layer(
    context: KernelContext,
    layer: Any,
    hidden: torch.Tensor,
    batch: Batch,
    rows: torch.Tensor | None,
    style: Style,
) -> torch.Tensor:
    self_attention, merge = layer.attention.self, layer.attention.output
    widen, narrow = layer.intermediate.dense, layer.output
    projections = self_attention.query, self_attention.key, self_attention.value
    stacked = [part.weight for part in projections]
    weights = [stacked, [merge.dense.weight], [widen.weight], [narrow.dense.weight]]
    linears: Linears
    if style.in_fp8:
        if layer not in context.module_state:
            context.module_state[layer] = DelayedScales(
                forward_tensors=2 * len(weights),
                gradient_tensors=len(weights),
                device=context.device,
            )
        linears = LinearsFp8(weights, context.dtype, context.module_state[layer])
    else:
        linears = Linears16(weights, context.dtype)
    biases = (part.bias for part in projections)
    projected, hidden = _Project.apply(hidden.to(context.dtype), linears, *stacked, *biases)
    by_head = projected.view(len(projected), 3, self_attention.num_attention_heads, -1)
    attended = eager.attend(layer, by_head, batch)
    if rows is not None:
        attended, hidden = attended.index_select(0, rows), hidden.index_select(0, rows)
    is_tanh = style.activation != "gelu"
    parameters = *_parameters_of(merge), widen.weight, widen.bias, *_parameters_of(narrow)
    output: torch.Tensor = _FeedForward.apply(
        attended, hidden, layer, linears, is_tanh, *parameters
    )
    return output


def _parameters_of(part: Any) -> tuple[torch.Tensor, ...]:
    return part.dense.weight, part.dense.bias, part.LayerNorm.weight, part.LayerNorm.bias
