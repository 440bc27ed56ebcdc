"""transformers' BERT modules, under their own names, run on real tokens only."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from trainmark.benchmarks.bert.attention import attention_for
from trainmark.benchmarks.bert.packing import Batch

_TENSOR_CORE_MULTIPLE = 64


def _project(layer: Any, hidden: torch.Tensor) -> torch.Tensor:
    """Query, key and value in one multiplication."""
    own = layer.attention.self
    weight = torch.cat([own.query.weight, own.key.weight, own.value.weight])
    bias = torch.cat([own.query.bias, own.key.bias, own.value.bias])
    return functional.linear(hidden, weight, bias).view(
        hidden.shape[0], 3, own.num_attention_heads, -1
    )


def _finish(layer: Any, context: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
    attended = layer.attention.output(context, hidden)
    output: torch.Tensor = layer.output(layer.intermediate(attended), attended)
    return output


class PackedBert(nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.bert: Any = stock.bert
        self.config: Any = stock.config
        self._project, self._finish = _project, _finish

    def compile_layers(self) -> None:
        """Two graphs serve every layer and token count; attention is one kernel already."""
        self._project = torch.compile(_project, fullgraph=True)
        self._finish = torch.compile(_finish, fullgraph=True)

    def encode(self, batch: Batch, rows: torch.Tensor | None = None) -> torch.Tensor:
        """The last hidden state of every token, or only of `rows`."""
        hidden: torch.Tensor = self.bert.embeddings(
            input_ids=batch["tokens"][None],
            token_type_ids=batch["segments"][None],
            position_ids=batch["positions"][None],
        )[0]
        attend = attention_for(batch, self.config.hidden_size // self.config.num_attention_heads)
        dropout = self.config.attention_probs_dropout_prob if self.training else 0.0
        layers = self.bert.encoder.layer
        for layer in layers:
            context = attend(self._project(layer, self._any_length(hidden)), dropout)
            if rows is not None and layer is layers[-1]:
                context, hidden = context.index_select(0, rows), hidden.index_select(0, rows)
            hidden = self._finish(layer, self._any_length(context), self._any_length(hidden))
        return hidden

    def _any_length(self, tokens: torch.Tensor) -> torch.Tensor:
        if self._project is not _project:
            torch._dynamo.maybe_mark_dynamic(tokens, 0)
        return tokens


class PretrainingModel(PackedBert):
    def __init__(self, stock: Any) -> None:
        super().__init__(stock)
        self.cls: Any = stock.cls

    def forward(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """Vocabulary logits at the masked positions, and next-sentence logits."""
        firsts = batch["starts"][:-1]
        hidden = self.encode(batch, torch.cat([firsts, batch["masked_rows"]]))
        pooled = self.bert.pooler(hidden[: len(firsts), None])
        masked = self.cls.predictions.transform(hidden[len(firsts) :])
        return self._decode(masked), self.cls.seq_relationship(pooled)

    def _decode(self, hidden: torch.Tensor) -> torch.Tensor:
        decoder = self.cls.predictions.decoder
        weight, bias = decoder.weight, decoder.bias
        if hidden.is_cuda and (spare := -len(bias) % _TENSOR_CORE_MULTIPLE):
            weight, bias = (
                functional.pad(weight, (0, 0, 0, spare)),
                functional.pad(bias, (0, spare)),
            )
        return functional.linear(hidden, weight, bias)[:, : len(decoder.bias)]
