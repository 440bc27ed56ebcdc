"""The BERT sizes that `--model` names."""

from dataclasses import dataclass
from pathlib import PurePath

from trainmark.errors import InputError, suggest

QUICK = "bert-quick"


@dataclass(frozen=True)
class Architecture:
    """The sizes of a BERT, under the names of transformers' `BertConfig`."""

    num_hidden_layers: int
    hidden_size: int
    num_attention_heads: int
    intermediate_size: int
    vocab_size: int
    max_position_embeddings: int = 512
    type_vocab_size: int = 2

    @property
    def name(self) -> str:
        known = (name for name, other in ARCHITECTURES.items() if other == self)
        return next(known, f"bert-L{self.num_hidden_layers}-H{self.hidden_size}-V{self.vocab_size}")


ARCHITECTURES = {
    "bert-large-uncased": Architecture(24, 1024, 16, 4096, 30522),
    "bert-large-cased": Architecture(24, 1024, 16, 4096, 28996),
    "bert-base-uncased": Architecture(12, 768, 12, 3072, 30522),
    "bert-base-cased": Architecture(12, 768, 12, 3072, 28996),
    QUICK: Architecture(2, 128, 4, 256, 2048),
}


def architecture_of(model: str) -> Architecture:
    if model not in ARCHITECTURES:
        raise InputError(
            f"--model {model} is not a known BERT; other sizes come with their --weights. "
            + suggest(model, ARCHITECTURES)
        )
    return ARCHITECTURES[model]


def model_named_by(weights: str) -> str | None:
    name = PurePath(weights).name
    return name if name in ARCHITECTURES else None


def hub_name(model: str) -> str:
    return f"google-bert/{model}"
