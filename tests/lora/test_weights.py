"""Base weights in the forms that users have, and the adapters that runs save."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import settings
from trainmark.benchmarks.llama2_70b_lora import base
from trainmark.benchmarks.llama2_70b_lora.model import AdaptedLlama
from trainmark.benchmarks.llama2_70b_lora.quick import QUICK_BASE
from trainmark.plan.benchmarks import find_benchmark
from trainmark.plan.platforms import Platform

NAME = "llama2_70b_lora"
QUICK = find_benchmark(NAME).recipe(quick=True)
SHORT = ["--quick", "--seed=1", *settings(max_length=32, eval_batch_size=64), "--json"]


def metas_form():
    """As Meta's files are: in fp16, and with RoPE's frequencies."""
    tensors = {name: tensor.half() for name, tensor in load_file(QUICK_BASE).items()}
    return tensors | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16)}


def fused_form():
    tensors = load_file(QUICK_BASE)
    for name in [name for name in tensors if "q_proj" in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        tensors[name.replace("q_proj", "qkv_proj")] = torch.cat(parts)
    return tensors


def write_in_parts(tensors, folder, parts=3):
    """The tensors are dealt out in turn, so that a layer's q, k and v lie in different files."""
    folder.mkdir()
    files = {name: f"model-{n % parts}.safetensors" for n, name in enumerate(sorted(tensors))}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": files}))
    return index


def empty_model(precision="fp32"):
    return AdaptedLlama(QUICK, torch.device("cpu"), precision).to_empty(device="cpu")


def frozen(model):
    return {name: w.float() for name, w in model.named_parameters() if not w.requires_grad}


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_both_forms_give_one_model_and_one_fingerprint(tmp_path, monkeypatch, precision):
    monkeypatch.setattr(base, "_CHUNK_ROWS", 50)
    # Values that are exact in both types, so that only the form differs.
    tensors = {name: tensor.half().bfloat16() for name, tensor in fused_form().items()}
    models = empty_model(precision), empty_model(precision)
    indexes = write_in_parts(metas_form(), tmp_path / "a"), write_in_parts(tensors, tmp_path / "b")
    fingerprints = [base.StoredBase(*pair).load() for pair in zip(indexes, models, strict=True)]
    assert fingerprints[0] == fingerprints[1]
    torch.testing.assert_close(*map(frozen, models), rtol=0, atol=0)
    if precision == "bf16":
        wanted = {name: tensor.float() for name, tensor in tensors.items()}
        torch.testing.assert_close(frozen(models[0]), wanted, rtol=0, atol=0)

    tensors["model.layers.2.self_attn.qkv_proj.weight"][192:] *= 2
    other_values = write_in_parts(tensors, tmp_path / "c")
    assert base.StoredBase(other_values, models[0]).load() != fingerprints[0]


@pytest.mark.parametrize("rows", [range(0, 86), range(86, 172), range(172, 256), range(0)])
def test_a_rank_reads_only_its_own_rows_a_chunk_at_a_time(monkeypatch, rows):
    monkeypatch.setattr(base, "_CHUNK_ROWS", 50)
    monkeypatch.setattr(base, "local_rows", lambda weight: rows)
    model, whole, reads = empty_model(), torch.randn(256, 128), []
    for piece in base._pieces(model):
        if piece.fused_name == "model.layers.0.self_attn.qkv_proj.weight":

            def read(wanted, offset=piece.rows.start):
                reads.append([offset + row for row in wanted])
                return whole[reads[-1]]

            base._fill(piece, read, torch.float32)
    assert [row for read in reads for row in read] == list(rows)
    assert all(len(read) <= 50 for read in reads)
    assert torch.equal(model.blocks[0].self_attn.qkv_proj.weight[: len(rows)], whole[rows])


K_PROJ, QKV_PROJ = (f"model.layers.1.self_attn.{name}_proj.weight" for name in ("k", "qkv"))


@pytest.mark.parametrize(
    ("form", "changes", "words"),
    [
        (metas_form, {K_PROJ: None}, f"missing: {K_PROJ}"),
        (fused_form, {QKV_PROJ: None}, f"missing: {QKV_PROJ}"),
        (fused_form, {"lm_head.weight": None}, "missing: lm_head.weight"),
        (fused_form, {K_PROJ: torch.ones(64, 128)}, f"unexpected: {K_PROJ}"),
        (metas_form, {K_PROJ: torch.ones(128, 128)}, f"of another shape: {K_PROJ}"),
        (metas_form, {K_PROJ: torch.ones(64, 128, dtype=torch.int8)}, f"quantized: {K_PROJ}"),
    ],
)
def test_weights_that_do_not_fit_are_refused_by_name(cli, tmp_path, form, changes, words):
    tensors = {name: tensor for name, tensor in (form() | changes).items() if tensor is not None}
    write_in_parts(tensors, tmp_path / "base")
    cli("run", NAME, *SHORT, "--weights=base").refused(words)
    assert not list(tmp_path.glob("results/*"))


