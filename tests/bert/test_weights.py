import json
import shutil
import sys

import numpy as np
import pytest
import torch
import transformers
from mirror import serving, stand_in_for

from support import QUICK_VOCABULARY, ROOT, TRAINMARK, execute, final_weights
from trainmark.benchmarks.bert.architectures import Architecture
from trainmark.benchmarks.bert.weights import build_stock, read_pretrained
from trainmark.data.text.wordpiece import read_vocabulary

EMBEDDINGS = "bert.embeddings.word_embeddings.weight"


def stock(vocab_size=2048):
    model = build_stock("BertForPreTraining", Architecture(1, 64, 1, 96, vocab_size), 0.0, "gelu")
    for parameter in model.parameters():
        parameter.data.normal_(std=0.1)
    return model


@pytest.fixture
def score(cli, tmp_path, samples, write):
    data = write(tmp_path / "eval", samples(5), "varlength")
    return lambda *options: cli("evaluate", "bert", "--data", data, "--json", *options)


def test_nvidias_padded_checkpoint_loses_its_extra_rows(score, tmp_path):
    tensors = stock(30528).state_dict()
    torch.save({"model": tensors}, tmp_path / "model.ckpt-28252.pt")
    pretrained = read_pretrained(tmp_path / "model.ckpt-28252.pt")
    assert torch.equal(pretrained.tensors[EMBEDDINGS], tensors[EMBEDDINGS][:30522])
    assert score("--weights=model.ckpt-28252.pt").json["model"] == "bert-L1-H64-V30522"


def test_missing_and_unexpected_tensors_are_listed(score):
    tensors = {**stock().state_dict(), "bert.extra": torch.ones(1)}
    del tensors["bert.pooler.dense.bias"]
    torch.save(tensors, "odd.pt")
    score("--weights=odd.pt").refused("missing: bert.pooler.dense.bias", "unexpected: bert.extra")


def test_a_vocabulary_or_casing_that_does_not_match_is_refused(score, tmp_path):
    stock().save_pretrained("model")
    shutil.copy(QUICK_VOCABULARY, "model")
    assert score("--weights=model").code == 0
    score("--weights=model", "--set=lowercase=false").refused("uncased")
    score("--weights=model", "--model=bert-base-cased").refused("--model is bert-base-cased")
    (tmp_path / "other.txt").write_text(QUICK_VOCABULARY.read_text() + "extra\n")
    score("--weights=model", "--set=vocabulary=other.txt").refused("not the vocabulary of")
    shutil.copy("other.txt", "model/vocab.txt")
    score("--weights=model").refused("2,049 tokens, but the model has 2,048")


def test_only_a_new_task_head_may_be_absent_and_transformers_reads_the_result(cli, tmp_path):
    stock().save_pretrained("model")
    shutil.copy(QUICK_VOCABULARY, "model")
    cli("evaluate", "squad", "--quick", "--weights=model").refused("missing: qa_outputs")
    folder = cli("run", "squad", "--quick", "--weights=model", "--max-steps=1", "--json").json[
        "run_folder"
    ]
    loaded = transformers.AutoModelForQuestionAnswering.from_pretrained(f"{folder}/checkpoints")
    torch.testing.assert_close(loaded.state_dict(), final_weights(folder))


def test_the_tokenizer_is_transformers(tmp_path):
    vocabulary, text = (
        read_vocabulary(QUICK_VOCABULARY),
        "Naïve KINGS' horses,\tand 猫 [SEP] unto-them",
    )
    vocabulary.save(tmp_path)
    theirs = transformers.BertTokenizer.from_pretrained(tmp_path)(text, "b")
    assert vocabulary.tokenizer().encode(text, "b").ids == theirs["input_ids"]


WRITE_CHECKPOINT = """
import numpy, tensorflow.compat.v1 as tf
tf.disable_eager_execution()
for name, value in numpy.load("tensors.npz").items():
    for suffix in ("", "/adam_m", "/adam_v"):
        tf.Variable(value, name=name + suffix)
tf.train.get_or_create_global_step()
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    tf.train.Saver().save(session, "tf1/model.ckpt", global_step=28252)
"""


def as_tensorflow_names_them(model):
    embeddings, layer, heads = model.bert.embeddings, model.bert.encoder.layer[0], model.cls
    named = {
        f"bert/embeddings/{kind}_embeddings": getattr(embeddings, f"{kind}_embeddings").weight
        for kind in ("word", "position", "token_type")
    }
    named["cls/predictions/output_bias"] = heads.predictions.bias
    named["cls/seq_relationship/output_weights"] = heads.seq_relationship.weight
    named["cls/seq_relationship/output_bias"] = heads.seq_relationship.bias
    scopes = {
        "bert/embeddings": embeddings,
        "bert/encoder/layer_0": layer,
        "bert/pooler": model.bert.pooler,
        "cls/predictions/transform": heads.predictions.transform,
    }
    for scope, parent in scopes.items():
        for path, module in parent.named_modules():
            name = f"{scope}/{path.replace('.', '/')}"
            if isinstance(module, torch.nn.Linear):
                named |= {f"{name}/kernel": module.weight.T, f"{name}/bias": module.bias}
            elif isinstance(module, torch.nn.LayerNorm):
                named |= {f"{name}/gamma": module.weight, f"{name}/beta": module.bias}
    return {name: value.detach().numpy() for name, value in named.items()}


