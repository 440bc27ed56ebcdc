"""`data prepare` on text and tokenizers as people have them."""

import gzip
import json
import os
import threading
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from trainmark.data.text.documents import read_texts
from trainmark.data.text.megatron import open_indexed
from trainmark.data.text.sources import split_by_name

TEXTS = [f"Text {number}:  naïve\n\n  café " for number in range(20)]
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def json_lines(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def zstd(raw):
    """By another implementation than the reader's, in two frames as pzstd writes them."""
    return b"".join(pyarrow.compress(part, "zstd", asbytes=True) for part in (raw[:50], raw[50:]))


def parquet(**columns):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.table(columns), sink, row_group_size=7)
    return sink.getvalue().to_pybytes()


def arrow(**columns):
    sink, table = pyarrow.BufferOutputStream(), pyarrow.table(columns)
    with pyarrow.ipc.new_stream(sink, table.schema) as stream:
        stream.write_table(table)
    return sink.getvalue().to_pybytes()


def save(files, folder="raw"):
    for name, contents in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(contents)


def listed(ran):
    return {group["reason"] or group["use"]: group["names"] for group in ran.json["inputs"]}


@pytest.fixture
def tokenizer(tmp_path):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    lossless = Tokenizer(models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    lossless.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    lossless.decoder = decoders.ByteLevel()
    lossless.save(str(tmp_path / "tokenizer.json"))
    return lossless


@pytest.fixture
def prepare(cli, tokenizer):
    def run(*options, data="raw", out="set", source="tokenizer.json"):
        paths = [f"--data={data}", f"--out={out}", f"--tokenizer={source}"]
        return cli("data", "prepare", "llama31_8b", *paths, *options)

    return run


@pytest.fixture
def stored(tokenizer):
    def texts(split, folder="set"):
        documents = open_indexed(Path(folder, f"{split}_text_document.idx"))
        ids = np.split(documents.tokens[:], np.cumsum(documents.lengths)[:-1])
        return [tokenizer.decode(document.tolist()) for document in ids]

    return texts


FORMATS = {
    "source.jsonl": json_lines(TEXTS),
    "source/notice.jsonl": json_lines(TEXTS),
    "00.jsonl.zst": zstd(json_lines(TEXTS)),
    "windows.JSONL.ZSTD": zstd(json_lines(TEXTS).decode().replace("\n", "\r\n").encode("utf-16")),
    "train-00000-of-00001.parquet": parquet(id=range(21), text=[*TEXTS, None]),
    "data-00000-of-00001.arrow": arrow(text=TEXTS),
}


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_its_documents_exactly(prepare, stored, name):
    save({name: FORMATS[name]})
    assert listed(prepare("--json")) == {"training": [name]}
    assert stored("validation") == TEXTS[::10]
    assert stored("train") == TEXTS[1:10] + TEXTS[11:]


def test_zstd_with_the_longest_window_is_read(tmp_path):
    text = b"One document."
    # By RFC 8878: the magic number, no flags, a window of 2 GiB, and one last raw block.
    frame = b"\x28\xb5\x2f\xfd\x00" + bytes([21 << 3]) + (len(text) << 3 | 1).to_bytes(3, "little")
    (tmp_path / "a.zst").write_bytes(frame + text)
    assert list(read_texts(tmp_path / "a.zst")) == ["One document."]


def test_text_from_a_pipe_keeps_its_start(prepare, stored):
    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_bytes, args=[json_lines(TEXTS)], daemon=True).start()
    assert prepare(data="pipe").code == 0
    assert stored("validation") == TEXTS[::10]


@pytest.mark.parametrize(
    "names",
    [
        ["c4-train.00000-of-00001.json", "c4-validation.00000-of-00001.json", "c4-test.json"],
        ["train/00.jsonl", "val/00.jsonl", "test/00.jsonl"],
        ["interval-contest.jsonl", "HeldOut.jsonl", "testset.jsonl"],
    ],
)
def test_the_users_split_is_kept(prepare, stored, names):
    train, validation, test = names
    save({train: json_lines(TEXTS), validation: json_lines("VW"), test: json_lines("T")})
    found = listed(prepare("--json"))
    assert found == {"training": [train], "validation": [validation], "test set": [test]}
    assert stored("train") == TEXTS
    assert stored("validation") == ["V", "W"]


NAME_PARTS = st.sampled_from(["train_", "train/", "val-", "val/", "test.", "test/", "dev7", "x_"])


@given(st.lists(st.lists(NAME_PARTS, min_size=1, max_size=3).map("".join), max_size=5))
def test_every_file_has_one_use_and_validation_is_never_trained_on(names):
    root = Path(__file__).parent
    splits = split_by_name(root, [root / name for name in names])
    assert sorted(file for files in splits for file in files) == sorted(root / n for n in names)
    assert splits.validation == [root / name for name in names if "val" in name or "dev" in name]


