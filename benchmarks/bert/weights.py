"""Builds a stock transformers BERT from any of the forms in which its weights come."""

import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from trainmark.benchmarks.bert.architectures import ARCHITECTURES, Architecture, architecture_of
from trainmark.benchmarks.bert.convert import CHECKSUM_KEY, checksum_of_tensors
from trainmark.benchmarks.bert.model import PackedBert
from trainmark.data.text.wordpiece import Vocabulary
from trainmark.data.weights.reading import (
    WEIGHTS_FILE,
    Tensors,
    load_exactly,
    locate_weights,
    read_weights,
    write_weights,
)
from trainmark.data.weights.sidecar_files import sidecar_settings
from trainmark.errors import InputError
from trainmark.files import write_json

_EMBEDDINGS = "bert.embeddings.word_embeddings.weight"
_TIED = {
    "cls.predictions.decoder.weight": _EMBEDDINGS,
    "cls.predictions.decoder.bias": "cls.predictions.bias",
}
_RENAMES = (
    (r"^(embeddings|encoder|pooler)\.", r"bert.\1."),
    (r"\.gamma$", ".weight"),
    (r"\.beta$", ".bias"),
    (r"\.dense_act\.", ".dense."),
)
_HEAD_WIDTH = 64


@dataclass(frozen=True)
class Pretrained:
    """Weights as they were read, under transformers' names."""

    source: str
    tensors: Tensors
    architecture: Architecture
    #: What `config.json` says, if there is one.
    config: dict[str, Any]
    is_mlperf_checkpoint: bool


def read_config(source: str | Path) -> dict[str, Any]:
    # A run folder's own config.json describes the run.
    inner = Path(source) / "checkpoints"
    return sidecar_settings(inner if inner.is_dir() else source, "config.json", "bert_config.json")


def read_pretrained(source: str | Path) -> Pretrained:
    if Path(f"{source}.index").is_file() or re.search(r"\.(index|data-\d+-of-\d+)$", str(source)):
        raise InputError(
            f"{source} is a TensorFlow checkpoint. Convert it once: "
            f"trainmark data prepare bert --weights {source} --out FOLDER"
        )
    path, config = locate_weights(source), read_config(source)
    if config.get("model_type", "bert") != "bert":
        raise InputError(f"{source} is a {config['model_type']} model. Name weights of a BERT.")
    stored, metadata = read_weights(path)
    _refuse_damage(path, stored, metadata.get(CHECKSUM_KEY))
    tensors = {_renamed(name): value for name, value in stored.items() if not name.endswith("_ids")}
    architecture = _architecture(tensors, config, source)
    for name in (*_TIED, *_TIED.values()):
        if name in tensors:
            tensors[name] = tensors[name][: architecture.vocab_size]
    for copy, original in _TIED.items():
        if copy not in tensors:
            continue
        tied = tensors.pop(copy)
        if not torch.equal(tensors.setdefault(original, tied), tied):
            raise InputError(f"In {source}, {copy} is not tied to {original}, as BERT's must be.")
    is_mlperf = metadata.get("mlperf_checkpoint") == "true"
    return Pretrained(str(source), tensors, architecture, config, is_mlperf)


def _refuse_damage(path: Path, tensors: Tensors, checksum: str | None) -> None:
    if checksum is None:
        return
    # As bytes, since NumPy lacks some of torch's types.
    raw = {name: tensor.flatten().view(torch.uint8).numpy() for name, tensor in tensors.items()}
    if checksum_of_tensors(raw) != checksum:
        raise InputError(
            f"{path} is damaged: its tensors have changed since they were converted. Copy it "
            "again, or remove it and repeat the `data fetch` or `data prepare` that made it."
        )


def _renamed(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def _architecture(tensors: Tensors, config: dict[str, Any], source: object) -> Architecture:
    try:
        rows, hidden = tensors[_EMBEDDINGS].shape
        layers = (re.match(r"bert\.encoder\.layer\.(\d+)\.", name) for name in tensors)
        measured = {
            "num_hidden_layers": 1 + max(int(match[1]) for match in layers if match),
            "hidden_size": hidden,
            "num_attention_heads": max(1, hidden // _HEAD_WIDTH),
            "intermediate_size": len(tensors["bert.encoder.layer.0.intermediate.dense.weight"]),
            "vocab_size": rows,
            "max_position_embeddings": len(tensors["bert.embeddings.position_embeddings.weight"]),
            "type_vocab_size": len(tensors["bert.embeddings.token_type_embeddings.weight"]),
        }
    except (KeyError, ValueError) as error:
        raise InputError(
            f"{source} lacks BERT's tensors ({error}). Name weights of a BERT."
        ) from None
    # Heads leave no trace in the tensors, and a checkpoint of a run has no config beside it.
    for known in ARCHITECTURES.values():
        if (known.hidden_size, known.vocab_size) == (hidden, rows):
            measured["num_attention_heads"] = known.num_attention_heads
    sizes = {
        field.name: config.get(field.name, measured[field.name]) for field in fields(Architecture)
    }
    # NVIDIA pads the vocabulary to a multiple of 8. No token uses those rows.
    for known in ARCHITECTURES.values():
        if sizes["vocab_size"] == -(-known.vocab_size // 8) * 8:
            sizes["vocab_size"] = known.vocab_size
    return Architecture(**sizes)


def choose_architecture(
    model: str, is_explicit: bool, pretrained: Pretrained | None
) -> Architecture:
    if pretrained is None:
        return architecture_of(model)
    if is_explicit and architecture_of(model) != pretrained.architecture:
        raise InputError(
            f"--model is {model}, but {pretrained.source} is {pretrained.architecture.name}. "
            "Leave out --model, or name weights of that size, vocabulary and casing."
        )
    return pretrained.architecture


def check_fits(architecture: Architecture, vocabulary: Vocabulary | None) -> None:
    if vocabulary and len(vocabulary.tokens) != architecture.vocab_size:
        raise InputError(
            f"The vocabulary has {len(vocabulary.tokens):,} tokens, but the model has "
            f"{architecture.vocab_size:,}. Use the vocab.txt that belongs to the model."
        )


def build_stock(
    class_name: str, architecture: Architecture, dropout: float, activation: str
) -> Any:
    config = transformers.BertConfig(
        **asdict(architecture),
        hidden_act=activation,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
        architectures=[class_name],
    )
    return getattr(transformers, class_name)(config)


def initialise(
    model: nn.Module, pretrained: Pretrained | None, is_new: Callable[[str], bool]
) -> None:
    """Load the weights. Those that `is_new` may be absent, and start as the reference's do."""
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and (pretrained is None or name not in pretrained.tensors):
            nn.init.trunc_normal_(parameter, std=0.02, a=-0.04, b=0.04)
    if pretrained:
        load_exactly(
            model, pretrained.tensors, pretrained.source, lambda name: name in _TIED or is_new(name)
        )


def save_folder(model: PackedBert, vocabulary: Vocabulary | None, folder: Path) -> None:
    """Write a folder that both `--weights` and transformers' `from_pretrained` read."""
    tensors = {name: value for name, value in model.state_dict().items() if name not in _TIED}
    write_weights(tensors, folder / WEIGHTS_FILE)
    write_json(folder / "config.json", model.config.to_diff_dict())
    if vocabulary:
        vocabulary.save(folder)
