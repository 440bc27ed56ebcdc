import bz2
import gzip
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from support import QUICK_VOCABULARY, settings, shared_data
from trainmark import InputError
from trainmark.benchmarks.bert.instances import InstanceMaker
from trainmark.benchmarks.bert.shards import open_shard
from trainmark.data.text.documents import packaged_chapters, read_documents
from trainmark.data.text.wordpiece import read_vocabulary

VOCABULARY = read_vocabulary(QUICK_VOCABULARY)
DOCUMENTS = [["One & two.", "Three said Mr. Four!", "Five."], ["Six."]]
PARAGRAPHS = "One & two. Three said Mr. Four!\nFive."


def unmasked(sample):
    tokens = sample.tokens.copy()
    tokens[sample.masked_positions] = sample.masked_labels
    return tokens


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("a.txt", f"{PARAGRAPHS}\n\n\nSix.".encode()),
        ("a.txt", f"{PARAGRAPHS}\n\nSix.\n".replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.txt", f"{PARAGRAPHS}\n\nSix.\n".encode("utf-16")),
        ("a.gz", gzip.compress(f"{PARAGRAPHS}\n\nSix.\n".encode())),
        (
            "wiki_00",
            f'<doc id="1">\nT\n\n{PARAGRAPHS}\n</doc>\n<doc id="2">\nU\n\nSix.\n</doc>'.encode(),
        ),
        ("wiki_00", (json.dumps({"text": PARAGRAPHS}) + '\n{"text": "Six."}').encode()),
    ],
    ids=["plain", "windows", "utf-16", "gzip", "tags", "json"],
)
def test_every_form_of_text_gives_the_same_documents(tmp_path, name, contents):
    (tmp_path / name).write_bytes(contents)
    assert list(read_documents(tmp_path / name)) == DOCUMENTS


def test_a_table_and_zstd_give_the_same_documents(tmp_path):
    texts = [PARAGRAPHS, "Six."]
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), tmp_path / "a.parquet")
    (tmp_path / "a.zst").write_bytes(pyarrow.compress("\n\n".join(texts).encode(), "zstd"))
    assert list(read_documents(tmp_path / "a.parquet")) == DOCUMENTS
    assert list(read_documents(tmp_path / "a.zst")) == DOCUMENTS


def test_instances_follow_the_papers_proportions():
    samples = InstanceMaker(VOCABULARY, 128, 20).make(packaged_chapters()[1], 5, "seed")
    shown = np.concatenate([sample.tokens[sample.masked_positions] for sample in samples])
    labels = np.concatenate([sample.masked_labels for sample in samples])
    assert len(labels) / sum(len(s.tokens) for s in samples) == pytest.approx(0.15, abs=0.005)
    assert (shown == VOCABULARY.ids["[MASK]"]).mean() == pytest.approx(0.8, abs=0.01)
    assert (shown == labels).mean() == pytest.approx(0.1, abs=0.01)
    assert np.mean([sample.next_label for sample in samples]) == pytest.approx(0.55, abs=0.07)
    assert max(len(sample.tokens) for sample in samples) == 128
    for sample in samples:
        separators = np.flatnonzero(unmasked(sample) == VOCABULARY.ids["[SEP]"])
        assert separators.tolist() == [sample.segments.argmax() - 1, len(sample.tokens) - 1]


def test_the_quick_target_is_far_above_guessing_the_commonest_token(cli):
    samples = InstanceMaker(VOCABULARY, 32, 5).make(packaged_chapters()[1], 1, "eval")
    labels = np.concatenate([sample.masked_labels for sample in samples])
    target = cli("plan", "bert", "--quick", "--json").json["targets"]["masked_lm_accuracy"]
    assert target > 3 * np.bincount(labels).max() / len(labels)


def tokens_in(path):
    shard = open_shard(path)
    ids = np.concatenate([unmasked(sample) for sample in shard.read(range(len(shard)))])
    return {VOCABULARY.tokens[token] for token in ids}


