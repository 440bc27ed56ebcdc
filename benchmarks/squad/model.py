"""Question-answering models over packed batches. Each returns tokens x (start, end) logits."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn import functional

from trainmark.benchmarks.bert.model import PackedBert
from trainmark.data.text.packing import Batch
from trainmark.errors import InputError, abridge


class AnsweringBert(PackedBert):
    def __init__(self, stock: Any, in_fp8: bool = False) -> None:
        super().__init__(stock, in_fp8)
        self.qa_outputs: nn.Linear = stock.qa_outputs

    def forward(self, batch: Batch) -> torch.Tensor:
        logits: torch.Tensor = self.qa_outputs(self.encode(batch))
        return logits


class ForeignModel(nn.Module):
    """Any transformers question-answering model, padded to the batch's longest sequence."""

    def __init__(self, source: str | Path) -> None:
        super().__init__()
        safe = {"trust_remote_code": False}
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(source, **safe)
            self.stock, loading = transformers.AutoModelForQuestionAnswering.from_pretrained(
                source, output_loading_info=True, weights_only=True, dtype=torch.float32, **safe
            )
            self.tokenizer = tokenizer.backend_tokenizer
        except Exception as error:
            raise InputError(
                f"transformers cannot load {source} for question answering: "
                f"{str(error).strip().splitlines()[0]} Name a fine-tuned model with its tokenizer."
            ) from None
        if loading["missing_keys"]:
            raise InputError(
                f"{source} lacks {abridge(sorted(loading['missing_keys']))}. "
                "Name a model that was fine-tuned for question answering."
            )
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self._pad_id = tokenizer.pad_token_id or 0
        self._takes_segments = "token_type_ids" in tokenizer.model_input_names and bool(
            getattr(self.stock.config, "type_vocab_size", 0)
            or hasattr(self.stock.config, "mem_len")
        )

    def forward(self, batch: Batch) -> torch.Tensor:
        rows, is_real = _padded_rows(batch)
        inputs = {
            "input_ids": batch["tokens"][rows].masked_fill(~is_real, self._pad_id),
            "attention_mask": is_real.long(),
        }
        if self._takes_segments:
            inputs["token_type_ids"] = batch["segments"][rows]
        output = self.stock(**inputs)
        return torch.stack([output.start_logits, output.end_logits], dim=2)[is_real]


def span_loss(logits: torch.Tensor, batch: Batch) -> torch.Tensor:
    """Return the loss of the answers' starts and ends.

    The softmax runs over each sequence's real tokens; padded implementations add the padding.
    """
    rows, is_real = _padded_rows(batch)
    padded = logits.float()[rows].masked_fill(~is_real[..., None], -torch.inf)
    return functional.cross_entropy(padded, batch["answers"].view(-1, 2))


def _padded_rows(batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
    columns = torch.arange(batch.groups[0].length, device=batch["tokens"].device)
    is_real = columns < batch["lengths"][:, None]
    return (batch["starts"][:-1, None] + columns) * is_real, is_real
