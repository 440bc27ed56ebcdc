"""Real ranks on Gloo against one process, and the layouts that are planned for real systems."""

import os
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import trainmark
from support import TRAINMARK, execute, final_weights, losses, settings
from trainmark.benchmarks.llama2_70b_lora.layers import draw_mask
from trainmark.data.weights.reading import read_weights
from trainmark.launch.ranks import Ranks
from trainmark.plan.launcher import Placement
from trainmark.plan.options import Options
from trainmark.plan.platforms import Platform
from trainmark.plan.resolve import resolve
from trainmark.train.trainer import Trainer
from trainmark.train.workload import make_workload

NAME = "llama2_70b_lora"
# Rows this short often hold no label, and their halves more often. With the recipe's epsilon, AdamW
# would hide a gradient's scale, and make a whole step of the rounding of one that is nearly 0.
SMALL = {"max_length": 32, "lora_dropout": 0, "eval_batch_size": 16, "epsilon": 1e-3}
QUICK = ["--quick", "--platform=CPU", "--seed=1", "--json"]
FP8_ON_A_CPU = """
from trainmark.plan.platforms import Platform
Platform.check_supports = lambda *arguments: None
"""


def run(cwd, *options, **variables):
    return execute([*TRAINMARK, "run", NAME, *options], cwd=cwd, **variables)


def run_alone(out, steps=4, settings=SMALL, **options):
    options |= {"quick": True, "platform": "CPU", "seed": 1, "max_steps": steps}
    return trainmark.run(NAME, out=out, settings=settings, **options)[0].model_dump()


def assert_trained_alike(result, expected, rel=1e-5, atol=2e-5):
    assert losses(result["run_folder"]) == pytest.approx(losses(expected["run_folder"]), rel=rel)
    assert result["metrics"] == pytest.approx(expected["metrics"], rel=rel)
    assert result["eval_samples"] == 173
    found, wanted = (final_weights(each["run_folder"]) for each in (result, expected))
    torch.testing.assert_close(found, wanted, rtol=0, atol=atol)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return run_alone(tmp_path_factory.mktemp("alone"))


def test_two_sharded_ranks_equal_one_and_save_only_adapters(alone, cli, tmp_path):
    layout = settings(**SMALL, shard_devices=2)
    result = run(tmp_path, *QUICK, "--devices=2", "--max-steps=4", *layout).json
    assert_trained_alike(result, alone)

    checkpoint = Path(result["run_folder"], "checkpoints/step_000000004.pt")
    tensors, _ = read_weights(checkpoint)
    torch.testing.assert_close(tensors, final_weights(result["run_folder"]), rtol=0, atol=0)
    trained = sum(tensor.numel() for tensor in tensors.values())
    assert trained == 3 * 16 * (128 + 256 + 128 + 128)
    shards = checkpoint.with_suffix(".shards").glob("*.distcp")
    assert sum(file.stat().st_size for file in shards) < 2 * 12 * trained

    resumed = cli("run", NAME, "--resume", result["run_folder"], "--devices=1", "--max-steps=6")
    assert "resumed after step 4" in resumed.err
    longer = run_alone(tmp_path / "longer", steps=6)
    assert losses(result["run_folder"]) == pytest.approx(losses(longer["run_folder"]), rel=1e-5)


@pytest.mark.system
@pytest.mark.parametrize(
    ("devices", "layout"),
    [
        (2, {"context_parallelism": 2, "shard_devices": 1, "recomputed_layers": 2}),
        # 16 rows of A and 256 of the fused weight do not divide by 3, nor do its three parts.
        (3, {"shard_devices": 3}),
    ],
)
def test_other_layouts_equal_one_rank(tmp_path, devices, layout):
    # Clipping would hide a gradient's scale too.
    shared = SMALL | {"global_batch_size": 6, "max_grad_norm": 1e6}
    options = ["--devices", devices, "--max-steps=4", *settings(**shared, **layout)]
    result = run(tmp_path, *QUICK, *options).json
    assert_trained_alike(result, run_alone(tmp_path / "alone", settings=shared))


