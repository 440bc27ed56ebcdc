"""Against files that Megatron wrote, and the order in which it reads them."""

import gzip
import json
import resource
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import settings as search_settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from support import settings, shared_data
from trainmark import InputError
from trainmark.data.text.megatron import open_indexed, writing_indexed
from trainmark.data.text.windows import Documents, Windows
from trainmark.hardware.page_cache import evict_files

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
    assert len(windows) == 264
    assert windows.read(0)[:4].tolist() == first
    assert windows.read(0)[-1] == last


@given(st.lists(st.integers(0, 30), min_size=1, max_size=20), st.integers(1, 12), st.integers(0, 9))
def test_each_pass_has_every_window_of_its_joined_documents_once(lengths, length, seed):
    lengths = np.array([*lengths, 13], np.int32)
    tokens, starts = np.arange(lengths.sum(), dtype=np.uint16), np.cumsum(lengths) - lengths
    windows = Windows(Documents("", tokens, lengths, 2 * starts), length, 999, seed)
    for number in (1, 0):
        order = windows.order(number).documents
        joined = []
        for document in order:
            joined += range(starts[document], starts[document] + lengths[document])
        expected = [joined[at : at + length + 1] for at in range(0, len(joined) - length, length)]
        read = [windows.read(number * len(windows) + at).tolist() for at in range(len(windows))]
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
    assert found["status"] == "success"
    assert found["train_tokens"] + found["eval_tokens"] == 33_795
    assert "held out" in found["unofficial_because"]
    ran = check(cli, index.with_suffix(".bin"), "--set=vocab_size=128255")
    assert ran.code == 1
    assert "holds the id 128,255" in ran.out
    cli("run", "llama31_8b", "--quick", "--data", index).refused("vocab_size")


def test_sets_are_found_by_name_and_never_guessed(cli, index, tmp_path):
    write(index.parent / "val/mine.idx", [range(300)])
    assert check(cli, index.parent, "--json").json["eval_tokens"] == 300
    other = write(index.with_name("other.idx"), [range(200)])
    check(cli, index.parent).refused("several", "train_data")
    assert (
        check(cli, index.parent, f"--set=train_data={other}", "--json").json["train_tokens"] == 200
    )
    write(index.with_name("c4-train.en_6_text_document.idx"), [range(400)])
    found = check(cli, index.parent, "--json").json
    assert found["train_tokens"] == 400
    assert "not MLPerf's" in found["unofficial_because"]
    (index.parent / "val/mine.idx").unlink()
    check(cli, index.parent).refused("mine.idx", "both")
    shutil.rmtree(index.parent)
    check(cli, tmp_path).refused("no training set", "data fetch")


