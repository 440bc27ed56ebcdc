"""Hugging Face's flat forms give the questions of the official, nested one."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from trainmark import InputError
from trainmark.benchmarks.squad.questions import find_files, read_questions

CONTEXT = "He took two\u2028lambs, and one ewe."
ANSWERS = {"q1": [("two", 8), ("one", 23)], "q2": []}
ROWS = [
    {
        "id": key,
        "title": "Sheep",
        "context": CONTEXT,
        "question": "How many?",
        "answers": {
            "text": [answer[0] for answer in found],
            "answer_start": [answer[1] for answer in found],
        },
    }
    for key, found in ANSWERS.items()
]
LINES = "\r\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)


@pytest.fixture
def official(tmp_path):
    asked = [
        {
            "id": key,
            "question": "How many?",
            "answers": [{"text": text, "answer_start": start} for text, start in found],
        }
        for key, found in ANSWERS.items()
    ]
    document = {"data": [{"paragraphs": [{"context": CONTEXT, "qas": asked}]}]}
    (tmp_path / "official").write_text(json.dumps(document))
    return read_questions(tmp_path / "official").questions


def found_in(root):
    return read_questions(*find_files(root, "dev", "2.0")).questions


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("validation.jsonl", LINES),
        ("dev.json", LINES + "\n\n"),
        ("dev.json", json.dumps(ROWS)),
        ("dev.json", json.dumps({"version": "1", "data": ROWS})),
    ],
)
def test_rows_as_json(tmp_path, official, name, text):
    (tmp_path / name).write_text(text, encoding="utf-8-sig")
    assert found_in(tmp_path) == official


def test_rows_as_parquet_in_parts(tmp_path, official):
    (tmp_path / "plain_text").mkdir()
    parts = [tmp_path / f"plain_text/validation-0000{n}-of-00002.parquet" for n in range(2)]
    for number, part in enumerate(parts):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS).slice(number, 1), part)
    assert found_in(tmp_path) == official
    parts[1].unlink()
    with pytest.raises(InputError, match="only some parts"):
        found_in(tmp_path)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (LINES[:-9], "line 2"),
        (LINES.replace("[8, 23]", "[8]"), "answers to question q1"),
        (LINES + "\n7", r"paragraphs\[2\]"),
    ],
)
def test_a_bad_row_is_named(tmp_path, text, said):
    (tmp_path / "dev.jsonl").write_text(text)
    with pytest.raises(InputError, match=said):
        found_in(tmp_path)