def test_what_is_left_out_is_listed_with_its_reason(prepare, stored):
    others = {
        "note": ["LICENSE-MIT", "README.md", "SOURCE.md"],
        "metadata": ["_SUCCESS", "dataset_info.json", "state.json"],
        "checksums": ["SHA256SUMS", "a.jsonl.md5"],
        "part of a tokenizer": ["merges.txt", "tokenizer.json"],
        "cache or lock": ["cache-0a1b.arrow"],
        "script, log or picture": ["download.sh"],
    }
    save({name: b"Stray words." for names in others.values() for name in names})
    save({"a.jsonl": json_lines(TEXTS), "a.jsonl.gz": gzip.compress(json_lines(TEXTS))})
    save({"source.txt": b"Real text."})
    Path("raw/latest.jsonl").symlink_to("a.jsonl")
    assert listed(prepare("--json")) == {
        "training": ["a.jsonl", "source.txt"],
        "link to another file here, or its compressed copy": ["a.jsonl.gz", "latest.jsonl"],
        **others,
    }
    assert sorted(stored("train") + stored("validation")) == sorted([*TEXTS, "Real text."])


def test_a_jobs_output_beside_the_text_is_no_input(prepare):
    save({"a.txt": b"One.\n\nTwo.", "slurm-7.out": b"Reading"})
    assert listed(prepare("--json")) == {"training": ["a.txt"], "output of a job": ["slurm-7.out"]}
    save({"slurm-8.out": b"Reading"})
    again = prepare()
    assert again.code == 0
    assert "has changed" not in again.err


def test_a_long_listing_is_cut_short_but_counted(prepare):
    save({f"{number:03d}.txt": b"Text." for number in range(250)} | {"test.txt": b"Text."})
    training, _ = prepare("--json").json["inputs"]
    assert training["count"] == 250
    assert len(training["names"]) == 100
    first, second, *_ = prepare(out="again").out.splitlines()
    assert first.endswith("008.txt, 009.txt and 240 more")
    assert second.split() == ["left", "out", "test.txt", "(test", "set)"]


@pytest.mark.parametrize(("data", "out"), [("raw", "raw"), ("raw/a.jsonl", "raw"), ("raw", ".")])
def test_input_may_lie_under_out(prepare, stored, data, out):
    save({"a.jsonl": json_lines(TEXTS)})
    assert prepare(data=data, out=out).code == 0
    assert sorted(stored("train", out) + stored("validation", out)) == sorted(TEXTS)
    assert listed(prepare("--json", out="again"))["training"] == ["a.jsonl"]


GZIPPED = gzip.compress(json_lines(TEXTS))


@pytest.mark.parametrize(
    ("name", "contents", "words"),
    [
        ("b.txt", POINTER, "is a Git LFS pointer"),
        ("b.json.gz", POINTER, "is a Git LFS pointer"),
        ("b.jsonl.zst", POINTER, "is a Git LFS pointer"),
        ("b.parquet", POINTER, "is a Git LFS pointer"),
        ("b.jsonl.zst", FORMATS["00.jsonl.zst"][:-9], "Copy it again"),
        ("b.jsonl.zst", b"<html>", "Copy it again"),
        ("b.json.gz", GZIPPED[:10] + b"\xff" * 9 + GZIPPED[19:], "Copy it again"),
        ("b.parquet", parquet(text=TEXTS)[:-9], "download it again"),
        ("b.parquet", parquet(id=[1], content=["a"]), 'named "text", and has id, content'),
        ("b.parquet", parquet(text=[1]), "holds int64"),
        ("b.tar.gz", GZIPPED, "Unpack it"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_is_refused_with_its_cause(prepare, name, contents, words):
    save({"a.jsonl": json_lines(TEXTS), name: contents})
    prepare().refused(name, words)
    prepare(data=f"raw/{name}").refused(name, words)


def test_too_little_text_is_refused_with_its_cause(prepare):
    save({"README.md": b"Words.", "val.jsonl": b""})
    prepare().refused("no text to train on", "README.md: note", "val.jsonl: named for validation")
    save({"a.jsonl": json_lines(TEXTS)})
    prepare().refused("validation files (val.jsonl) hold no text")


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"tokenizer.model": b"AA== 0\nAQ== 1\n"}, ["tiktoken", "no tokenizer.json", "hub name"]),
        ({"vocab.json": b"{}", "merges.txt": b""}, ["vocab.json and merges.txt", "hub name"]),
        ({"tokenizer.model": POINTER}, ["Git LFS pointer"]),
        ({"tokenizer.json": POINTER}, ["Git LFS pointer"]),
    ],
)
def test_another_format_of_tokenizer_is_named(prepare, files, words):
    save({"a.jsonl": json_lines(TEXTS)})
    save(files, "model")
    prepare(source="model").refused(*words)
    prepare(source=f"model/{next(iter(files))}").refused(*words)
