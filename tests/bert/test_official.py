"""MLPerf's own Wikipedia set: making it, recognising it, and reading it evenly."""

import hashlib
import json
import os
import shutil
from collections import Counter

import pytest

from support import QUICK_VOCABULARY
from trainmark.benchmarks.bert import data, loader
from trainmark.benchmarks.bert.data import find_corpus
from trainmark.benchmarks.bert.loader import ShardStream
from trainmark.benchmarks.bert.reference_instances import ReferenceMaker, pick_evenly
from trainmark.data.text.documents import packaged_chapters
from trainmark.data.text.wordpiece import read_vocabulary
from trainmark.plan.benchmarks import find_benchmark

AWKWARD = [
    "ΟΔΟΣ naïve İstanbul 猫と\U0002b820犬 [MASK] $5+3^2 «so»",
    f"{'a' * 150} {'a' * 201} pri\ue000vate soft\xadhyphen no\xa0break line\u2028end\ttab \ufffd",
    "\u200b",
]


def write_text(path, chapters=12):
    documents = [
        [line for verse in chapter for line in verse] for chapter in packaged_chapters()[:chapters]
    ]
    documents = [document[:60] for document in documents] + [AWKWARD]
    path.write_text("\n\n".join("\n".join(document) for document in documents) + "\n")
    return path


def test_the_sequences_are_those_of_mlperfs_own_script(tmp_path):
    recipe = find_benchmark("bert").recipe(quick=False)
    maker = ReferenceMaker(read_vocabulary(QUICK_VOCABULARY), recipe)
    samples = maker.make(write_text(tmp_path / "text"))
    rows = [[*(field.tolist() for field in sample[:4]), sample.next_label] for sample in samples]
    # What create_pretraining_data.py of mlcommons/training gave for this text and vocabulary.
    assert len(rows) == 189
    assert hashlib.md5(json.dumps(rows).encode()).hexdigest() == "62ae446361777f45f01329b82a70118a"
    assert pick_evenly(list(range(25)), 10) == [0, 2, 5, 7, 10, 12, 15, 17, 20, 22]


def test_nvidias_shuffled_shards_are_preferred_and_the_text_is_passed_over(
    tmp_path, samples, write
):
    root = tmp_path / "hdf5/training-4320"
    write(root / "hdf5_4320_shards_varlength/part_00000_of_04320", samples(2), "varlength")
    shuffled = write(root / "hdf5_4320_shards_varlength_shuffled/part_0", samples(2), "varlength")
    shuffled = shuffled.rename(shuffled.with_name("part_00000_of_04320.hdf"))
    write(tmp_path / "hdf5/eval_varlength/part_eval_10k", samples(2), "varlength")
    (tmp_path / "results4").mkdir()
    write_text(tmp_path / "results4/part-00000-of-00500")
    assert find_corpus(tmp_path).train == [shuffled]
    shutil.rmtree(root)
    with pytest.raises(data.InputError, match="no training shards"):
        find_corpus(tmp_path)


def test_the_references_records_are_recognised_by_their_size(tmp_path, samples, write):
    record = write(tmp_path / "eval_10k", samples(300), "tfrecord")
    size, spare = divmod(391_434_110_129, 500)
    for number in range(500):
        path = shutil.copy(record, tmp_path / f"part-{number:05d}-of-00500")
        os.truncate(path, size + spare * (number == 0))
    corpus = find_corpus(tmp_path)
    estimate = corpus.estimated_train_samples()
    assert estimate == pytest.approx(300 * 391_434_110_129 / record.stat().st_size, rel=0.01)
    assert corpus.unofficial_because(estimate, 10_000) == ""
    os.truncate(path, size - 1)
    assert "not MLPerf's" in corpus.unofficial_because(156_000_000, 10_000)


@pytest.mark.parametrize("form", ["varlength", "padded", "tfrecord"])
def test_large_shards_are_read_a_piece_of_each_at_a_time(
    tmp_path, samples, write, monkeypatch, form
):
    monkeypatch.setattr(loader, "_LARGE_SHARD_BYTES", 1)
    monkeypatch.setattr(loader, "_ROWS_PER_PIECE", 5)
    made = [samples(20 + number, seed=number) for number in range(40)]
    paths = [write(tmp_path / f"part_{number}", rows, form) for number, rows in enumerate(made)]
    everything = Counter(str(sample.tokens.tolist()) for rows in made for sample in rows)
    reader = ShardStream(paths, seed=1)
    for epoch in range(2):
        places = reader.take(epoch * everything.total(), everything.total())
        assert len({shard.name for shard, _ in places[:200]}) == 40
        read = [shard.read([row])[0].tokens.tolist() for shard, row in places]
        assert Counter(map(str, read)) == everything
        if form != "tfrecord":
            assert [shard.costs[row] for shard, row in places] == [*map(len, read)]
