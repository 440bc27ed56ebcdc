import h5py
import numpy as np
import pytest

from support import write_tfrecord
from trainmark.benchmarks.bert.loader import synthetic_sample
from trainmark.benchmarks.bert.shards import write_shard


@pytest.fixture
def samples():
    def make(count, seed=0, vocab_size=2048):
        random = np.random.default_rng(seed)
        return [synthetic_sample(n, vocab_size, 5, random) for n in random.integers(5, 33, count)]

    return make


@pytest.fixture
def write():
    """Writes samples in one of MLPerf's three formats, and returns the file."""

    def padded(sample, length, masks):
        def fill(values, size):
            return np.pad(values, (0, size - len(values)))

        return {
            "input_ids": fill(sample.tokens, length),
            "input_mask": fill(np.ones(len(sample.tokens), int), length),
            "segment_ids": fill(sample.segments, length),
            "masked_lm_positions": fill(sample.masked_positions, masks),
            "masked_lm_ids": fill(sample.masked_labels, masks),
            "masked_lm_weights": fill(np.ones(len(sample.masked_labels)), masks).tolist(),
            "next_sentence_labels": [sample.next_label],
        }

    def write(stem, samples, form, length=32, masks=5):
        stem.parent.mkdir(parents=True, exist_ok=True)
        path = stem.with_suffix(".tfrecord" if form == "tfrecord" else ".hdf5")
        rows = [padded(sample, length, masks) for sample in samples]
        if form == "varlength":
            write_shard(path, samples, 30522)
        elif form == "tfrecord":
            write_tfrecord(path, rows)
        else:
            with h5py.File(path, "w") as file:
                for name in rows[0].keys() - {"masked_lm_weights"}:
                    column = np.array([row[name] for row in rows], np.int16)
                    file[name] = column[:, 0] if name == "next_sentence_labels" else column
        return path

    return write
