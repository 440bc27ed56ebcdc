"""Against files that Megatron wrote, and the order in which it reads them."""

import gzip
import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from support import settings, shared_data
from trainmark import InputError
from trainmark.data.text.megatron import open_indexed, writing_indexed
from trainmark.data.text.windows import Documents, Windows

TEXTS = [f"Text {number}:  naïve\n\n  café {'x' * number} " for number in range(40)]


def known_document(number):
    length = {7: 1, 40: 9000}.get(number, 5 + (37 * number**2 + 101 * number) % 700)
    return [(128255 + 7919 * number + 104729 * t + 31 * t * t) % 128256 for t in range(length)]


def write(index, documents, vocab_size=128_256):
    index.parent.mkdir(exist_ok=True)
    with writing_indexed(index, vocab_size) as writer:
        for ids in documents:
            writer.add(ids)
    return index


@pytest.fixture
def index(tmp_path):
    return write(tmp_path / "set/tiny_text_document.idx", map(known_document, range(64)))


def test_we_write_the_bytes_that_megatron_writes(index):
    for suffix in (".idx", ".bin"):
        theirs = shared_data(f"megatron/tiny_text_document{suffix}")
        assert index.with_suffix(suffix).read_bytes() == theirs.read_bytes()


@pytest.mark.parametrize(
    ("seed", "first", "last"),
    [(1234, [32559, 31445, 30393, 29403], 9135), (1235, [112903, 101435, 90029, 78685], 46727)],
)
def test_the_order_is_megatrons(index, seed, first, last):
    windows = Windows(open_indexed(index), 128, 128_256, seed)
    assert (len(windows), windows.read(0)[:4].tolist(), windows.read(0)[-1]) == (264, first, last)


@given(st.lists(st.integers(0, 30), min_size=1, max_size=20), st.integers(1, 12), st.integers(0, 9))
def test_each_pass_has_every_window_of_its_joined_documents_once(lengths, length, seed):
    lengths = np.array([*lengths, 13], np.int32)
    tokens, starts = np.arange(lengths.sum(), dtype=np.uint16), np.cumsum(lengths) - lengths
    windows = Windows(Documents("", tokens, lengths, 2 * starts), length, 999, seed)
    for number in (1, 0):
        order = windows.order(number).documents
        joined = [
            token for own in order for token in range(starts[own], starts[own] + lengths[own])
        ]
        expected = [joined[at : at + length + 1] for at in range(0, len(joined) - length, length)]
        read = [windows.read(number * len(windows) + own).tolist() for own in range(len(windows))]
        assert sorted(read) == sorted(expected)


def changed(data, place, new):
    return data[:place] + new + data[place + len(new) :]