def test_a_cut_or_absent_part_is_refused(cli, tmp_path):
    part = write_in_parts(fused_form(), tmp_path / "base").with_name("model-1.safetensors")
    os.truncate(part, part.stat().st_size - 1)
    cli("run", NAME, *SHORT, "--weights=base").refused(part, "download it again")
    part.unlink()
    cli("run", NAME, *SHORT, "--weights=base").refused("lacks model-1.safetensors")


class Payload:
    def __reduce__(self):
        return Path("executed").touch, ()


@pytest.mark.parametrize("name", ["pytorch_model.bin", "consolidated.00.pth", "weights.pt"])
def test_no_pickle_is_executed(cli, tmp_path, name):
    torch.save({"weight": Payload()}, tmp_path / name)
    cli("run", NAME, *SHORT, "--weights", name).refused(name)
    assert not Path("executed").exists()


def test_no_code_of_the_repository_is_executed(cli, tmp_path):
    folder = write_in_parts(fused_form(), tmp_path / "base").parent
    (folder / "modeling_llama.py").write_text("open('executed', 'w')")
    config = {"auto_map": {"AutoModelForCausalLM": "modeling_llama.LlamaForCausalLM"}}
    (folder / "config.json").write_text(json.dumps(config))
    assert cli("evaluate", NAME, *SHORT, "--weights=base").json["metrics"]["loss"] < 2
    assert not Path("executed").exists()


def test_the_quick_base_has_learned_the_text_but_not_the_task(cli, tmp_path):
    def loss(length):
        options = ["--quick", "--weights", QUICK_BASE, "--json", *settings(max_length=length)]
        return cli("evaluate", NAME, *options).json["metrics"]["loss"]

    # Guessing among the bytes gives 5.5, and their frequencies alone about 3.
    assert loss(32) < 1.6
    assert loss(QUICK.max_length) > 2 * QUICK.targets["loss"]


def test_adapters_go_with_their_base_and_with_no_other(cli, tmp_path):
    write_in_parts(fused_form(), tmp_path / "base")
    result = cli("run", NAME, *SHORT, "--weights=base", "--max-steps=2").json
    folder = Path(result["run_folder"])
    checkpoint = folder / "checkpoints/step_000000002.pt"
    for weights in (folder, checkpoint):
        scored = cli("evaluate", NAME, "--weights", weights, "--json").json
        assert scored["metrics"] == pytest.approx(result["metrics"])
    cli("evaluate", NAME, "--weights", folder, "--set=lora_rank=8").refused("lora_rank")

    shutil.rmtree(tmp_path / "base")
    other = {name: 2 * tensor for name, tensor in fused_form().items()}
    write_in_parts(other, tmp_path / "base")
    cli("evaluate", NAME, "--weights", folder).refused("adapts other base weights")
    cli("run", NAME, "--resume", folder, "--max-steps=3").refused("weights that the run adapts")
    start = f"--set=engine.start_from={checkpoint}"
    cli("run", NAME, *SHORT, "--weights=base", start).refused("adapts other base weights")

    shutil.rmtree(tmp_path / "base")
    gone = cli("evaluate", NAME, "--weights", folder, "--set=pretrained=false")
    gone.refused("which are gone", "--data")


def test_a_random_base_is_named_as_a_departure(cli):
    result = cli("run", NAME, *SHORT, "--set=pretrained=false", "--max-steps=1").json
    assert "the base model has random weights" in result["not_submittable_because"]
    assert result["metrics"]["loss"] > 5
    scored = cli("evaluate", NAME, "--weights", result["run_folder"], "--json").json
    assert scored["metrics"] == pytest.approx(result["metrics"])


def test_a_score_on_a_base_in_fp8_says_so_and_so_does_one_in_another_precision(cli, monkeypatch):
    monkeypatch.setattr(Platform, "check_supports", lambda *arguments: None)
    result = cli("run", NAME, *SHORT, "--precision=fp8", "--max-steps=1").json
    scoring = ["evaluate", NAME, "--weights", result["run_folder"], "--json"]
    alike, unlike = cli(*scoring, "--precision=fp8"), cli(*scoring, "--precision=bf16")
    assert (alike.json["precision"], unlike.json["precision"]) == ("fp8", "bf16")
    assert alike.json["metrics"] == result["metrics"] != unlike.json["metrics"]
    assert "give --precision fp8" in unlike.err
    assert "--precision" not in alike.err
