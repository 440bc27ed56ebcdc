import json
import os
import pty
import subprocess
import sys
import time

import pytest
import torch

import trainmark
from support import (
    TOY,
    TRAINMARK,
    execute,
    final_weights,
    log_events,
    losses,
    metric_lines,
    settings,
)
from trainmark.launch.ranks import Ranks
from trainmark.plan.launcher import Placement
from trainmark.plan.options import Options
from trainmark.plan.resolve import resolve
from trainmark.train.trainer import Trainer
from trainmark.train.workload import make_workload


def test_stops_at_the_first_evaluation_that_meets_the_target(toy):
    ran = toy("--seed", 1, *settings(eval_every=1, targets={"top1": 0.9}))
    result = ran.json
    scores = [line["metrics"]["top1"] for line in metric_lines(result["run_folder"], "evaluation")]
    assert ran.code == 0
    assert result["status"] == "success"
    assert max(scores[:-1]) < 0.9 <= scores[-1]
    assert result["samples_trained"] == 12 * len(scores)
    (start,), (stop,) = (log_events(result["run_folder"], key) for key in ("run_start", "run_stop"))
    assert stop["metadata"]["status"] == "success"
    assert stop["time_ms"] - start["time_ms"] == pytest.approx(
        result["time_to_train_s"] * 1e3, abs=1
    )


def test_a_spent_budget_has_no_time_to_train(toy, tmp_path):
    ran = toy("--max-steps", 7)
    folder = tmp_path / "results" / "run_0"
    assert ran.code == 3
    assert ran.json["status"] == "not_converged"
    assert ran.json["time_to_train_s"] is None
    assert ran.json == json.loads((folder / "result.json").read_text())
    assert [line["step"] for line in metric_lines(folder)] == list(range(1, 8))
    assert metric_lines(folder)[5]["learning_rate"] == pytest.approx(0.075)
    assert log_events(folder, "run_stop")[0]["metadata"]["status"] == "aborted"
    for name in ("config.json", "system.json", "result.json"):
        assert json.loads((folder / name).read_text())["format_version"] == 1


def test_runs_get_distinct_seeds_and_never_overwrite(toy):
    runs = [*toy("--runs", 3).json["runs"], toy().json]
    assert [run["run_folder"][-5:] for run in runs] == ["run_0", "run_1", "run_2", "run_3"]
    assert len({log_events(run["run_folder"], "seed")[0]["value"] for run in runs}) == 4
    assert losses(toy("--seed", runs[1]["seed"]).json["run_folder"]) == losses(
        runs[1]["run_folder"]
    )


@pytest.mark.parametrize(
    "split",
    [
        ["--batch-size", 3],
        ["--devices", 2],
        pytest.param(["--devices", 3, "--batch-size", 2], marks=pytest.mark.system),
    ],
)
def test_ranks_and_gradient_accumulation_give_the_gradients_of_one_large_batch(toy, split):
    whole, parts = (toy("--seed", 5, *extra).json for extra in ([], split))
    assert parts["batch_size"] < whole["batch_size"] == parts["global_batch_size"]
    assert losses(parts["run_folder"]) == pytest.approx(losses(whole["run_folder"]), rel=1e-5)
    torch.testing.assert_close(*(final_weights(run["run_folder"]) for run in (parts, whole)))
    assert parts["eval_samples"] == 101
    assert parts["metrics"] == whole["metrics"]
    assert parts["samples_per_s_per_device"] * parts["world_size"] == pytest.approx(
        parts["samples_per_s"]
    )


def test_a_slow_loader_shows_in_the_throughput_and_in_its_phase(toy):
    started = time.perf_counter()
    result = toy(*settings(load_s=0.05, compute_s=0.02, evaluate_s=0.15)).json
    stopwatch, phases = time.perf_counter() - started, result["phases_s"]
    assert phases["data_wait"] >= 20 * 0.05
    assert phases["compute"] >= 20 * 0.02
    assert phases["evaluation"] >= 2 * 0.15
    assert sum(phases.values()) == pytest.approx(result["wall_s"], rel=0.01)
    assert result["wall_s"] < stopwatch
    assert result["samples_per_s"] == pytest.approx(240 / result["wall_s"])


