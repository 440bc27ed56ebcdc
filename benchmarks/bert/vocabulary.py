"""A WordPiece vocabulary with its casing, and the files that lie beside weights."""

import hashlib
import re
from dataclasses import dataclass
from functools import cached_property
from importlib import resources
from pathlib import Path
from typing import Any

from trainmark.benchmarks.bert.architectures import QUICK, architecture_of, hub_name
from trainmark.benchmarks.bert.recipe import EncoderRecipe
from trainmark.engine.hub import download, is_hub_name
from trainmark.errors import InputError, abridge
from trainmark.files import MEBIBYTE, read_json, read_text, replacing, write_json

_SPECIAL = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")


@dataclass(frozen=True)
class Vocabulary:
    tokens: tuple[str, ...]
    lowercase: bool

    @cached_property
    def ids(self) -> dict[str, int]:
        return {token: number for number, token in enumerate(self.tokens)}

    @property
    def identity(self) -> dict[str, Any]:
        digest = hashlib.sha256("\n".join(self.tokens).encode()).hexdigest()[:16]
        return {"size": len(self.tokens), "sha256": digest, "lowercase": self.lowercase}

    def tokenizer(self) -> Any:
        """What transformers' `BertTokenizer` wraps; importing that would import torch."""
        from tokenizers import BertWordPieceTokenizer, Tokenizer

        built = BertWordPieceTokenizer(self.ids, lowercase=self.lowercase)
        return Tokenizer.from_str(built.to_str())

    def save(self, folder: Path) -> None:
        with replacing(folder / "vocab.txt") as partial:
            partial.write_text("\n".join(self.tokens) + "\n", encoding="utf-8")
        write_json(folder / "tokenizer_config.json", {"do_lower_case": self.lowercase})


def companion(source: str | Path, *names: str) -> Path | None:
    """The first of `names` that comes with the weights in `source`."""
    if is_hub_name(source):
        return next(filter(None, (download(str(source), name) for name in names)), None)
    path = Path(source)
    folders = (path, path / "checkpoints") if path.is_dir() else (path.parent,)
    files = (folder / name for folder in folders for name in names)
    return next((file for file in files if file.is_file()), None)


def companion_settings(source: str | Path, *names: str) -> dict[str, Any]:
    path = companion(source, *names)
    values = read_json(path) if path else {}
    if not isinstance(values, dict):
        raise InputError(f"{path} is not a JSON object. Restore the model's own file.")
    return values


def local_vocabulary(recipe: EncoderRecipe, weights: str | Path | None) -> Vocabulary | None:
    """That of the weights, the `vocabulary` key or the quick model; these must agree."""
    own = _of_weights(weights) if weights else None
    vocabulary = read_vocabulary(Path(recipe.vocabulary)) if recipe.vocabulary else own
    if own and vocabulary and vocabulary.tokens != own.tokens:
        raise InputError(
            f"{recipe.vocabulary} is not the vocabulary of {weights}. Leave out --set vocabulary."
        )
    vocabulary = own or vocabulary
    if vocabulary is None and recipe.model == QUICK and not weights:
        packaged = resources.files("trainmark.benchmarks.bert") / "quick" / "vocab.txt"
        vocabulary = read_vocabulary(Path(str(packaged)))
    return vocabulary and _with_casing_checked(vocabulary, recipe)


def find_vocabulary(recipe: EncoderRecipe, weights: str | Path | None) -> Vocabulary:
    """The local one, or else that of `--model` on the hub."""
    vocabulary = local_vocabulary(recipe, weights)
    if vocabulary is None and recipe.model != QUICK:
        architecture_of(recipe.model)
        vocabulary = _of_weights(hub_name(recipe.model))
    if vocabulary is None:
        raise InputError(
            f"No vocab.txt was found for {weights or recipe.model}. Add --set vocabulary=FILE."
        )
    return _with_casing_checked(vocabulary, recipe)


def _of_weights(source: str | Path) -> Vocabulary | None:
    path = companion(source, "vocab.txt", "tokenizer.json")
    if path is None:
        return None
    stated = companion_settings(source, "tokenizer_config.json").get("do_lower_case")
    return read_vocabulary(path, stated)


def read_vocabulary(path: Path, lowercase: bool | None = None) -> Vocabulary:
    if path.suffix == ".json":
        try:
            ids = read_json(path, 64 * MEBIBYTE)["model"]["vocab"]
            tokens = sorted(ids, key=ids.__getitem__)
        except (KeyError, TypeError):
            raise InputError(f"{path} holds no WordPiece vocabulary. Name a vocab.txt.") from None
    else:
        lines = read_text(path, 16 * MEBIBYTE).rstrip().split("\n")
        tokens = [line.strip(" \t") for line in lines]
    if missing := [token for token in _SPECIAL if token not in tokens]:
        raise InputError(f"{path} lacks {abridge(missing)}. Name a BERT vocab.txt.")
    if lowercase is None:
        lowercase = not any(re.fullmatch("[A-Z][a-z]*", token) for token in tokens)
    return Vocabulary(tuple(tokens), lowercase)


def _with_casing_checked(vocabulary: Vocabulary, recipe: EncoderRecipe) -> Vocabulary:
    if recipe.lowercase not in (None, vocabulary.lowercase):
        casing = "uncased" if vocabulary.lowercase else "cased"
        raise InputError(
            f"The vocabulary is {casing}, which contradicts lowercase={recipe.lowercase}. "
            "Leave that key out, or use a model of the other casing."
        )
    return vocabulary
