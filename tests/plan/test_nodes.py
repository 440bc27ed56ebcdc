"""Plans for several nodes, what they need, and the commands that launch them."""

import json
import os
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import trainmark
from support import execute
from trainmark.cli.launch import run_arguments
from trainmark.plan.benchmarks import builtin_folders
from trainmark.plan.options import Options
from trainmark.plan.platforms import builtin_platforms
from trainmark.plan.resolve import resolve

LARGEST_POINTS = {"resnet50": 67_840, "bert": 16_384, "maskrcnn": 272}
L4 = 'device_name = "L4"\ndevices = 2\nmemory_gb = 24\ncompute_capability = 8.9\n'


def plan(benchmark, **options):
    return resolve(benchmark, Options(**{"platform": "DGXH100", **options}))


@pytest.mark.parametrize(
    ("benchmark", "nodes", "published"),
    # From the MLPerf 3.1 logs of Dell on 2 nodes and of NVIDIA on 8.
    [("resnet50", 2, 3200), ("bert", 2, 1536), ("bert", 8, 4608), ("maskrcnn", 8, 256)],
)
def test_the_chosen_batch_is_the_one_that_submitters_chose(benchmark, nodes, published):
    chosen = plan(benchmark, platform="DGXH200", nodes=nodes).recipe.global_batch_size
    assert chosen == pytest.approx(published, rel=0.021)


@pytest.mark.parametrize(("benchmark", "least"), [("resnet50", 50), ("bert", 32), ("maskrcnn", 2)])
def test_each_gpu_of_16_nodes_is_fed(benchmark, least):
    chosen = plan(benchmark, nodes=16)
    assert chosen.batch_size >= least
    assert chosen.source == "derived"


@given(
    benchmark=st.sampled_from(list(LARGEST_POINTS)),
    platform=st.sampled_from(sorted(set(builtin_platforms()) - {"CPU"})),
    nodes=st.integers(2, 40) | st.integers(2, 600),
    scaling=st.sampled_from([None, "rescale"]),
)
def test_no_automatic_choice_leaves_the_rules(benchmark, platform, nodes, scaling):
    options = {"platform": platform, "nodes": nodes, "scaling": scaling, "clear_caches": True}
    gpus = nodes * plan(benchmark, platform=platform).devices
    if gpus > LARGEST_POINTS[benchmark]:
        with pytest.raises(trainmark.InputError, match=f"--global-batch-size {gpus}"):
            plan(benchmark, **options)
    else:
        chosen = plan(benchmark, **options)
        assert chosen.recipe.global_batch_size <= LARGEST_POINTS[benchmark]
        assert chosen.not_submittable_because == ()


def test_keep_batch_keeps_it():
    kept = plan("resnet50", nodes=16, scaling="keep-batch")
    assert kept.batch_size == 25
    assert kept.recipe == plan("resnet50").recipe


@pytest.mark.parametrize(
    ("options", "source"),
    [
        ({}, "published"),
        ({"nodes": 8}, "published"),
        ({"nodes": 2, "scaling": "keep-batch"}, "derived"),
        ({"devices": 4}, "derived"),
        ({"batch_size": 200}, "derived"),
        ({"precision": "bf16"}, "derived"),
    ],
)
def test_only_the_published_run_itself_is_called_published(options, source):
    assert plan("resnet50", **options).source == source


def test_published_configs_have_their_sources_values():
    assert plan("resnet50", platform="DGXA100").recipe.first_eval_epoch == 4
    assert plan("bert", platform="DGXA100").precision == "fp16"
    limits = [plan("maskrcnn", platform=name).recipe.training_steps for name in ("DGXH100", "DGX1")]
    assert limits == [40_000, 80_000]


# The Llamas fit only the larger platforms; their own tests have what they say on the others.
@pytest.mark.parametrize(
    "benchmark", sorted(builtin_folders().keys() - {"llama31_8b", "llama2_70b_lora"})
)
def test_every_platform_has_a_plan_that_fits(cli, benchmark):
    for platform in builtin_platforms():
        values = cli("plan", benchmark, f"--platform={platform}", "--json").json
        assert values["memory_gb"] <= (values["platform"]["memory_gb"] or 64), platform
        has_dali = benchmark != "causal_lm" and not platform.startswith("MI")
        assert values["loader"] == ("dali" if has_dali else "torch")


def test_plan_warns_of_a_batch_that_will_not_fit(cli, tmp_path):
    (tmp_path / "box.toml").write_text(L4)
    ran = cli("plan", "resnet50", "--platform=box.toml", "--batch-size=4000")
    assert "each GPU has 24" in ran.out


def test_the_emitted_line_runs_the_same_plan(cli, tmp_path):
    (tmp_path / "it's $(touch x).toml").write_text(L4)
    (tmp_path / "sbatch").write_text(
        f"#!{sys.executable}\nimport json, os, sys\nprint(json.dumps([sys.argv, dict(os.environ)]))"
    )
    (tmp_path / "sbatch").chmod(0o755)
    options = ["--platform=it's $(touch x).toml", "--nodes=3", "--data=a b", "--org=A 'B' $C"]
    options += ["--no-telemetry", "--no-compile", "--set=targets.top1=0.7", "--set=optimizer=sgd"]
    options += ["--runs=5", "--devices=2", "--clear-caches"]
    line = cli("plan", "resnet50", *options, "--emit=sbatch").out
    path = f"{tmp_path}:{os.environ['PATH']}"
    ran = execute(["bash", "-c", line], cwd=tmp_path, PATH=path, SEED=7)
    (_, nodes, minutes, script), variables = json.loads(ran.out)
    direct = cli("plan", "resnet50", *options, "--json").json
    assert cli("plan", *run_arguments(variables)[1:], "--json").json == direct
    assert nodes == "--nodes=3"
    assert minutes == f"--time={direct['walltime_minutes']}"
    assert script.endswith("slurm/run.sub")
    assert not (tmp_path / "x").exists()


def test_what_cannot_be_launched_is_refused(cli):
    cli("plan", "bert", "--emit=sbatch").refused("--platform")
    cli("plan", "bert", "--platform=DGX1", "--nodes=2", "--emit=docker").refused("one node")
    line = cli("plan", "bert", "--platform=DGX1", "--emit=docker").out
    assert "DATADIR: Set it to" in execute(["bash", "-c", line], DATADIR="").err