def test_warming_up_leaves_every_state_as_initialised():
    plan = resolve(TOY, Options(platform="CPU", precision="fp16", settings={"stateful": True}))
    ranks = Ranks(Placement(), torch.device("cpu"))
    fresh = Trainer(make_workload(plan, ranks, 3))
    random_state = torch.get_rng_state()
    warmed = Trainer(make_workload(plan, ranks, 3))
    warmed.warm_up()
    torch.testing.assert_close(warmed.model.state_dict(), fresh.model.state_dict(), rtol=0, atol=0)
    assert not warmed.optimizer.state
    assert warmed.scaler.state_dict() == fresh.scaler.state_dict()
    assert torch.equal(torch.get_rng_state(), random_state)


def test_gradient_accumulation_all_reduces_once_a_step(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        plan = resolve(TOY, Options(platform="CPU", devices=2, batch_size=2))
        ranks = Ranks(Placement(world_size=2), torch.device("cpu"))
        trainer = Trainer(make_workload(plan, ranks, 0))
        all_reduced_after = []

        def count(state, bucket):
            all_reduced_after.append(micro_batch)
            done = torch.futures.Future()
            done.set_result(bucket.buffer())
            return done

        trainer._trained.register_comm_hook(None, count)
        for micro_batch in range(3):
            trainer.accumulate(trainer.workload.synthetic_batch(2, 0), is_last=micro_batch == 2)
        assert all_reduced_after == [2]
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_differs_from_fp32_by_rounding_only(toy, precision):
    exact, mixed = (toy("--seed", 2, "--precision", name).json for name in ("fp32", precision))
    assert mixed["precision"] == precision
    assert losses(mixed["run_folder"]) != losses(exact["run_folder"])
    assert losses(mixed["run_folder"]) == pytest.approx(losses(exact["run_folder"]), abs=0.02)


def test_fp32_turns_tf32_off(toy):
    torch.backends.cudnn.allow_tf32 = True
    toy("--precision", "fp32")
    assert not torch.backends.cudnn.allow_tf32


@pytest.mark.system
def test_compiled_training_matches_eager(toy):
    eager, compiled = (toy("--seed", 2, flag).json for flag in ("--no-compile", "--compile"))
    assert compiled["compiled"]
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0
    assert losses(compiled["run_folder"]) == pytest.approx(losses(eager["run_folder"]), rel=1e-4)


def test_progress_is_a_bar_on_a_terminal_and_plain_lines_elsewhere(toy, tmp_path):
    plain = toy().err
    assert "\x1b" not in plain
    for words in ("loss", "samples/s total", "per device", "ends at about"):
        assert words in plain
    reader, terminal = pty.openpty()
    command = [*TRAINMARK, "run", TOY, *settings(load_s=0.02)]
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "120"}
    subprocess.run(command, stderr=terminal, stdout=subprocess.DEVNULL, env=environment)
    shown = os.read(reader, 1 << 16).decode()
    assert "━" in shown
    assert "per device" in shown


def test_the_python_api_runs_and_reads_back(tmp_path):
    (result,) = trainmark.run(TOY, platform="cpu", out=tmp_path, settings={"targets.top1": 0.5})
    assert result.status == "success"
    assert trainmark.read_result(tmp_path / "run_0") == result
    with pytest.raises(trainmark.InputError, match="Did you mean devices"):
        trainmark.run(TOY, device=2)


def test_planning_and_reading_import_no_torch():
    script = """
import sys, trainmark
from trainmark.cli.main import invoke
from trainmark.plan.benchmarks import builtin_folders
trainmark.run, trainmark.read_result, trainmark.Recipe
assert not any(invoke(lambda: ["plan", name, "--platform", "DGX1"]) for name in builtin_folders())
assert "torch" not in sys.modules
"""
    ran = execute([sys.executable, "-c", script])
    assert ran.code == 0, ran.err
