"""Reads and validates SQuAD files."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from trainmark.errors import InputError, abridge
from trainmark.files import MEBIBYTE, read_json, visible_entries

LIMIT_BYTES = 1024 * MEBIBYTE
_PREFIXES = {"train": ("train",), "dev": ("dev", "val", "eval")}
_NEARBY_CHARACTERS = 3


@dataclass(frozen=True)
class Question:
    id: str
    text: str
    context: str
    #: Empty if the question has no answer in its context.
    answers: tuple[str, ...]
    #: Where the first answer begins.
    answer_start: int


@dataclass(frozen=True)
class QuestionSet:
    source: str
    questions: tuple[Question, ...]

    def __len__(self) -> int:
        return len(self.questions)

    @cached_property
    def has_unanswerable(self) -> bool:
        return any(not question.answers for question in self.questions)

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for question in self.questions:
            digest.update(repr(question).encode())
        return digest.hexdigest()[:16]

    def check_version(self, version: str) -> None:
        if self.has_unanswerable and version == "1.1":
            first = next(question for question in self.questions if not question.answers)
            raise InputError(
                f"{self.source}: question {first.id} has no answer, so this is SQuAD 2.0, but "
                "the recipe is for 1.1. Add --set version=2.0."
            )

    def with_true_offsets(self) -> tuple["QuestionSet", list[str]]:
        """Mend each offset whose intent is certain, and describe the others."""
        mended, problems = [], []
        for question in self.questions:
            start = _true_start(question) if question.answers else 0
            if start is None:
                problems.append(
                    f"{self.source}: the answer {question.answers[0]!r:.60} of question "
                    f"{question.id} is not at offset {question.answer_start} of its context."
                )
            is_same = start in (None, question.answer_start)
            mended.append(question if is_same else replace(question, answer_start=start or 0))
        return QuestionSet(self.source, tuple(mended)), problems


def _true_start(question: Question) -> int | None:
    answer, context, stated = question.answers[0], question.context, question.answer_start
    if not answer.strip():
        return None
    for start in sorted(range(-_NEARBY_CHARACTERS, _NEARBY_CHARACTERS + 1), key=abs):
        if stated + start >= 0 and context.startswith(answer, stated + start):
            return stated + start
    return context.find(answer) if context.count(answer) == 1 else None


def find_file(root: Path, split: str, version: str) -> Path:
    if root.is_file():
        if split == "dev":
            return root
        raise InputError(f"{root} is one file. Name a folder with train-*.json and dev-*.json.")
    names = [entry.name for entry in visible_entries(root) if entry.name.lower().endswith(".json")]
    found = [name for name in names if name.lower().startswith(_PREFIXES[split])]
    found = [name for name in found if version in name] or found
    if len(found) != 1:
        problem = f"several candidates ({abridge(found)}) for" if found else "no"
        raise InputError(f"{root} has {problem} {split}-v{version}.json. Keep exactly one there.")
    return root / found[0]


def read_questions(path: Path) -> QuestionSet:
    questions = tuple(_questions(read_json(path, LIMIT_BYTES), path))
    if not questions:
        raise InputError(f"{path} holds no questions. Name a SQuAD file.")
    if repeated := [key for key, n in Counter(item.id for item in questions).items() if n > 1]:
        raise InputError(f"{path} repeats the question ids {abridge(repeated)}. Make them unique.")
    return QuestionSet(str(path), questions)


def _questions(document: Any, path: Path) -> Iterator[Question]:
    def field(record: Any, key: str, kind: Any) -> Any:
        value = record.get(key) if isinstance(record, dict) else None
        if kind is int and re.fullmatch(r"-?\d{1,12}(\.0+)?", str(value)):
            return int(float(str(value)))  # exports from spreadsheets write 8.0 or "8"
        if not isinstance(value, kind):
            raise InputError(f"{path}: {place} has no valid {key!r}. Follow SQuAD's format.")
        # Half a surrogate pair is valid JSON, but no tokenizer takes it.
        return value.encode(errors="replace").decode() if isinstance(value, str) else value

    place = "the top level"
    for article_number, article in enumerate(field(document, "data", list)):
        place = f"data[{article_number}]"
        for paragraph_number, paragraph in enumerate(field(article, "paragraphs", list)):
            place = paragraph_place = f"data[{article_number}].paragraphs[{paragraph_number}]"
            context = field(paragraph, "context", str)
            for number, entry in enumerate(field(paragraph, "qas", list)):
                place = f"{paragraph_place}.qas[{number}]"
                key, text = str(field(entry, "id", str | int)), field(entry, "question", str)
                place = f"question {key}"
                answers = (
                    [] if entry.get("is_impossible") is True else field(entry, "answers", list)
                )
                texts = tuple(field(answer, "text", str) for answer in answers)
                start = field(answers[0], "answer_start", int) if answers else 0
                yield Question(key, text, context, texts, start)
