"""Reads and writes WordPiece vocabularies."""

import hashlib
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from trainmark.errors import InputError, abridge
from trainmark.files import MEBIBYTE, read_json, read_text, replacing, write_json

_SPECIAL = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")


@dataclass(frozen=True)
class Vocabulary:
    """A WordPiece vocabulary with its casing."""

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
        """Build the tokenizer that transformers' `BertTokenizer` wraps, without importing torch."""
        from tokenizers import BertWordPieceTokenizer, Tokenizer

        built = BertWordPieceTokenizer(self.ids, lowercase=self.lowercase)
        return Tokenizer.from_str(built.to_str())

    def save(self, folder: Path) -> None:
        with replacing(folder / "vocab.txt") as partial:
            partial.write_text("\n".join(self.tokens) + "\n", encoding="utf-8")
        write_json(folder / "tokenizer_config.json", {"do_lower_case": self.lowercase})


def read_vocabulary(path: Path, lowercase: bool | None = None) -> Vocabulary:
    """Read a `vocab.txt` or `tokenizer.json`. Unless it is given, the tokens tell the casing."""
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
