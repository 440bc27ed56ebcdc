"""What a benchmark can set, and how the loop passes on what it does."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from support import TOY, metric_lines, settings
from trainmark.train import monitor


def toy_with(tmp_path, line):
    folder = shutil.copytree(TOY, tmp_path / "toy")
    manifest = folder / "benchmark.toml"
    manifest.write_text(f"{line}\n{manifest.read_text()}")
    return folder


@pytest.mark.parametrize(
    ("line", "target", "status"),
    [
        ("", 0.01, "success"),
        ("", 2, "not_converged"),
        ('better = { top1 = "less" }', 0.01, "not_converged"),
        ('better = { top1 = "less" }', 2, "success"),
    ],
)
def test_the_manifest_says_whether_a_target_is_a_floor_or_a_ceiling(
    cli, tmp_path, line, target, status
):
    ran = cli("run", toy_with(tmp_path, line), f"--set=targets.top1={target}", "--json")
    assert ran.json["status"] == status


@pytest.mark.parametrize(
    ("line", "words"),
    [('better = { top = "less" }', "Did you mean top1"), ('ruleset = "3.1"', "Did you mean 3.1.0")],
)
def test_a_manifest_that_names_what_does_not_exist_is_refused(cli, tmp_path, line, words):
    cli("plan", toy_with(tmp_path, line)).refused("benchmark.toml", words)


def test_synthetic_data_trains_the_benchmarks_model_and_leaves_its_data_alone(toy):
    # The toy's data would fail from its first batch on.
    synthetic = {"engine.synthetic_samples": 24, "targets": {}, "fault": "input", "fault_batch": 0}
    result = toy("--seed=1", *settings(**synthetic)).json
    steps = metric_lines(result["run_folder"])
    assert result["status"] == "success"
    assert result["epochs"] == 10
    assert "the data is synthetic" in result["not_submittable_because"]
    assert steps[5]["learning_rate"] == pytest.approx(0.075)
    assert steps[-1]["loss"] < steps[1]["loss"] / 2
    assert not list(Path(result["run_folder"], "checkpoints").iterdir())


def test_cuda_graphs_that_cannot_be_had_are_left_out_with_a_warning(cli, tmp_path):
    static = toy_with(tmp_path, "static_shapes = true")
    ran = cli("run", static, "--set=engine.cuda_graphs=true", "--json")
    assert "training without CUDA graphs, as they need a GPU" in ran.err
    assert [kernel["chosen"] for kernel in ran.json["kernels"]] == ["plain"]


def test_on_a_gpu_a_loss_is_read_two_steps_late_and_none_is_lost(monkeypatch):
    waits = []
    event = SimpleNamespace(record=lambda: None, synchronize=lambda: waits.append(1))
    monkeypatch.setattr(torch.cuda, "Event", lambda: event)
    monkeypatch.setattr(torch, "empty", lambda size, pin_memory: torch.zeros(size))
    watched = monitor.StepMonitor(SimpleNamespace(device=torch.device("cuda"), world_size=1))
    read = []
    for step in range(1, 6):
        watched.submit(step, 0.1, torch.tensor(10.0 * step), torch.tensor(1.0), stop=step == 2)
        readings = watched.readings(drain=step == 5)
        read.append([(reading.loss, reading.stop_requested) for reading in readings])
    assert read == [[], [], [(10, False)], [(20, True)], [(30, False), (40, False), (50, False)]]
    assert len(waits) == 5


@pytest.mark.parametrize(
    ("expected_steps", "options", "words"),
    [
        (7, [], "target expected at about"),
        (20, [], "per device  ends at about"),
        (20, settings(targets={}), "per device  ends at about"),
    ],
)
def test_progress_forecasts_the_target_where_that_is_known(
    toy, monkeypatch, expected_steps, options, words
):
    forecast = SimpleNamespace(steps=expected_steps)
    monkeypatch.setattr("trainmark.train.run.steps_to_converge", lambda *_: forecast)
    lines = toy("--set=engine.report_every=1", *options).err.splitlines()
    by_step = {line.split()[1]: line for line in lines if "per device" in line}
    assert words in by_step["10/20"]
    assert "target expected" not in by_step["11/20"]
