import json
import os
import resource
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch

from support import TOY, TRAINMARK, final_weights, log_events, losses, metric_lines, settings

STATEFUL = ["--seed=4", *settings(stateful=True, eval_every=4)]
FOLDER = Path("results/run_0")


def assert_same_run(first, second):
    assert first["status"] == second["status"] != "failed", (first["message"], second["message"])
    assert losses(first["run_folder"]) == losses(second["run_folder"])
    weights = (final_weights(run["run_folder"]) for run in (first, second))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert first["metrics"] == second["metrics"]


@pytest.mark.parametrize(
    ("name", "options"),
    [("SIGTERM", []), ("SIGINT", ["--precision=fp16"]), ("SIGUSR1", ["--batch-size=6"])],
)
def test_a_signal_saves_and_the_resumed_run_equals_an_uninterrupted_one(toy, name, options):
    stopped = toy(*STATEFUL, *options, *settings(fault=name, fault_batch=7, load_s=0.02))
    assert stopped.code == 5
    assert stopped.json["status"] == "interrupted"
    resumed = toy("--resume", FOLDER).json
    assert_same_run(resumed, toy(*STATEFUL, *options).json)
    assert "the run was resumed from a checkpoint" in resumed["not_submittable_because"]
    assert resumed["wall_s"] >= 20 * 0.02
    assert sum(resumed["phases_s"].values()) == pytest.approx(resumed["wall_s"], rel=0.01)
    assert [line["step"] for line in metric_lines(FOLDER, "evaluation")] == [4, 8, 12, 16, 20]
    assert len(log_events(FOLDER, "eval_accuracy")) == 5
    assert json.loads((FOLDER / "attempt_0/result.json").read_text()) == stopped.json


@pytest.mark.system
def test_a_signal_to_one_rank_stops_both_and_each_gets_its_own_state_back(toy):
    stopped = toy(*STATEFUL, "--devices=2", *settings(fault="SIGTERM", fault_rank=1, fault_batch=5))
    assert stopped.code == 5
    assert stopped.json["steps"] == 6
    assert_same_run(toy("--resume", FOLDER).json, toy(*STATEFUL, "--devices=2").json)


def test_a_damaged_newest_checkpoint_falls_back_and_says_so(toy):
    toy(*STATEFUL, "--checkpoint-every=3", "--max-steps=10")
    older, newest = sorted(FOLDER.glob("checkpoints/step_*"))
    contents = bytearray(newest.read_bytes())
    contents[200] ^= 1
    newest.write_bytes(contents)
    resumed = toy("--resume", FOLDER, "--max-steps=20")
    assert f"{newest.name} is damaged" in resumed.err
    assert older.name == "step_000000009.pt"
    assert "resumed after step 9" in resumed.err
    assert_same_run(resumed.json, toy(*STATEFUL).json)


def test_a_full_disk_during_a_save_leaves_the_previous_checkpoint_whole(toy, tmp_path):
    toy(*STATEFUL, "--checkpoint-every=2", "--max-steps=2")
    (saved,) = FOLDER.glob("checkpoints/step_*")
    before = saved.read_bytes()
    # Only the checkpoint may outgrow the limit: a log that cannot be written fails the run.
    limit = (len(before) + (FOLDER / "mllog.txt").stat().st_size) // 2
    ran = subprocess.run(
        [*TRAINMARK, "run", TOY, "--resume", FOLDER, "--max-steps=4"],
        capture_output=True,
        text=True,
        # Python would keep a bytecode file that the limit cut short.
        env={**os.environ, "PYTHONDONTWRITEBYTECODE": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    assert ran.returncode == 3
    assert "Earlier checkpoints are whole" in ran.stderr
    assert [path.read_bytes() for path in FOLDER.glob("checkpoints/*step_*")] == [before]


def test_a_kill_during_a_save_leaves_the_previous_checkpoint_whole(toy):
    toy(*STATEFUL, "--checkpoint-every=2", "--max-steps=2")
    # Opening a pipe that nobody drains holds the next save still, half-way.
    partial = FOLDER / "checkpoints/.step_000000004.pt.partial"
    os.mkfifo(partial)
    job = subprocess.Popen([*TRAINMARK, "run", TOY, "--resume", FOLDER, "--max-steps=20"])
    with partial.open("rb") as pipe:
        written = pipe.read(100)
        job.kill()
    job.wait()
    partial.unlink()
    partial.write_bytes(written)
    assert_same_run(toy("--resume", FOLDER).json, toy(*STATEFUL).json)


def test_a_changed_recipe_or_data_set_is_refused_and_nothing_is_lost(toy, tmp_path):
    (tmp_path / "data").write_text("first")
    toy("--data=data", "--checkpoint-every=2", "--max-steps=2")
    before = {path: path.read_bytes() for path in FOLDER.rglob("*.*")}
    toy("--resume", FOLDER, "--set=learning_rate=1").refused("learning_rate was 0.1, now 1.0")
    toy("--resume", FOLDER, "--devices=2").refused("world_size was 1, now 2")
    (tmp_path / "data").write_text("second")
    toy("--resume", FOLDER).refused("The data has changed")
    assert {path: path.read_bytes() for path in FOLDER.rglob("*.*")} == before


def test_only_an_unfinished_run_with_a_checkpoint_resumes(toy):
    toy("--set=targets.top1=0", "--checkpoint-every=1")
    toy("--resume", FOLDER).refused("has already finished")
    toy("--resume", toy("--set=fault=crash").json["run_folder"]).refused("no whole checkpoint")
    toy("--resume", ".").refused("no config.json")


BENCHMARKS = {
    "resnet50": ["--model=resnet18", "--global-batch-size=16"],
    "bert": settings(dropout=0.1, duplicates=1),
    "squad": settings(dropout=0.1),
    "maskrcnn": [],
    "spark": ["--global-batch-size=4", *settings(held_out=4)],
}


@pytest.mark.system
@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.long)])
@pytest.mark.parametrize("benchmark", BENCHMARKS)
def test_each_benchmark_resumes_mid_epoch_exactly(cli, benchmark, devices):
    command = ["run", benchmark, "--quick", "--seed=3", "--max-steps=14", "--json"]
    command += [f"--devices={devices}", *BENCHMARKS[benchmark]]
    job = subprocess.Popen([*TRAINMARK, *command], start_new_session=True)
    metrics = FOLDER / "metrics.jsonl"
    while job.poll() is None and not (metrics.exists() and metrics.read_text().count("\n") >= 2):
        time.sleep(0.005)
    # As a terminal or Slurm does: every process of the job, loaders included.
    os.killpg(job.pid, signal.SIGTERM)
    assert job.wait() == 5
    assert len(losses(FOLDER)) < 14
    assert_same_run(cli("run", benchmark, "--resume", FOLDER, "--json").json, cli(*command).json)
