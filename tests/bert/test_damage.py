"""MLPerf's evaluation set and checkpoint, damaged after they were made."""

import numpy as np
import pytest
import transformers

from trainmark.benchmarks.bert import check, convert, data
from trainmark.benchmarks.bert.reference_instances import digest_of

QUICK = ["bert", "--quick", "--data=set", "--json"]


@pytest.fixture
def official(tmp_path, samples, write, monkeypatch):
    """Makes a set of 64 and 5 sequences the official one."""
    write(tmp_path / "set/train/part_0", samples(64), "varlength")
    write(tmp_path / "set/eval/part_eval_10k", samples(5, seed=1), "varlength")
    monkeypatch.setattr(data, "_OFFICIAL_SHARD_COUNTS", (1,))
    monkeypatch.setattr(data, "_OFFICIAL_TRAIN_SAMPLES", range(64, 65))
    monkeypatch.setattr(data, "OFFICIAL_EVAL_SAMPLES", 5)
    monkeypatch.setattr(check, "OFFICIAL_EVAL_DIGEST", digest_of(samples(5, seed=1)))


@pytest.mark.system
def test_another_evaluation_set_of_the_official_size(cli, official, tmp_path, samples, write):
    def run():
        options = ["--max-steps=1", "--loader=torch", "--workers=0"]
        return cli("run", *QUICK, *options).json["data"]["unofficial_because"]

    assert run() == ""
    write(tmp_path / "set/eval/part_eval_10k", samples(5, seed=2), "varlength")
    assert "part_eval_10k.hdf5 lacks its published checksum" in run()
    ran = cli("data", "check", *QUICK)
    assert ran.code == 1
    assert ran.json["unofficial_because"] == "the data is damaged"


def test_converted_weights_that_have_changed_are_refused(cli, official, tmp_path, monkeypatch):
    sizes = {"hidden_size": 64, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=2048, num_hidden_layers=1, **sizes)
    parameters = transformers.BertForPreTraining(config).named_parameters()
    tensors = {name: np.full(value.shape, 0.5, np.float32) for name, value in parameters}
    monkeypatch.setattr(convert, "_read", lambda prefix: tensors)
    (tmp_path / "model.ckpt.index").touch()
    assert cli("data", "prepare", "bert", "--weights=model.ckpt.index", "--out=made").code == 0
    assert cli("evaluate", *QUICK, "--weights=made", "--loader=torch", "--workers=0").code == 0
    file = tmp_path / "made/model.safetensors"
    file.write_bytes(file.read_bytes()[:-4] + bytes(4))
    cli("run", *QUICK, "--weights=made").refused("model.safetensors is damaged")
