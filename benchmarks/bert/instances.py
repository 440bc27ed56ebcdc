"""Makes masked sentence pairs from documents, by the procedure of the BERT paper."""

import itertools
import random
from collections.abc import Iterator, Sequence

import numpy as np

from trainmark.benchmarks.bert.shards import Sample
from trainmark.data.text.documents import Document
from trainmark.data.text.wordpiece import Vocabulary

Sentences = list[list[int]]
_MASKED_SHARE = 0.15
_SHORT_SHARE = 0.1
_SPECIAL_TOKENS = 3


class InstanceMaker:
    def __init__(self, vocabulary: Vocabulary, max_length: int, max_predictions: int) -> None:
        self._vocabulary, self._tokenizer = vocabulary, vocabulary.tokenizer()
        self._tokenizer.encode_special_tokens = True  # "[MASK]" in the text is only text
        self._room, self._max_predictions = max_length - _SPECIAL_TOKENS, max_predictions
        self._random = random.Random()

    def make(self, documents: Sequence[Document], duplicates: int, seed: str) -> list[Sample]:
        self._random.seed(seed)
        tokenised = list(filter(None, map(self._tokenise, documents)))
        samples = [
            self._masked(*pair)
            for _ in range(duplicates)
            for index in range(len(tokenised))
            for pair in self._pairs(tokenised, index)
        ]
        self._random.shuffle(samples)
        return samples

    def _tokenise(self, document: Document) -> Sentences:
        encoded = (self._tokenizer.encode(line, add_special_tokens=False) for line in document)
        return [sentence.ids for sentence in encoded if len(sentence)]

    def _pairs(
        self, documents: list[Sentences], index: int
    ) -> Iterator[tuple[list[int], list[int], bool]]:
        draw, sentences = self._random, documents[index]
        target = draw.randint(2, self._room) if draw.random() < _SHORT_SHARE else self._room
        start = 0
        while start < len(sentences):
            chunk = fill(sentences, start, target)
            split = draw.randint(1, max(1, len(chunk) - 1))
            first = joined(chunk[:split])
            is_random = len(chunk) == 1 or draw.random() < 0.5
            if is_random:
                other = documents[
                    (index + draw.randrange(1, max(2, len(documents)))) % len(documents)
                ]
                second = joined(fill(other, draw.randrange(len(other)), target - len(first)))
            else:
                second = joined(chunk[split:])
            # Sentences that a random partner displaced start the next pair.
            start += split if is_random else len(chunk)
            yield *self._truncated(first, second), is_random

    def _truncated(self, first: list[int], second: list[int]) -> tuple[list[int], list[int]]:
        """Cut a pair to fit.

        The longer side loses tokens, each from its front or back at random.
        """
        keep_first = min(len(first), max(self._room - len(second), (self._room + 1) // 2))
        parts = []
        for part, keep in (
            (first, keep_first),
            (second, min(len(second), self._room - keep_first)),
        ):
            front = self._random.getrandbits(len(part) - keep).bit_count()
            parts.append(part[front : front + keep])
        return parts[0], parts[1]

    def _masked(self, first: list[int], second: list[int], is_random: bool) -> Sample:
        ids, draw = self._vocabulary.ids, self._random
        tokens = np.array([ids["[CLS]"], *first, ids["[SEP]"], *second, ids["[SEP]"]], np.int32)
        boundary = len(first) + 2
        candidates = [*range(1, boundary - 1), *range(boundary, len(tokens) - 1)]
        count = min(self._max_predictions, max(1, round(len(tokens) * _MASKED_SHARE)))
        positions = np.array(sorted(draw.sample(candidates, count)), np.int16)
        labels = tokens[positions]
        for position in positions:
            chance = draw.random()
            if chance < 0.8:
                tokens[position] = ids["[MASK]"]
            elif chance < 0.9:
                tokens[position] = draw.randrange(len(self._vocabulary.tokens))
        segments = (np.arange(len(tokens)) >= boundary).astype(np.int8)
        return Sample(tokens, segments, positions, labels, int(is_random))


def fill(sentences: Sentences, start: int, target: int) -> Sentences:
    """Return at least one sentence from `start`, and more until they reach `target` tokens."""
    end, length = start + 1, len(sentences[start])
    while end < len(sentences) and length < target:
        length, end = length + len(sentences[end]), end + 1
    return sentences[start:end]


def joined(sentences: Sentences) -> list[int]:
    return list(itertools.chain.from_iterable(sentences))
