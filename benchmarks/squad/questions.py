"""Finds, reads and validates SQuAD files, in the official nested form or as flat rows."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from trainmark.data.tables import TABLE_SUFFIXES, table_batches
from trainmark.errors import InputError, abridge
from trainmark.files import MEBIBYTE, encodable, read_text, visible_entries

LIMIT_BYTES = 1024 * MEBIBYTE
_PREFIXES = {"train": ("train",), "dev": ("dev", "val", "eval")}
#: Where a folder has several, the first is used.
_SUFFIXES = (".json", ".jsonl", *TABLE_SUFFIXES)
_HUB_FOLDERS = ("plain_text", "squad_v2", "data")
_PART = re.compile(r"-\d+-of-(\d+)")
_NEARBY_CHARACTERS = 3
Shape = TypeVar("Shape")


class _Answer(msgspec.Struct):
    text: str


class _Offset(msgspec.Struct):
    answer_start: int


class _Entry(msgspec.Struct):
    id: str | int
    question: str
    is_impossible: Any = False
    #: Checked only where the question can be answered.
    answers: Any = None


class _Paragraph(msgspec.Struct):
    context: str
    qas: list[_Entry]


class _Article(msgspec.Struct):
    paragraphs: list[_Paragraph]


class _Document(msgspec.Struct):
    data: list[_Article]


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


def read_questions(path: Path, *more_parts: Path) -> QuestionSet:
    parts = (_questions(read_nested(part), part) for part in (path, *more_parts))
    questions = tuple(question for part in parts for question in part)
    if not questions:
        raise InputError(f"{path} holds no questions. Name a SQuAD file.")
    if repeated := [key for key, n in Counter(item.id for item in questions).items() if n > 1]:
        raise InputError(f"{path} repeats the question ids {abridge(repeated)}. Make them unique.")
    return QuestionSet(str(path), questions)


def _questions(contents: Any, path: Path) -> Iterator[Question]:
    for article in _validated(contents, _Document, path).data:
        for paragraph in article.paragraphs:
            context = encodable(paragraph.context)
            for entry in paragraph.qas:
                key = encodable(str(entry.id))
                texts, start = _answers(entry, f"{path}, in the answers to question {key},")
                yield Question(key, encodable(entry.question), context, texts, start)


def _answers(entry: _Entry, where: str) -> tuple[tuple[str, ...], int]:
    """Return the answers' texts, and where the first begins. Only that one needs an offset."""
    if entry.is_impossible is True:
        return (), 0
    answers = _validated(entry.answers, list[_Answer], where)
    start = _validated(entry.answers[0], _Offset, where).answer_start if answers else 0
    return tuple(encodable(answer.text) for answer in answers), start


def _validated(value: Any, kind: type[Shape], where: object) -> Shape:
    try:
        # Not strictly, because exports from spreadsheets write 8.0 or "8".
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{where} does not follow SQuAD's format: {error}. Correct it.") from None


def find_files(root: Path, split: str, version: str) -> list[Path]:
    """Return the file of a split, or its parts."""
    if root.is_file():
        if split == "dev":
            return [root]
        raise InputError(f"{root} is one file. Name a folder with train-*.json and dev-*.json.")
    found = _candidates(root, split)
    found = [path for path in found if version in path.name] or found
    parts = [_PART.search(path.name) for path in found]
    if found and all(parts):
        if {int(part[1]) for part in parts if part} != {len(found)}:
            raise InputError(
                f"{root} has only some parts of {split}: {abridge(found)}. Add the rest."
            )
    elif len(found) != 1:
        names = abridge(path.name for path in found)
        problem = f"several candidates ({names}) for" if found else "no"
        raise InputError(f"{root} has {problem} {split}-v{version}.json. Keep exactly one there.")
    return found


def _candidates(root: Path, split: str) -> list[Path]:
    for folder in filter(Path.is_dir, (root, *(root / name for name in _HUB_FOLDERS))):
        entries = visible_entries(folder)
        named = [
            Path(entry) for entry in entries if entry.name.lower().startswith(_PREFIXES[split])
        ]
        for suffix in _SUFFIXES:
            if found := [path for path in named if path.suffix.lower() == suffix]:
                return found
        # As `save_to_disk` leaves them.
        if found := sorted(file for saved in named for file in saved.glob("data-*.arrow")):
            return found
    return []


def read_nested(path: Path) -> Any:
    """Return a file's contents as the official files have them, not yet validated."""
    if path.suffix.lower() in TABLE_SUFFIXES:
        return _nested(_table_rows(path))
    values = _json_values(path)
    rows = values[0] if len(values) == 1 else values
    if isinstance(rows, dict):
        rows = rows.get("data", [rows])
    is_flat = (
        isinstance(rows, list) and rows and isinstance(rows[0], dict) and "question" in rows[0]
    )
    return _nested(rows) if is_flat or len(values) != 1 else values[0]


def _table_rows(path: Path) -> list[Any]:
    rows, size = [], 0
    for batch in table_batches(path):
        size += batch.nbytes
        if size > LIMIT_BYTES:
            raise InputError(f"{path} unpacks to over {LIMIT_BYTES:,} bytes. Is it the right file?")
        rows += batch.to_pylist()
    return rows


def _json_values(path: Path) -> list[Any]:
    """Parse a file that holds one JSON document, or one on each line."""
    text, decoder, blanks = read_text(path, LIMIT_BYTES), json.JSONDecoder(), re.compile(r"\s*")
    values, position = [], 0
    try:
        while (space := blanks.match(text, position)) and space.end() < len(text):
            value, position = decoder.raw_decode(text, space.end())
            values.append(value)
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}. Restore or correct it.") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply. Is it the right file?") from None
    return values


def _nested(rows: list[Any]) -> dict[str, Any]:
    """Turn each row into a paragraph, so that the paragraph which a message names is the row."""
    return {"data": [{"paragraphs": list(map(_paragraph, rows))}]}


def _paragraph(row: Any) -> Any:
    if not isinstance(row, dict):
        return row
    answers = row.get("answers")
    if isinstance(answers, dict):
        texts, starts = answers.get("text"), answers.get("answer_start")
        if isinstance(texts, list) and isinstance(starts, list) and len(texts) == len(starts):
            pairs = zip(texts, starts, strict=True)
            answers = [{"text": text, "answer_start": start} for text, start in pairs]
    return {"context": row.get("context"), "qas": [{**row, "answers": answers}]}
