"""Cuts each question's context into sliding windows, and caches the result."""

import hashlib
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainmark.benchmarks.squad.questions import Question, QuestionSet
from trainmark.benchmarks.squad.recipe import SquadRecipe
from trainmark.data.text.packing import Ints
from trainmark.errors import InputError
from trainmark.files import cache_folder, replacing

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Windows:
    """The windows of all questions, in flat arrays.

    Window `i` has the tokens from `starts[i]` to `starts[i + 1]`.
    """

    starts: Ints
    questions: Ints
    #: The answer's first and last token in the window; both 0 if it is not there.
    answers: Ints
    tokens: Ints
    segments: Ints
    #: Each token's characters in the context, or -1. Kept for evaluation only, as is `may_begin`.
    spans: Ints
    #: True in the one window that gives a token the most context.
    may_begin: Ints

    def __len__(self) -> int:
        return len(self.questions)

    def of(self, index: int) -> slice:
        return slice(self.starts[index], self.starts[index + 1])


class _Template(NamedTuple):
    """A tokenizer's special tokens before, between and after a pair, and the segments it uses."""

    before: list[int]
    between: list[int]
    after: list[int]
    question_segment: int
    context_segment: int


def cached_windows(
    questions: QuestionSet, tokenizer: Any, recipe: SquadRecipe, training: bool
) -> tuple[Windows, bool]:
    """Return the windows, and whether they came from the cache."""
    sizes = (recipe.max_length, recipe.doc_stride, recipe.max_query_length)
    key = repr((FORMAT_VERSION, questions.fingerprint, tokenizer.to_str(), sizes, training))
    digest = hashlib.sha256(key.encode()).hexdigest()
    named = recipe.train_cache if training else recipe.eval_cache
    path = Path(named) if named else cache_folder() / "squad" / f"{digest[:32]}.npz"
    if named and path.exists() and not _is_cache(path):
        raise InputError(f"{path} is not a feature cache of trainmark. Name another file.")
    unreadable = suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile)
    if recipe.cache == "use":
        with unreadable, np.load(path) as stored:
            if stored["digest"] == digest:
                return Windows(*(stored[field.name] for field in fields(Windows))), True
    windows = make_windows(questions, tokenizer, recipe, training)
    if recipe.cache == "skip":
        return windows, False
    # A read-only home is no reason to fail.
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial, partial.open("wb") as file:
            np.savez(file, digest=digest, **vars(windows))
    return windows, False


def _is_cache(path: Path) -> bool:
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return "digest.npy" in archive.namelist()
    return False


def make_windows(
    questions: QuestionSet, tokenizer: Any, recipe: SquadRecipe, training: bool
) -> Windows:
    template = _template_of(tokenizer)

    @lru_cache(maxsize=4)
    def encode(text: str) -> tuple[list[int], Ints]:
        encoded = tokenizer.encode(text, add_special_tokens=False)
        return encoded.ids, np.array(encoded.offsets, np.int32).reshape(-1, 2)

    rows = [
        (number, *window)
        for number, question in enumerate(questions.questions)
        for window in _windows_of(question, encode, template, recipe, training)
    ]
    numbers, answers, *ragged = zip(*rows, strict=True)
    starts = np.cumsum([0, *map(len, ragged[0])])
    return Windows(starts, np.array(numbers), np.array(answers), *map(np.concatenate, ragged))


def _windows_of(
    question: Question, encode: Any, template: _Template, recipe: SquadRecipe, training: bool
) -> Iterator[tuple[Any, ...]]:
    context, offsets = encode(question.context)
    asked = encode(question.text.strip())[0][: recipe.max_query_length]
    head = [*template.before, *asked, *template.between]
    room = recipe.max_length - len(head) - len(template.after)
    step = min(room, recipe.doc_stride)
    firsts = range(0, max(1, len(context) - room + step), step)
    answer = _answer_tokens(question, offsets) if training and question.answers else None
    best_window = None if training else _best_windows(len(context), firsts, room)
    for number, first in enumerate(firsts):
        end = min(first + room, len(context))
        tokens = np.array([*head, *context[first:end], *template.after], np.int32)
        segments = np.full(len(tokens), template.context_segment, np.int8)
        segments[: len(head)] = template.question_segment
        target = (0, 0)
        if answer and first <= answer[0] and answer[1] < end:
            target = (answer[0] - first + len(head), answer[1] - first + len(head))
        kept = 0 if training else len(tokens)
        spans, may_begin = np.full((kept, 2), -1, np.int32), np.zeros(kept, bool)
        if best_window is not None:
            inside = slice(len(head), len(head) + end - first)
            spans[inside], may_begin[inside] = offsets[first:end], best_window[first:end] == number
        yield target, tokens, segments, spans, may_begin


def _answer_tokens(question: Question, offsets: Ints) -> tuple[int, int] | None:
    start = question.answer_start
    overlaps = (offsets[:, 1] > start) & (offsets[:, 0] < start + len(question.answers[0]))
    covering = np.flatnonzero(overlaps)
    return (int(covering[0]), int(covering[-1])) if len(covering) else None


def _best_windows(length: int, firsts: range, room: int) -> Ints:
    """Return for each token the window in which its shorter side has the most context."""
    best, most = np.zeros(length, np.int32), np.full(length, -1.0)
    for number, first in enumerate(firsts):
        places = np.arange(first, min(first + room, length))
        context = np.minimum(places - first, places[::-1] - first) + 0.01 * len(places)
        is_better = context > most[places]
        best[places[is_better]], most[places[is_better]] = number, context[is_better]
    return best


def _template_of(tokenizer: Any) -> _Template:
    pair = tokenizer.encode("a", "b")
    owners = pair.sequence_ids
    first, second = ([i for i, owner in enumerate(owners) if owner == side] for side in (0, 1))
    return _Template(
        pair.ids[: first[0]],
        pair.ids[first[-1] + 1 : second[0]],
        pair.ids[second[-1] + 1 :],
        pair.type_ids[first[0]],
        pair.type_ids[second[0]],
    )