@pytest.mark.system
def test_weights_in_fp8_are_gathered_whole(tmp_path, monkeypatch):
    """A CPU only emulates fp8, so it is refused there. Its values are right all the same."""
    (tmp_path / "sitecustomize.py").write_text(FP8_ON_A_CPU)
    monkeypatch.setattr(Platform, "check_supports", lambda *arguments: None)
    options = ["--devices=2", "--max-steps=2", "--precision=fp8", "--batch-size=4"]
    path = os.pathsep.join([str(tmp_path), *sys.path])
    ran = run(tmp_path, *QUICK, *options, *settings(**SMALL, shard_devices=2), PYTHONPATH=path)
    expected = run_alone(tmp_path / "alone", 2, precision="fp8", batch_size=4)
    assert_trained_alike(ran.json, expected, rel=1e-4, atol=1e-4)


def test_ranks_draw_different_dropout_masks(monkeypatch):
    plan, masks = resolve(NAME, Options(platform="CPU", quick=True)), []
    for rank in (0, 0, 1):
        ranks = Ranks(Placement(), torch.device("cpu"))
        monkeypatch.setattr(ranks, "rank", rank)
        Trainer(make_workload(plan, ranks, seed=1))
        masks.append(draw_mask(torch.empty(100, 1000), 0.1))
    assert torch.equal(masks[0], masks[1])
    assert masks[0].mean().item() == pytest.approx(0.9, abs=0.005)
    assert (masks[0] * masks[2]).mean().item() == pytest.approx(0.81, abs=0.005)


@pytest.mark.parametrize(
    ("platform", "nodes", "precision", "batch", "sharing", "shards", "recomputes"),
    [
        ("4xH100", 1, "fp8", 8, 1, 4, True),
        ("DGXH100", 1, "fp8", 8, 1, 8, True),
        # More shards would save recomputation, but be gathered over the network.
        ("DGXH100", 2, "fp8", 8, 2, 8, True),
        ("DGXH100", 8, "fp8", 8, 8, 2, False),
        ("DGXB200", 1, "fp8", 8, 1, 4, False),
        # As NVIDIA runs an NVL72.
        ("GB200", 18, "fp8", 9, 8, 1, False),
        ("4xMI355X", 1, "bf16", 8, 1, 2, False),
        # Only shared sequences fit these.
        ("DGXA100", 1, "bf16", 8, 4, 8, True),
    ],
)
def test_the_layouts_of_real_systems(
    platform, nodes, precision, batch, sharing, shards, recomputes
):
    plan = resolve(NAME, Options(platform=platform, nodes=nodes))
    assert (plan.precision, plan.recipe.global_batch_size) == (precision, batch)
    assert (plan.layout.context_parallel_size, plan.layout.shard_size) == (sharing, shards)
    assert bool(plan.layout.checkpointed_layers) == recomputes


def test_a_plan_says_which_nodes_must_share_a_rack_and_which_size_fits_a_small_gpu():
    notes = resolve(NAME, Options(platform="64xGB200")).notes
    assert any("--segment=2" in note and "context_parallelism=4" in note for note in notes)
    (warning,) = resolve(NAME, Options(platform="P100")).notes
    advised = warning.partition("--model ")[2].rstrip(".")
    assert resolve(NAME, Options(platform="P100", model=advised)).should_fit(1)


def test_nodes_with_unlike_bases_are_refused(monkeypatch):
    ranks = Ranks(Placement(), torch.device("cpu"))
    monkeypatch.setattr(ranks, "gather", lambda own: [own, own, ("random-cpu-1", "node7")])
    workload = make_workload(resolve(NAME, Options(platform="CPU", quick=True)), ranks, seed=1)
    with pytest.raises(trainmark.InputError, match="base weights on node7 are absent, or not"):
        workload.build_model()


@given(
    st.sampled_from(["DGXH100", "DGXH200", "DGXB200", "GB200", "MI300X", "MI355X"]),
    st.integers(1, 36),
)
def test_any_number_of_nodes_fits_within_the_rules_and_recomputes_no_more_than_it_must(name, nodes):
    plan = resolve(NAME, Options(platform=name, nodes=nodes, clear_caches=True))
    layout, recipe = plan.layout, plan.recipe
    assert plan.should_fit(plan.batch_size)
    assert not plan.departures
    assert plan.batch_size * plan.accumulation * layout.data_parallel_size == (
        recipe.global_batch_size
    )
    assert plan.site.domain_size % layout.shard_size == 0
    if layout.checkpointed_layers:
        fewer = recipe.replace(recomputed_layers=layout.checkpointed_layers - 1)
        assert not plan.site.holds(fewer, plan.batch_size)
