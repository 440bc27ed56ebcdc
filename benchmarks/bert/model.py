"""Runs transformers' BERT modules, under their own names, on real tokens only."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from trainmark.benchmarks.bert.layer import Style, encoder_layer, finish, has_fused_kernels, project
from trainmark.data.text.packing import Batch
from trainmark.kernels.dropout import Dropout
from trainmark.kernels.linear import linear

_TENSOR_CORE_MULTIPLE = 64


class PackedBert(nn.Module):
    """BERT's encoder over sequences that lie end to end, without padding."""

    def __init__(self, stock: Any, in_fp8: bool = False) -> None:
        super().__init__()
        self.bert: Any = stock.bert
        self.config: Any = stock.config
        for module in list(self.bert.modules()):
            if isinstance(dropout := getattr(module, "dropout", None), nn.Dropout):
                module.dropout = Dropout(dropout.p)
        self._style = Style(self.config.hidden_act, in_fp8)
        self._layer = encoder_layer if has_fused_kernels(self.config) else encoder_layer.eager

    def compile_layers(self) -> None:
        """Compile the parts around attention. Two graphs serve every layer and token count."""
        self._layer = encoder_layer.eager
        self._style = self._style._replace(
            project=torch.compile(project, fullgraph=True),
            finish=torch.compile(finish, fullgraph=True),
        )

    def encode(self, batch: Batch, rows: torch.Tensor | None = None) -> torch.Tensor:
        """Return the last hidden state of every token, or only of `rows`."""
        hidden: torch.Tensor = self.bert.embeddings(
            input_ids=batch["tokens"][None],
            token_type_ids=batch["segments"][None],
            position_ids=batch["positions"][None],
        )[0]
        style = self._style if self.training else self._style._replace(in_fp8=False)
        layers = self.bert.encoder.layer
        for layer in layers:
            hidden = self._layer(layer, hidden, batch, rows if layer is layers[-1] else None, style)
        return hidden


class PretrainingModel(PackedBert):
    """The encoder with its heads for masked tokens and the next sentence."""

    def __init__(self, stock: Any, in_fp8: bool = False) -> None:
        super().__init__(stock, in_fp8)
        self.cls: Any = stock.cls

    def forward(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """Return vocabulary logits at the masked positions, and next-sentence logits."""
        firsts = batch["starts"][:-1]
        hidden = self.encode(batch, torch.cat([firsts, batch["masked_rows"]]))
        pooled = self.bert.pooler(hidden[: len(firsts), None])
        masked = self.cls.predictions.transform(hidden[len(firsts) :])
        return self._decode(masked), self.cls.seq_relationship(pooled)

    def _decode(self, hidden: torch.Tensor) -> torch.Tensor:
        decoder = self.cls.predictions.decoder
        weight, bias = decoder.weight, decoder.bias
        if hidden.is_cuda and (spare := -len(bias) % _TENSOR_CORE_MULTIPLE):
            weight = functional.pad(weight, (0, 0, 0, spare))
            bias = functional.pad(bias, (0, spare))
        return linear(hidden, weight, bias)[:, : len(decoder.bias)]
