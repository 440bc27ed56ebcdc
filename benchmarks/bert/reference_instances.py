"""Makes from MLPerf's text the very sequences that its reference script makes.

The rules fix the evaluation set by a seed. So each random number is drawn here when the reference
draws it, and one token more or less in any line would change every later sequence.
"""

import hashlib
import random
import string
import unicodedata
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
from tokenizers.models import WordPiece

from trainmark.benchmarks.bert.instances import Sentences, fill, joined
from trainmark.benchmarks.bert.recipe import BertRecipe
from trainmark.benchmarks.bert.shards import Sample
from trainmark.data.text.wordpiece import Vocabulary
from trainmark.files import decoded

#: From eval_varlength.chk in NVIDIA's MLPerf Training 3.1 submission.
OFFICIAL_EVAL_DIGEST = "611d8bae26646145e1c33338a27ba124"
_SEED = 12345
_LONGEST_WORD = 200
_CACHED_WORDS = 1 << 19
_IDEOGRAPHS = (
    (0x3400, 0x4DBF),
    (0x4E00, 0x9FFF),
    (0xF900, 0xFAFF),
    (0x20000, 0x2A6DF),
    (0x2A700, 0x2CEAF),
    (0x2F800, 0x2FA1F),
)


def digest_of(samples: Iterable[Sample]) -> str:
    """Hash samples in the way in which NVIDIA publishes a shard's checksum."""

    def md5(value: object) -> str:
        return hashlib.md5(str(value).encode(), usedforsecurity=False).hexdigest()

    return md5([md5(sample.tokens.tolist()) for sample in samples])


def pick_evenly(samples: list[Sample], count: int) -> list[Sample]:
    count = min(count, len(samples))
    stride = len(samples) / count
    return [samples[int(number * stride)] for number in range(count)]


class _Tokeniser:
    """Splits text exactly as the reference does.

    The tokenizers library differs on long words, final sigmas and private-use characters.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._pieces = WordPiece(
            vocabulary.ids, unk_token="[UNK]", max_input_chars_per_word=_LONGEST_WORD
        )
        self._ids_of = lru_cache(_CACHED_WORDS)(self._split_word)

    def __call__(self, line: str) -> list[int]:
        return joined([self._ids_of(word) for word in line.split(" ")])

    def _split_word(self, text: str) -> list[int]:
        ids = []
        for word in "".join(map(_cleaned, text)).split():
            plain = "".join(map(_set_apart, unicodedata.normalize("NFD", word.lower())))
            ids += [piece.id for part in plain.split() for piece in self._pieces.tokenize(part)]
        return ids


@cache
def _cleaned(character: str) -> str:
    if character == "\t":
        return " "
    if character == "\ufffd" or unicodedata.category(character) in ("Cc", "Cf"):
        return ""
    is_ideograph = any(low <= ord(character) <= high for low, high in _IDEOGRAPHS)
    return f" {character} " if is_ideograph else character


@cache
def _set_apart(character: str) -> str:
    """Make punctuation a word of its own, and drop accents."""
    category = unicodedata.category(character)
    if category.startswith("P") or character in string.punctuation:
        return f" {character} "
    return "" if category == "Mn" else character


class ReferenceMaker:
    def __init__(self, vocabulary: Vocabulary, recipe: BertRecipe) -> None:
        self._vocabulary, self._recipe = vocabulary, recipe
        self._room = recipe.max_length - len(("[CLS]", "[SEP]", "[SEP]"))
        self._random = random.Random()

    def make(self, path: Path) -> list[Sample]:
        self._random.seed(_SEED)
        documents = self._read(path)
        self._random.shuffle(documents)
        samples = [
            self._masked(*pair)
            for _ in range(self._recipe.duplicates)
            for index in range(len(documents))
            for pair in self._pairs(documents, index)
        ]
        self._random.shuffle(samples)
        return samples

    def _read(self, path: Path) -> list[Sentences]:
        with path.open("rb") as file:
            lines = "".join(decoded(file, path)).split("\n")
        tokenise = _Tokeniser(self._vocabulary)
        documents: list[Sentences] = [[]]
        for line in lines:
            if not line.strip():
                documents.append([])
            elif sentence := tokenise(line):
                documents[-1].append(sentence)
        return [document for document in documents if document]

    def _pairs(
        self, documents: list[Sentences], index: int
    ) -> Iterator[tuple[list[int], list[int], bool]]:
        draw, sentences, start = self._random, documents[index], 0
        target = draw.randint(2, self._room) if draw.random() < 0.1 else self._room
        while start < len(sentences):
            chunk = fill(sentences, start, target)
            split = draw.randint(1, len(chunk) - 1) if len(chunk) > 1 else 1
            first, second = joined(chunk[:split]), joined(chunk[split:])
            is_random = len(chunk) == 1 or draw.random() < 0.5
            if is_random:
                other = self._another(documents, index)
                second = joined(fill(other, draw.randrange(len(other)), target - len(first)))
            start += split if is_random else len(chunk)
            for _ in range(len(first) + len(second) - self._room):
                longer = first if len(first) > len(second) else second
                del longer[0 if draw.random() < 0.5 else -1]
            yield first, second, is_random

    def _another(self, documents: list[Sentences], index: int) -> Sentences:
        for _ in range(10):
            other = self._random.randrange(len(documents))
            if other != index:
                break
        return documents[other]

    def _masked(self, first: list[int], second: list[int], is_random: bool) -> Sample:
        ids, draw = self._vocabulary.ids, self._random
        tokens = [ids["[CLS]"], *first, ids["[SEP]"], *second, ids["[SEP]"]]
        original, boundary = np.array(tokens, np.int16), len(first) + 2
        places = [*range(1, boundary - 1), *range(boundary, len(tokens) - 1)]
        draw.shuffle(places)
        del places[min(self._recipe.max_predictions, max(1, round(len(tokens) * 0.15))) :]
        for place in places:
            if draw.random() < 0.8:
                tokens[place] = ids["[MASK]"]
            elif draw.random() >= 0.5:
                tokens[place] = draw.randrange(len(ids))
        positions = np.array(sorted(places), np.int16)
        segments = (np.arange(len(tokens)) >= boundary).astype(np.int8)
        masked = np.array(tokens, np.int16)
        return Sample(masked, segments, positions, original[positions], int(is_random))
