import json
import math
import sys
from pathlib import Path

import pytest
import torch
import transformers
from small_models import LLAMA_8B, MIXTRAL_8X7B, SMALL, built, plan_of
from torch.utils.flop_counter import FlopCounterMode

from support import ROOT, TRAINMARK, execute, losses
from trainmark.benchmarks.causal_lm import attention, counting
from trainmark.benchmarks.causal_lm import model as causal_model
from trainmark.benchmarks.causal_lm.architecture import layers_of, whole_config
from trainmark.plan.benchmarks import find_benchmark
from trainmark.plan.options import Options
from trainmark.plan.resolve import resolve
from trainmark.records.reader import read_plan

BRIEF = ("--set=max_length=32", "--steps=2", "--warmup-steps=1", "--json")


def transformers_own(path, **options):
    config = whole_config(path.read_text())
    return transformers.AutoModelForCausalLM.from_config(config, **options)


@pytest.mark.parametrize("family", SMALL)
def test_a_family_is_timed_from_its_config_alone(cli, config, family):
    ran = cli("throughput", "causal_lm", "--model", config(family).parent, *BRIEF).json
    assert ran["status"] == "success"
    assert ran["tokens_per_s"] == pytest.approx(32 * ran["samples_per_s"])
    assert ran["flops_per_s"] > 0
    assert ran["peak_memory_gb"] > 0
    assert ran["first_loss"] == pytest.approx(math.log(320), abs=0.15)


@pytest.mark.parametrize("family", ["qwen3", "gptj", "gemma3_text", "qwen2_moe"])
def test_it_trains_what_transformers_trains(config, monkeypatch, family):
    """The same weights give the same loss and gradients, so buffers and ties must be right."""
    monkeypatch.setattr(causal_model, "MOST_LOGITS", 320 * 24)
    path = config(family)
    workload, model = built(plan_of(path, max_length=32, recomputed_layers=1))
    theirs, ours = transformers_own(path), dict(model.model.named_parameters())
    assert list(ours) == [name for name, _ in theirs.named_parameters()]
    for name, weight in theirs.named_parameters():
        if weight.ndim > 1 and "o_proj" not in name:
            assert ours[name].std().item() == pytest.approx(weight.std().item(), rel=0.4), name
        weight.data.copy_(ours[name].view_as(weight))
    batch = workload.synthetic_batch(2, 0)
    logits = theirs(batch[:, :-1]).logits
    expected = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
    loss = model(batch)
    (loss + expected).backward()
    torch.testing.assert_close(loss, expected)
    for name, weight in theirs.named_parameters():
        torch.testing.assert_close(ours[name].grad.view_as(weight), weight.grad, msg=name)


def test_activation_checkpointing_repeats_just_the_layers_asked_for(config):
    workload, model = built(plan_of(config("llama"), max_length=32, recomputed_layers=1))
    calls = []
    for number, layer in enumerate(layers_of(model.model)):
        layer.self_attn.register_forward_hook(lambda *_, number=number: calls.append(number))
    model(workload.synthetic_batch(1, 0)).backward()
    assert calls == [0, 1, 0]


def test_experts_compute_in_the_runs_precision_on_one_device(config):
    workload, model = built(plan_of(config("mixtral"), precision="bf16", max_length=32))
    experts, seen = layers_of(model.model)[0].mlp.experts, []
    experts.register_forward_pre_hook(lambda module, _: seen.append(module.down_proj.dtype))
    model(workload.synthetic_batch(1, 0)).backward()
    assert seen == [torch.bfloat16]
    assert experts.down_proj.grad.dtype == torch.float32
    assert experts.down_proj.shape == (3 * 64, 96)


def test_experts_of_any_width_train(config):
    workload, model = built(plan_of(config("mixtral", intermediate_size=37), max_length=32))
    model(workload.synthetic_batch(1, 0)).backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