@search_settings(max_examples=25)
@given(st.lists(st.lists(st.integers(0, 9), max_size=4), max_size=5), st.integers(1, 12))
def test_shards_give_the_windows_of_their_merged_pair(shard_lengths, length):
    ids = iter(range(999))
    # A shard without tokens is passed over, with any empty documents that it lists.
    shard_lengths = [lengths if any(lengths) else [] for lengths in [*shard_lengths, [13]]]
    shards = [[[next(ids) for _ in range(n)] for n in lengths] for lengths in shard_lengths]
    with tempfile.TemporaryDirectory() as folder:
        parts = [write(Path(folder, f"{n}.idx"), shard) for n, shard in enumerate(shards)]
        merged = write(Path(folder, "all.idx"), (ids for shard in shards for ids in shard))
        joined, whole = (Windows(open_indexed(*set_), length, 999, 1) for set_ in (parts, [merged]))
        assert len(joined) == len(whole)
        for place in range(len(whole)):
            on_disk = [
                np.fromfile(path, "<i4", size // 4, offset=offset)
                for path, offset, size, _ in joined.extents(place, 1)
            ]
            window = whole.read(place).tolist()
            assert joined.read(place).tolist() == np.concatenate(on_disk).tolist() == window


def counts(cli, data, *options):
    found = check(cli, data, "--json", *options).json
    return found["train_tokens"], found["eval_tokens"]


def test_a_three_way_split_leaves_out_the_test_set_and_a_prefix_names_a_pair(cli, tmp_path):
    for split, length in (("train", 200), ("val", 300), ("test", 400)):
        write(tmp_path / f"set/mine.en_{split}_text_document.idx", [range(length)] * 10)
    assert counts(cli, "set") == (2000, 3000)
    assert counts(cli, "set/mine.en_train_text_document") == (1800, 200)
    assert counts(cli, "set/mine.en_test_text_document") == (3600, 400)
    check(cli, "set/mine").refused("does not exist")
    assert evict_files(tmp_path / "set/mine.en_val_text_document.idx") == (2, 2)


@pytest.mark.parametrize(
    "names",
    [
        ["00000_tokens", "00001_tokens", "00002_tokens"],
        ["part9/data", "part10/data", "part11/data"],
        ["3fa85f6457b1", "b7e23ec29af2", "000000000012"],
    ],
)
def test_numbered_pairs_are_one_set_and_an_empty_one_does_no_harm(cli, tmp_path, names):
    (tmp_path / "set").mkdir()
    first, _, last = (
        write(tmp_path / f"set/{name}.idx", [range(200)] * count)
        for name, count in zip(names, (4, 0, 6), strict=True)
    )
    assert counts(cli, "set") == (1800, 200)
    assert counts(cli, "set", f"--set=validation_data={first}") == (1200, 800)
    write(last, [[128_256] * 200] * 6)
    assert f"{names[-1]}.bin holds the id 128,256" in check(cli, "set").out
    write(last, [range(200)], vocab_size=999)
    check(cli, "set").refused("int32", "uint16", "not of one set")


@pytest.mark.parametrize("names", [["c4_v1", "c4_v2"], ["llama2", "llama3"], ["books", "code"]])
def test_pairs_of_unlike_names_are_joined_only_on_request(cli, tmp_path, names):
    for name in [*names, "val_0", "val_1", "test"]:
        write(tmp_path / f"set/{name}.idx", [range(200)])
    check(cli, "set").refused("several sets", "train_data=FOLDER")
    assert counts(cli, "set", "--set=train_data=set") == (400, 400)


def test_of_all_of_c4_only_the_references_two_pairs_are_read(cli, tmp_path):
    for part in range(8):
        write(tmp_path / f"c4/c4-train.en_{part}_text_document.idx", [range(200 + part)])
    write(tmp_path / "c4/c4-validation.en_text_document.idx", [range(900)])
    write(tmp_path / "c4/c4-validation-91205-samples.en_text_document.idx", [range(300)])
    assert counts(cli, "c4") == (206, 300)


def test_more_pairs_than_may_be_open_are_read(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    first = write(tmp_path / "0.idx", [[7]])
    indexes = [tmp_path / f"{number}.idx" for number in range(1, 401)]
    for index in indexes:
        for suffix in (".idx", ".bin"):
            shutil.copy(first.with_suffix(suffix), index.with_suffix(suffix))
    in_use = len(list(Path("/proc/self/fd").iterdir()))
    resource.setrlimit(resource.RLIMIT_NOFILE, (in_use + 200, limits[1]))
    try:
        window = Windows(open_indexed(*indexes), 399, 8, seed=0).read(0)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert window.tolist() == [7] * 400


def test_a_run_on_shards_resumes_unless_they_were_changed(cli, tmp_path):
    def write_shards(order):
        for number, token in enumerate(order):
            write(tmp_path / f"set/train_{number}.idx", [[token] * 5000])

    write_shards([1, 2, 3])
    write(tmp_path / "set/val.idx", [range(40)])
    run = ["run", "llama31_8b", "--quick", "--data=set", "--workers=0", *settings(max_length=16)]
    folder = cli(*run, "--max-steps=1", "--json").json["run_folder"]
    write_shards([1, 3, 2])
    cli(*run, f"--resume={folder}", "--max-steps=2").refused("data")
    write_shards([1, 2, 3])
    assert cli(*run, f"--resume={folder}", "--max-steps=2", "--json").json["steps"] == 2


@pytest.fixture
def tokenizer(tmp_path):
    """It loses no character, and is saved with a length at which it would cut."""
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    lossless = Tokenizer(models.BPE({letter: n for n, letter in enumerate(sorted(alphabet))}, []))
    lossless.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    lossless.decoder = decoders.ByteLevel()
    lossless.enable_truncation(8)
    lossless.save(str(tmp_path / "tokenizer.json"))
    return lossless


def prepared(cli, data, tokenizer, source="tokenizer.json"):
    ran = cli("data", "prepare", "llama31_8b", "--data", data, "--tokenizer", source, "--out=set")
    assert ran.code == 0, ran.err
    texts = []
    for name in ("train", "validation"):
        documents = open_indexed(data.with_name("set") / f"{name}_text_document.idx")
        ids = np.split(documents.tokens[:], np.cumsum(documents.lengths)[:-1])
        texts.append([tokenizer.decode(each.tolist()) for each in ids])
    return texts


def test_json_lines_keep_every_character_and_then_train(cli, tokenizer, tmp_path):
    lines = "".join(json.dumps({"text": text}) + "\r\n" for text in [*TEXTS, ""])
    (tmp_path / "c4.json.gz").write_bytes(gzip.compress(lines.encode("utf-8-sig")))
    train, validation = prepared(cli, tmp_path / "c4.json.gz", tokenizer)
    assert validation == TEXTS[::10]
    assert sorted(train + validation) == sorted(TEXTS)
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