def test_preparing_keeps_the_users_split_and_never_reads_its_own_output(cli, tmp_path):
    words = [token for token in VOCABULARY.tokens[300:] if token.isalpha()][:9]
    (tmp_path / "raw").mkdir()
    for name, part in (("source", words[:3]), ("validation", words[3:6]), ("test", words[6:])):
        lines = (json.dumps({"text": f"{word} {word}.\n" * 40}) for word in part)
        (tmp_path / f"raw/{name}.jsonl").write_text("\n".join(lines))
    command = ["data", "prepare", "bert", "--quick", "--data=raw", "--out=raw", "--workers=1"]
    for _ in range(2):
        groups = cli(*command, "--json").json["inputs"]
        used = [(group["use"], group["names"]) for group in groups if not group["reason"]]
        assert used == [("training", ["source.jsonl"]), ("validation", ["validation.jsonl"])]
        assert tokens_in(tmp_path / "raw/train/part_00000.hdf5") & set(words) == set(words[:3])
        assert tokens_in(tmp_path / "raw/eval/part_eval.hdf5") & set(words) == set(words[3:6])


def test_preparing_holds_out_whole_articles_and_can_be_restarted(cli, tmp_path):
    words = [token for token in VOCABULARY.tokens[300:] if token.isalpha()][:30]
    (tmp_path / "raw.txt").write_text("\n\n".join(f"{word} {word}.\n" * 40 for word in words))
    command = ["data", "prepare", "bert", "--quick", "--data=raw.txt", "--out=set", "--json"]
    counts = cli(*command).json
    train, held_out = (next((tmp_path / "set" / split).iterdir()) for split in ("train", "eval"))
    assert tokens_in(held_out) & set(words) == set(words[::10])
    assert tokens_in(train) & set(words) == set(words) - set(words[::10])

    manifest, written = tmp_path / "set" / "prepared.json", train.stat().st_mtime_ns
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "complete": None}))
    held_out.unlink()
    cli("run", "bert", "--quick", "--data=set").refused("half prepared")
    assert cli(*command).json == counts | {"mended": ["eval/part_eval.hdf5", "prepared.json"]}
    assert train.stat().st_mtime_ns == written
    cli(*command, "--seed=2").refused("other seed")
    result = cli("run", "bert", "--quick", "--data=set", "--max-steps=1", "--json").json
    assert "not MLPerf's Wikipedia" in result["data"]["unofficial_because"]


@pytest.mark.long
def test_pretrained_bert_scores_alike_on_prepared_wikipedia_in_every_form(cli, tmp_path, write):
    weights = "--weights=google-bert/bert-base-uncased"
    raw = shared_data("wikipedia")
    cli("data", "prepare", "bert", "--data", raw, "--out=set", weights, *settings(duplicates=1))
    held_out = open_shard(tmp_path / "set/eval/part_eval.hdf5").read(range(12))
    scores = []
    for form, loader in [("varlength", "dali"), ("padded", "torch"), ("tfrecord", "dali")]:
        path = write(tmp_path / form / "eval", held_out, form, 512, 76)
        ran = cli("evaluate", "bert", weights, "--data", path, "--loader", loader, "--json")
        scores.append(ran.json["metrics"]["masked_lm_accuracy"])
    assert 0.6 < scores[0] == scores[1] == scores[2] < 0.75


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("wiki_00", '[\n{"text": "A cat."}\n]'),
        ("wiki_00", '[{"text": "A cat."}]'),
        ("wiki.jsonl", '// exported\n{"text": "A cat."}'),
    ],
)
def test_json_in_another_form_is_not_taken_for_prose(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match="one such object on each line"):
        list(read_documents(tmp_path / name))


@pytest.mark.parametrize("start", ['<mediawiki xmlns="x">', '<?xml version="1.0"?>', "  <page>"])
def test_a_raw_dump_is_not_taken_for_text(cli, tmp_path, start):
    (tmp_path / "dump.xml.bz2").write_bytes(bz2.compress(f"{start}\n<text>A b.</text>".encode()))
    ran = cli("data", "prepare", "bert", "--quick", "--data=dump.xml.bz2", "--out=made")
    ran.refused("dump.xml.bz2", "WikiExtractor")


def test_shards_that_a_release_made_are_made_again_from_edited_text(cli, tmp_path):
    command = ["data", "prepare", "bert", "--quick", "--data=raw.txt", "--out=set", "--workers=1"]
    (tmp_path / "raw.txt").write_text("The cat sat. It ran.\n\n" * 3)
    assert cli(*command).code == 0
    shard = tmp_path / "set/train/part_00000.hdf5"
    before = shard.read_bytes()
    (tmp_path / "set/.trainmark-prepared-bert.json").unlink()
    cli(*command, "--seed=2").refused("other seed")
    (tmp_path / "raw.txt").write_text("The dog sat. It ran.\n\n" * 3)
    assert cli(*command).code == 0
    assert shard.read_bytes() != before