def test_tokens_spread_over_the_experts_of_every_layer(config):
    workload, model = built(plan_of(config("qwen2_moe", num_hidden_layers=8), max_length=256))
    loads = []
    for layer in layers_of(model.model):
        layer.mlp.experts.register_forward_pre_hook(
            lambda _, inputs: loads.append(inputs[1].flatten().bincount(minlength=8))
        )
    with torch.no_grad():
        model(workload.synthetic_batch(1, 0))
    assert torch.stack(loads).max() < 1.6 * 256 * 2 / 8


def test_repeating_the_key_heads_changes_no_value():
    module = torch.nn.Module()
    module.num_key_value_groups = 2
    query, key, value = (torch.randn(1, heads, 8, 16) for heads in (4, 2, 2))
    expected, _ = attention.sdpa_attention_forward(module, query, key, value, None)
    found, _ = attention.with_repeated_keys(module, query, key, value, None)
    torch.testing.assert_close(found, expected)


def test_llamas_config_has_the_flops_and_parameters_of_its_benchmark(config):
    ours = plan_of(config("llama", **LLAMA_8B), "8xH100", max_length=8192).recipe.describe_work()
    theirs = find_benchmark("llama31_8b").recipe(quick=False).describe_work()
    assert ours.parameters == theirs.parameters
    assert ours.flops == pytest.approx(theirs.flops, rel=1e-6)