@pytest.mark.system
def test_a_checkpoint_that_tensorflow_wrote_converts_exactly(score, tmp_path):
    model, extra = stock(), {"PYTHONPATH": ROOT / ".venv" / "tensorflow"}
    np.savez(tmp_path / "tensors.npz", **as_tensorflow_names_them(model))
    wrote = execute([sys.executable, "-c", WRITE_CHECKPOINT], **extra)
    assert wrote.code == 0, wrote.err
    (tmp_path / "tf1" / "bert_config.json").write_text(json.dumps({"num_attention_heads": 1}))
    score("--weights=tf1/model.ckpt-28252").refused("Convert it once")
    command = ["data", "prepare", "bert", "--weights=tf1/model.ckpt-28252", "--out=made", "--json"]
    mine = tmp_path / "made/config.json"
    mine.parent.mkdir()
    mine.write_text("{}")
    execute([*TRAINMARK, *command], **extra).refused(mine, "did not write")
    assert list(mine.parent.iterdir()) == [mine]
    assert mine.read_text() == "{}"
    mine.unlink()
    assert execute([*TRAINMARK, *command], **extra).json["mlperf_checkpoint"] is False
    converted = read_pretrained(tmp_path / "made").tensors
    torch.testing.assert_close(converted, dict(model.named_parameters()), rtol=0, atol=0)


@pytest.mark.system
def test_fetching_leaves_shards_and_weights_that_a_run_takes(cli, tmp_path):
    extra = {"PYTHONPATH": ROOT / ".venv" / "tensorflow", "no_proxy": "127.0.0.1"}
    np.savez(tmp_path / "tensors.npz", **as_tensorflow_names_them(stock()))
    assert execute([sys.executable, "-c", WRITE_CHECKPOINT], **extra).code == 0
    files = tmp_path / "tf1"
    (files / "bert_config.json").write_text(json.dumps({"num_attention_heads": 1}))
    (data,) = files.glob("*.data-*")
    data.rename(files / "model.ckpt-28252-003.data-00000-of-00001")
    shutil.copy(QUICK_VOCABULARY, files)
    (tmp_path / "results4").mkdir()
    for name in ("eval.txt", "part-00000-of-00500", "part-00001-of-00500"):
        (tmp_path / "results4" / name).write_text(f"One {name}.\nAnd two.\n\nThree.\nAnd four.\n")
    shutil.make_archive(files / "results_text", "gztar", tmp_path, "results4")
    with serving(files) as server:
        command = ["data", "fetch", stand_in_for("bert", files, tmp_path), "--mirror", server.url]
        cli(*command, "--out=set").refused("needs tensorflow")
        assert execute([*TRAINMARK, *command, "--out=set"], **extra).code == 0
        lost = ["train/part_00001_of_00500.hdf5", "weights/vocab.txt"]
        contents = [(tmp_path / "set" / name).read_bytes() for name in lost]
        for name in lost:
            (tmp_path / "set" / name).unlink()
        fetched = execute([*TRAINMARK, *command, "--out=set", "--json"], **extra).json
    assert fetched["mended"] == lost
    assert [(tmp_path / "set" / name).read_bytes() for name in lost] == contents
    assert fetched["status"] == "success", fetched
    assert fetched.get("train_shards") == 2, fetched
    ran = cli("run", "bert", "--data=set", "--max-steps=1", "--global-batch-size=4", "--json")
    assert f"Starting from {tmp_path}/set/weights" in ran.err
    assert ran.json["eval_samples"] == fetched["eval_samples"]
    assert fetched["unofficial_because"] in ran.json["not_submittable_because"]


def test_a_file_name_does_not_make_a_checkpoint_mlperfs(tmp_path):
    torch.save({"model": stock().state_dict()}, tmp_path / "model.ckpt-28252.pt")
    assert not read_pretrained(tmp_path / "model.ckpt-28252.pt").is_mlperf_checkpoint


def test_a_checkpoint_that_git_lfs_has_not_pulled_is_called_a_pointer(cli, tmp_path):
    (tmp_path / "model.ckpt.index").write_bytes(b"\0")
    (tmp_path / "model.ckpt.data-00000-of-00001").write_text("version https://git-lfs.github.com")
    ran = cli("data", "prepare", "bert", "--weights=./model.ckpt.index", "--out=made")
    ran.refused("data-00000-of-00001 is a Git LFS pointer")
