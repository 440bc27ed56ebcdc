"""Endings and settings at the edge of the rules."""

import json
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from support import TOY, log_events, losses, settings
from trainmark.hardware import page_cache
from trainmark.plan.options import Options
from trainmark.plan.resolve import resolve
from trainmark.report.package_files import _set_up
from trainmark.train import run as run_steps

SMALL_MASKRCNN = ["maskrcnn", "--quick", "--loader=torch", "--workers=0", "--json"]


@pytest.mark.parametrize(("steps", "status"), [(8, "not_converged"), (11, "success")])
def test_a_closed_run_succeeds_only_where_the_rules_evaluate(
    cli, tmp_path, monkeypatch, steps, status
):
    manifest = shutil.copytree(TOY, tmp_path / "toy") / "benchmark.toml"
    text = manifest.read_text().replace("2.0", "0.01").replace("steps = 20", f"steps = {steps}")
    manifest.write_text(f'mlperf_name = "resnet"\n{text}')
    monkeypatch.setenv("_TRAINMARK_CACHES_DROPPED", "1")
    result = cli("run", manifest.parent, "--clear-caches", "--json").json
    assert log_events(result["run_folder"], "submission_division")[0]["value"] == "closed"
    assert result["status"] == status
    assert result["submittable"] == (status == "success")
    logged = log_events(result["run_folder"], "run_stop")[0]["metadata"]["status"]
    assert logged == status.replace("not_converged", "aborted")


@pytest.mark.parametrize(("minutes", "division"), [(29, "closed"), (30, "open")])
def test_a_set_up_beyond_the_rules_30_minutes_is_not_submittable(
    cli, tmp_path, monkeypatch, minutes, division
):
    manifest = shutil.copytree(TOY, tmp_path / "toy") / "benchmark.toml"
    manifest.write_text(f'mlperf_name = "resnet"\n{manifest.read_text().replace("2.0", "0.01")}')
    monkeypatch.setenv("_TRAINMARK_CACHES_DROPPED", "1")
    early_clock = SimpleNamespace(time=lambda: time.time() - 60 * minutes)
    monkeypatch.setattr(run_steps, "time", early_clock)
    result = cli("run", manifest.parent, "--clear-caches", "--json").json
    folder, reasons = result["run_folder"], result["not_submittable_because"]
    started, stopped = (
        log_events(folder, key)[0]["time_ms"] for key in ("init_start", "init_stop")
    )
    assert (stopped - started) // 60_000 == minutes
    assert log_events(folder, "submission_division")[0]["value"] == division
    assert result["status"] == "success"
    assert result["submittable"] == (division == "closed")
    too_slow = "the set-up took 30 minutes, and the rules allow 30"
    assert reasons == ([] if division == "closed" else [too_slow])


@pytest.mark.system
def test_mask_rcnn_can_train_on_from_its_last_step(cli):
    ended = cli("run", *SMALL_MASKRCNN, "--set=training_steps=5").json
    advice = ended["message"].partition("Continue it with ")[2].split()
    assert ended["status"] == "not_converged"
    assert cli("run", *SMALL_MASKRCNN, *advice).json["steps"] == 6


@pytest.mark.parametrize(
    ("fault", "stateful", "status"),
    [
        ("one huge input", False, "success"),
        ("one huge input", True, "diverged"),
        ("nan", False, "diverged"),
    ],
)
def test_fp16_skips_a_step_that_overflows_and_leaves_no_trace(toy, fault, stateful, status):
    result = toy("--precision=fp16", *settings(fault=fault, stateful=stateful, targets={})).json
    assert result["status"] == status
    assert losses(result["run_folder"])[3] is None


def test_running_out_of_memory_in_a_distributed_backward_pass_is_explained(toy):
    ran = toy(*settings(fault="memory", **{"engine.always_distribute": True}))
    assert ran.code == 1, ran.err
    assert "Try: --batch-size 6" in ran.err, ran.err
    assert Path(ran.json["run_folder"], "result.json").exists()


def test_weights_are_scored_whatever_engine_settings_trained_them(toy, cli):
    run = toy("--precision=fp16", "--set=engine.half_weights=true").json["run_folder"]
    assert cli("evaluate", TOY, "--weights", run, "--json").json["eval_samples"] == 101


def test_the_advice_to_lower_the_evaluation_batch_works():
    given = {"global_eval_batch_size": 96}
    plans = (
        resolve("maskrcnn", Options(platform="DGXH100", settings=given | more))
        for more in ({}, {"eval_batch_size": 6})
    )
    assert [plan.eval_batch_size for plan in plans] == [12, 6]


def test_a_run_resumes_with_its_own_recipe_after_the_defaults_have_changed(cli, tmp_path):
    manifest = shutil.copytree(TOY, tmp_path / "toy") / "benchmark.toml"
    run = cli("run", "./toy", "--max-steps=2", "--checkpoint-every=2", "--json").json["run_folder"]
    manifest.write_text(manifest.read_text().replace("batch_size = 12", "batch_size = 20"))
    resumed = cli("run", "./toy", "--resume", run, "--max-steps=4", "--json").json
    assert resumed["steps"] == 4
    assert resumed["global_batch_size"] == 12
    assert resumed["batch_size"] == 12
    assert json.loads(Path(run, "config.json").read_text())["global_batch_size"] == 12


def test_a_package_installs_the_build_of_torch_that_was_used():
    script = _set_up({"torch": "2.14.1+cu126", "torchvision": "0.29.1+cu126"})
    assert '/whl/cu126}" torch==2.14.1 torchvision==0.29.1' in script


def test_evicting_gives_up_in_time(tmp_path, monkeypatch):
    for name in "abc":
        (tmp_path / name).touch()
    assert page_cache.evict_files(tmp_path) == (3, 3)
    monkeypatch.setattr(page_cache, "_EVICTION_LIMIT_S", -1)
    assert page_cache.evict_files(tmp_path) == (0, 3)
