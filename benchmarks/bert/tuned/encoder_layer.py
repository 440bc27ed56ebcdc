"""The tuned attention, and the layer around it: cuBLAS's products with fused kernels between.

The residual stream is in 16 bits; norms, softmax and weights' gradients are summed in 32.
"""

from typing import Any

import torch

from trainmark.benchmarks.bert import layer as plain
from trainmark.benchmarks.bert.layer import Style, dropout_rate
from trainmark.benchmarks.bert.tuned.attention import Sequences, attend, attend_backward
from trainmark.benchmarks.bert.tuned.layer_norm import Normalised, add_norm, add_norm_backward
from trainmark.benchmarks.bert.tuned.linear import Gelu, History, Linears, Linears8, Linears16
from trainmark.data.text.packing import Batch
from trainmark.kernels.dropout import Draw
from trainmark.kernels.operator import KernelContext

_PROJECT, _MERGE, _WIDEN, _NARROW = range(4)


class _Project(torch.autograd.Function):
    """Also hands `hidden` on to the residual, so that one product joins its two gradients."""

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
    """Everything after the attention."""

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
        widened, gelu = (
            linears.forward(_WIDEN, narrow),
            Gelu(layer.intermediate.dense.bias, is_tanh),
        )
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
        return (
            *(linears.to_inputs(_MERGE, merging), to_hidden, None, None, None),
            *(linears.to_weights(merging, merged), *first_vectors),
            *(linears.to_weights(widening, narrow), widening.column_sums),
            *(linears.to_weights(narrowing, wide), *last_vectors),
        )


def encoder_layer(
    context: KernelContext,
    layer: Any,
    hidden: torch.Tensor,
    batch: Batch,
    rows: torch.Tensor | None,
    style: Style,
) -> torch.Tensor:
    own, merge = layer.attention.self, layer.attention.output
    widen, narrow = layer.intermediate.dense, layer.output
    projections = own.query, own.key, own.value
    stacked = [part.weight for part in projections]
    weights = [stacked, [merge.dense.weight], [widen.weight], [narrow.dense.weight]]
    linears: Linears
    if style.in_fp8:
        if layer not in context.module_state:
            context.module_state[layer] = History(len(weights), context.device)
        linears = Linears8(weights, context.dtype, context.module_state[layer])
    else:
        linears = Linears16(weights, context.dtype)
    biases = (part.bias for part in projections)
    projected, hidden = _Project.apply(hidden.to(context.dtype), linears, *stacked, *biases)
    by_head = projected.view(len(projected), 3, own.num_attention_heads, -1)
    attended = plain.attend(layer, by_head, batch)
    if rows is not None:
        attended, hidden = attended.index_select(0, rows), hidden.index_select(0, rows)
    output: torch.Tensor = _FeedForward.apply(
        *(attended, hidden, layer, linears, style.activation != "gelu"),
        *(merge.dense.weight, merge.dense.bias, merge.LayerNorm.weight, merge.LayerNorm.bias),
        *(widen.weight, widen.bias),
        *(narrow.dense.weight, narrow.dense.bias, narrow.LayerNorm.weight, narrow.LayerNorm.bias),
    )
    return output
