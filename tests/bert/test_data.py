import json

import h5py
import numpy as np
import pytest

from support import losses, shared_data
from trainmark import InputError
from trainmark.benchmarks.bert.data import find_corpus
from trainmark.benchmarks.bert.loader import ShardStream
from trainmark.benchmarks.bert.shards import MemoryShard, find_fault, open_shard

FORMS = ["padded", "varlength", "tfrecord"]
QUICK = ["bert", "--quick", "--json", "--data=set"]


def plain(samples):
    return [[np.asarray(field).tolist() for field in sample] for sample in samples]


@pytest.mark.parametrize("form", FORMS)
def test_each_format_reads_back(tmp_path, samples, write, form):
    written = samples(20)
    shard = open_shard(write(tmp_path / "part", written, form))
    assert plain(shard.read(range(20))) == plain(written)
    assert plain(shard.read([2, 17])) == plain([written[2], written[17]])
    assert np.corrcoef(shard.costs, [len(sample.tokens) for sample in written])[0, 1] > 0.98


def test_a_tfrecord_that_tensorflow_wrote():
    shard = open_shard(shared_data("bert-tfrecord/sample_text.tfrecord"))
    assert len(shard) == 45
    for sample in shard.read(range(45)):
        assert sample.tokens[0] == 101
        assert sample.tokens[-1] == 102
        assert find_fault(sample, 30522, 128) is None
        assert set(np.flatnonzero(sample.tokens == 103)) <= set(sample.masked_positions)


def test_each_epoch_of_the_stream_is_a_new_permutation(samples):
    shards = [MemoryShard(samples(size)) for size in range(1, 20)]
    stream, total = ShardStream(shards, seed=1), 190
    places = [place for first in range(0, 2 * total, 19) for place in stream.take(first, 19)]
    assert len(set(places[:total])) == len(set(places[total:])) == total
    assert places[:total] != places[total:]
    assert ShardStream(shards, seed=1).take(205, 7) == places[205:212]


def test_formats_and_loaders_train_and_score_alike(cli, tmp_path, samples, write):
    runs = []
    for form, loader in zip(FORMS, ["dali", "torch", "dali"], strict=True):
        write(tmp_path / form / "train" / "part_0", samples(50), form)
        write(tmp_path / form / "eval" / "part_0", samples(21, seed=1), form)
        options = ["--data", form, "--loader", loader, "--seed=1", "--max-steps=3"]
        runs.append(cli("run", "bert", "--quick", "--json", *options).json)
    for run in runs[1:]:
        assert losses(run["run_folder"]) == pytest.approx(losses(runs[0]["run_folder"]), rel=1e-5)
        assert run["metrics"] == pytest.approx(runs[0]["metrics"], rel=1e-4)


@pytest.mark.system
def test_fewer_shards_than_ranks(cli, tmp_path, samples, write):
    write(tmp_path / "set" / "part_0", samples(50), "varlength")
    write(tmp_path / "set" / "eval", samples(1, seed=1), "varlength")
    result = cli("run", *QUICK, "--devices=2", "--max-steps=2").json
    assert result["steps"] == 2
    assert result["eval_samples"] == 1


def test_nvidias_tree_is_read_once_and_without_eval_all(tmp_path):
    shards = "hdf5/training-4320/hdf5_4320_shards"
    for name in (
        f"{shards}_uncompressed/part_00000_of_04320.hdf5",
        f"{shards}_varlength/part_00000_of_04320.hdf5",
        "hdf5/eval/eval_all.hdf5",
        "hdf5/eval/part_eval_10k.hdf5",
        "download/results4/part-00000-of-00500",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    corpus = find_corpus(tmp_path)
    assert corpus.train == [tmp_path / f"{shards}_varlength/part_00000_of_04320.hdf5"]
    assert corpus.eval == [tmp_path / "hdf5/eval/part_eval_10k.hdf5"]


def test_packed_hdf5_is_refused_by_name(tmp_path, samples, write):
    path = write(tmp_path / "part", samples(2), "padded")
    with h5py.File(path, "a") as file:
        file["packed_input_len"] = [1, 2]
    with pytest.raises(InputError, match="packed HDF5"):
        open_shard(path)


@pytest.mark.parametrize("form", FORMS)
def test_a_truncated_shard_is_named(cli, tmp_path, samples, write, form):
    write(tmp_path / "set" / "eval", samples(5), form)
    path = write(tmp_path / "set" / "part_0", samples(50), form)
    path.write_bytes(path.read_bytes()[:-100])
    cli("run", *QUICK).refused(path)


def test_data_check_finds_duplicates_wrong_lengths_and_foreign_ids(cli, tmp_path, samples, write):
    good, root = samples(9), tmp_path / "set"
    write(root / "eval", samples(5, seed=1), "varlength")
    write(root / "part_0", good, "varlength")
    assert cli("data", "check", *QUICK).json["problems"] == []
    write(root / "part_1", good, "padded")
    bad = [
        good[0]._replace(tokens=good[0].tokens + 2048),
        good[1]._replace(segments=good[1].segments[:-1]),
    ]
    write(root / "part_2", bad, "varlength")
    ran = cli("data", "check", *QUICK)
    assert ran.code == 1
    for problem, words in zip(
        ran.json["problems"],
        [
            "part_2.hdf5, record 0, has token id",
            "record 1, has fields",
            "part_1.hdf5 holds the same",
        ],
        strict=True,
    ):
        assert words in problem
    cli("run", *QUICK, "--max-steps=1").refused("part_2.hdf5, record 0")


def test_shards_of_another_vocabulary_are_refused(cli, tmp_path, samples, write):
    for name in ("part_0", "eval"):
        write(tmp_path / "set" / name, samples(5), "varlength")
    vocabulary = {"size": 2048, "sha256": "other", "lowercase": False}
    manifest = {"format_version": 1, "complete": True, "vocabulary": vocabulary}
    (tmp_path / "set" / "prepared.json").write_text(json.dumps(manifest))
    cli("run", *QUICK).refused("made with the vocabulary")


def test_the_next_windows_shards_are_measured_one_at_a_time(samples):
    shards = [MemoryShard(samples(10, seed)) for seed in range(16)]
    stream, measured = ShardStream(shards, seed=0), []
    for first in range(0, 160, 4):
        for shard, row in stream.take(first, 4):
            assert first < 80 or "costs" in vars(shard)
            assert shard.costs[row] == len(shard.read([row])[0].tokens)
        measured.append(sum("costs" in vars(shard) for shard in shards))
    assert np.diff(measured[8:]).max() == 1


@pytest.mark.parametrize("form", ["varlength", "tfrecord"])
@pytest.mark.parametrize("pointer", [0, 1])
def test_a_git_lfs_pointer_among_the_shards_is_called_one(
    cli, tmp_path, samples, write, form, pointer
):
    train = [write(tmp_path / f"set/train/{number}", samples(4, number), form) for number in (0, 1)]
    write(tmp_path / "set/eval/0", samples(4, 2), form)
    train[pointer].write_text("version https://git-lfs.github.com/spec/v1\n")
    ran = cli("data", "check", "bert", "--quick", "--data=set", "--workers=0")
    assert ran.code != 0
    assert f"{train[pointer]} is a Git LFS pointer" in ran.out + ran.err
