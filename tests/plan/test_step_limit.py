"""A run that has missed its target stops at a few times the steps that the reference needed."""

import json
import shutil
from importlib import resources
from pathlib import Path

import pytest

from support import TOY, log_events, metric_lines
from trainmark import api
from trainmark.plan.options import Options


def plan_of(name, **options):
    return api.make_plan(name, Options(platform="DGXH100", **options))


@pytest.mark.parametrize("name", ["resnet50", "bert", "maskrcnn", "llama31_8b"])
def test_the_limit_spares_every_reference_run_and_changes_no_hyperparameter(name):
    devices = 8 if name == "llama31_8b" else 1
    manifest = plan_of(name).benchmark.manifest
    rules = resources.files("mlperf_logging") / f"rcp_checker/training_{manifest.ruleset}"
    for point in json.loads((rules / f"rcps_{manifest.mlperf_name}.json").read_text()).values():
        plan = plan_of(name, global_batch_size=point["BS"], devices=devices)
        recipe, samples = plan.recipe, plan.recipe.train_samples
        whole, limited = recipe.schedule(samples), plan.schedule(samples)
        last_epoch = recipe.epoch_number(limited.max_steps, whole)
        assert last_epoch <= 3.5 * max(point["Epochs to converge"])
        if limited.max_steps < whole.max_steps:
            assert last_epoch >= 2 * max(point["Epochs to converge"])
            assert limited.max_steps in whole.evaluation_steps
        assert recipe.log_values(limited, 1) == recipe.log_values(whole, 1)
        step = limited.max_steps - 1
        assert recipe.learning_rate_at(step, limited) == recipe.learning_rate_at(step, whole)


@pytest.mark.parametrize(
    ("words", "is_limited"),
    [
        ([], True),
        (["--model=llama-1b"], True),
        (["--set=targets.loss=3.5"], True),
        (["--set=targets.loss=3.0"], False),
        (["--set=targets={}"], False),
        (["--set=training_steps=1200000"], False),
        (["--max-steps=1200000"], False),
    ],
)
def test_whoever_asks_for_more_than_the_reference_did_gets_it(cli, words, is_limited):
    command = ["plan", "llama31_8b", "--platform=DGXH100", *words]
    steps = cli(*command, "--json").json["max_steps"]
    if is_limited:
        assert steps < 50_000
    else:
        assert steps == 1_200_000
    assert ("3 times what MLPerf's reference needs" in cli(*command).out) == is_limited


def test_a_small_data_set_keeps_its_schedule():
    plan = plan_of("maskrcnn")
    assert plan.schedule(1000).max_steps >= plan.schedule(plan.recipe.train_samples).max_steps // 2


def test_a_run_stops_there_says_why_and_can_go_on(cli):
    # The toy takes the name of ResNet-50, whose reference needs 35 epochs. A step is one epoch.
    manifest = shutil.copytree(TOY, Path("toy")) / "benchmark.toml"
    text = manifest.read_text().replace("steps = 20", "steps = 9999").replace("= 100", "= 12")
    manifest.write_text(f'mlperf_name = "resnet"\n{text}')
    ran = cli("run", "./toy", "--json")
    assert ran.code == 3
    assert ran.json["steps"] == 110
    in_set = cli("run", "./toy", "--runs=2", "--out=set", "--json").json["runs"][0]
    assert in_set["message"].endswith(f"--resume {in_set['run_folder']} --runs 1 --max-steps 220")
    assert "3 times what MLPerf's reference needs" in ran.err
    folder = ran.json["run_folder"]
    assert metric_lines(folder)[-1]["learning_rate"] == pytest.approx(0.1 * (1 - 109 / 9999))
    assert log_events(folder, "run_stop")[0]["metadata"]["status"] == "aborted"
    assert f"--resume {folder} --max-steps 220" in ran.err
    assert cli("run", "./toy", "--resume", folder, "--max-steps=220", "--json").json["steps"] == 220