@pytest.mark.parametrize(
    ("suffix", "damage", "words"),
    [
        (".bin", lambda data: data[:-4], "135,176 bytes.*describes 135,180"),
        (".bin", lambda data: data + data, "not a pair"),
        (".bin", lambda data: b"", "is empty"),
        (".bin", lambda data: b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (".idx", lambda data: data[:-8], "header says 1,322"),
        (".idx", lambda data: data[:20], "not an index"),
        (".idx", lambda data: b"<html>" * 9, "not an index"),
        (".idx", lambda data: changed(data, 9, b"\2"), "version 2"),
        (".idx", lambda data: changed(data, 17, b"\7"), "type 7"),
        (".idx", lambda data: changed(data, 17, b"\x08"), "damaged at document 1"),
        (".idx", lambda data: changed(data, 18, b"\xff" * 8), "must have 1 to"),
        (".idx", lambda data: changed(data, 34 + 4 * 5, b"\1"), "damaged at document 6"),
    ],
)
def test_a_damaged_pair_is_refused_with_its_cause(index, suffix, damage, words):
    file = index.with_suffix(suffix)
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(InputError, match=words):
        open_indexed(index)


def check(cli, data, *options):
    return cli("data", "check", "llama31_8b", "--data", data, "--set=max_length=128", *options)


def test_check_counts_tokens_and_finds_ids_beyond_the_vocabulary(cli, index):
    found = check(cli, index.parent, "--json").json
    assert (found["status"], found["train_tokens"] + found["eval_tokens"]) == ("success", 33_795)
    assert "held out" in found["unofficial_because"]
    ran = check(cli, index.with_suffix(".bin"), "--set=vocab_size=128255")
    assert (ran.code, "holds the id 128,255" in ran.out) == (1, True)
    cli("run", "llama31_8b", "--quick", "--data", index).refused("vocab_size")


def test_sets_are_found_by_name_and_never_guessed(cli, index, tmp_path):
    write(index.parent / "val/own.idx", [range(300)])
    assert check(cli, index.parent, "--json").json["eval_tokens"] == 300
    other = write(index.with_name("other.idx"), [range(200)])
    check(cli, index.parent).refused("several", "train_data")
    assert (
        check(cli, index.parent, f"--set=train_data={other}", "--json").json["train_tokens"] == 200
    )
    write(index.with_name("c4-train.en_6_text_document.idx"), [range(400)])
    found = check(cli, index.parent, "--json").json
    assert (found["train_tokens"], "not MLPerf's" in found["unofficial_because"]) == (400, True)
    (index.parent / "val/own.idx").unlink()
    check(cli, index.parent).refused("own.idx", "both")
    shutil.rmtree(index.parent)
    check(cli, tmp_path).refused("no training set", "data fetch")


@pytest.fixture
def tokenizer(tmp_path):
    """It loses no character, and is saved with a length at which it would cut."""
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    own = Tokenizer(models.BPE({letter: n for n, letter in enumerate(sorted(alphabet))}, []))
    own.pre_tokenizer, own.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    own.enable_truncation(8)
    own.save(str(tmp_path / "tokenizer.json"))
    return own


def prepared(cli, data, tokenizer, source="tokenizer.json"):
    ran = cli("data", "prepare", "llama31_8b", "--data", data, "--tokenizer", source, "--out=set")
    assert ran.code == 0, ran.err
    texts = []
    for name in ("train", "validation"):
        own = open_indexed(data.with_name("set") / f"{name}_text_document.idx")
        ids = np.split(own.tokens[:], np.cumsum(own.lengths)[:-1])
        texts.append([tokenizer.decode(each.tolist()) for each in ids])
    return texts


def test_json_lines_keep_every_character_and_then_train(cli, tokenizer, tmp_path):
    lines = "".join(json.dumps({"text": text}) + "\r\n" for text in [*TEXTS, ""])
    (tmp_path / "c4.json.gz").write_bytes(gzip.compress(lines.encode("utf-8-sig")))
    train, validation = prepared(cli, tmp_path / "c4.json.gz", tokenizer)
    assert (validation, sorted(train + validation)) == (TEXTS[::10], sorted(TEXTS))
    options = ["--quick", "--data=set", "--max-steps=1", "--json", *settings(max_length=16)]
    result = cli("run", "llama31_8b", *options).json
    assert result["eval_samples"] == (sum(len(text.encode()) for text in validation) - 1) // 16


def test_plain_text_has_blank_lines_between_documents(cli, tokenizer, tmp_path):
    (tmp_path / "book.txt").write_text("One. Two.\nThree.\n\n\nFour.\n", "utf-16", newline="\r\n")
    texts = prepared(cli, tmp_path / "book.txt", tokenizer, ".")
    assert texts == [["Four."], ["One. Two.\nThree."]]


def test_a_failed_preparation_leaves_no_set(cli, tokenizer, tmp_path):
    (tmp_path / "bad.jsonl").write_text('{"text": "a"}\n{"text": "b"}\n{"title": "c"}\n')
    command = ["data", "prepare", "llama31_8b", "--data=bad.jsonl", "--out=set"]
    cli(*command).refused("--tokenizer")
    cli(*command, "--tokenizer=./bad.jsonl").refused("not a tokenizer")
    cli(*command, "--tokenizer=tokenizer.json").refused("record 3")
    assert list((tmp_path / "set").iterdir()) == []


@pytest.mark.system
def test_a_tokenizer_from_the_hub(cli, tmp_path):
    (tmp_path / "book.txt").write_text("Held out.\n\nHello world")
    options = ["--data=book.txt", "--out=set", "--tokenizer=openai-community/gpt2"]
    assert cli("data", "prepare", "llama31_8b", *options).code == 0
    assert open_indexed(tmp_path / "set/train_text_document.idx").tokens[:].tolist() == [15496, 995]