@pytest.mark.parametrize("family", ["gpt2", "gptj", "qwen3", "mixtral", "qwen2_moe"])
def test_the_flops_are_torchs_count_with_half_of_attention(config, family):
    path, length = config(family), 40
    theirs = transformers_own(path, attn_implementation="eager", experts_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        theirs(torch.randint(320, (1, length))).logits.sum().backward()
    masked_half = 6 * 2 * 64 * length**2
    recipe = plan_of(path, max_length=length, recomputed_layers=2).recipe
    assert recipe.count_sample_flops() == pytest.approx(
        counter.get_total_flops() - masked_half, rel=1e-4
    )


def test_only_chosen_experts_count_where_transformers_runs_them_all(config):
    def flops(experts):
        path = config("llama4_text", num_local_experts=experts)
        return plan_of(path, max_length=32).recipe.count_sample_flops()

    wider_routers = 6 * 32 * 2 * 64 * (8 - 4)
    assert flops(8) - flops(4) == wider_routers


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3_text", "llama4_text"])
def test_attention_counts_the_pairs_that_transformers_masks_allow(config, family):
    theirs, length = transformers_own(config(family), attn_implementation="eager"), 32
    outputs = theirs(torch.randint(320, (1, length)), output_attentions=True)
    for number, scores in enumerate(outputs.attentions):
        pairs = (scores[0, 0] > 0).sum().item()
        counted = counting.attended_share(theirs.config, number, length) * length**2
        # Like Llama's formula, the count takes half of the diagonal.
        assert pairs - length / 2 <= counted <= pairs


@pytest.mark.parametrize("quick", [False, True])
def test_the_facts_in_the_manifest_are_those_of_a_lookup(quick):
    stored = find_benchmark("causal_lm").recipe(quick)
    found = resolve("causal_lm", Options(platform="CPU", quick=quick, model=stored.model)).recipe
    assert (found.max_length, found.facts.vocab_size) == (
        stored.max_length,
        stored.facts.vocab_size,
    )
    assert found.count_sample_flops() == pytest.approx(stored.count_sample_flops(), rel=1e-3)
    assert found.describe_sharding().parameters == stored.describe_sharding().parameters
    # What is kept for the backward pass varies with transformers' release.
    assert found.describe_sharding().activations(1, 1, 2) == pytest.approx(
        stored.describe_sharding().activations(1, 1, 2), rel=0.2
    )


def test_plan_says_where_a_model_fits(cli, tmp_path):
    (tmp_path / "config.json").write_text(MIXTRAL_8X7B)
    command = ["plan", "causal_lm", "--model=config.json"]
    too_few = " ".join(cli(*command, "--platform=8xH100").out.split())
    assert "fits no" in too_few
    assert "should fit on 2 nodes of 8 GPUs" in too_few
    enough = cli(*command, "--platform=16xH100", "--json").json
    assert enough["memory_gb"] < 79.6
    assert enough["recipe"]["shard_devices"] == 16
    assert enough["recipe"]["architecture"].startswith("mixtral-46.7B-")
    assert "fits yes" in " ".join(cli(*command, "--platform=1xH100", "--set=layers=2").out.split())


def test_a_stored_run_opens_without_its_config(cli, config):
    path = config("mixtral")
    ran = cli("run", "causal_lm", "--quick", "--model", path, "--max-steps=2", "--json").json
    path.unlink()
    workload, model = built(read_plan(Path(ran["run_folder"])))
    assert model(workload.synthetic_batch(1, 0)).isfinite()
    assert cli("report", ran["run_folder"], "--out=report").code == 0


def test_data_and_weights_are_refused(cli, tmp_path):
    for option in ("--data", "--weights"):
        cli("throughput", "causal_lm", "--quick", option, tmp_path).refused(f"Leave out {option}")


@pytest.mark.system
@pytest.mark.parametrize("family", ["mixtral", "qwen3"])
def test_two_sharded_ranks_start_and_train_as_two_replicas_do(cli, config, family):
    command = ["run", "causal_lm", "--quick", "--model", config(family), "--devices=2", "--seed=1"]
    command += ["--max-steps=4", "--set=warmup_steps=0", "--set=learning_rate=0.01", "--json"]
    sharded = cli(*command, "--set=recomputed_layers=1").json
    replicated = cli(*command, "--set=shard_devices=1").json
    assert read_plan(Path(sharded["run_folder"])).layout.shard_size == 2
    assert losses(sharded["run_folder"]) == pytest.approx(
        losses(replicated["run_folder"]), rel=1e-5
    )


@pytest.mark.system
def test_under_a_launcher_only_the_first_process_needs_the_config(config, tmp_path):
    (tmp_path / "0").mkdir()
    (tmp_path / "1").mkdir()
    config("llama", folder="0")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    in_own_folder = ["--no-python", "bash", "-c", 'cd "$RANK" && exec "$@"', "-"]
    command = [*TRAINMARK, "throughput", "causal_lm", "--model=config.json", "--platform=CPU"]
    ran = execute([*launcher, *in_own_folder, *command, *BRIEF], cwd=tmp_path)
    assert (ran.json["status"], ran.json["world_size"]) == ("success", 2)


@pytest.mark.system
def test_diagnose_finds_the_bottleneck(cli, config):
    options = ["--model", config("mixtral"), "--set=max_length=32", "--seconds=0.2", "--json"]
    ran = cli("diagnose", "causal_lm", *options).json
    assert ran["bottleneck"] == "compute"
    assert not any("--data" in line for line in ran["advice"])


@pytest.mark.long
def test_the_estimates_of_memory_cover_the_mock_gpus_allocator(config, tmp_path):
    (tmp_path / "mixtral.json").write_text(MIXTRAL_8X7B)
    cases = [
        ("causal_lm", "gpt2", "1xH100"),
        ("causal_lm", config("llama", **LLAMA_8B), "8xH100"),
        ("causal_lm", tmp_path / "mixtral.json", "16xH100"),
        ("classifier", "timm/swin_base_patch4_window7_224", "1xH100"),
        ("classifier", "timm/convnext_base", "1xH100"),
    ]
    words = [
        json.dumps({"benchmark": benchmark, "model": str(model), "platform": platform})
        for benchmark, model, platform in cases
    ]
    mock = [ROOT / "tests/null_cuda/run", "--sm", "90", "--memory-gb", "80", "--"]
    ran = execute([*mock, sys.executable, Path(__file__).with_name("count_memory.py"), *words])
    assert ran.code == 0, ran.err
    counts = [json.loads(line) for line in ran.out.splitlines()]
    assert len(counts) == len(cases)
    for count in counts:
        assert count["reserved_gib"] <= count["estimated_gib"] <= 1.6 * count["allocated_gib"], (
            count
        )
