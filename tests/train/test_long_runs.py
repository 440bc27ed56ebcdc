"""A long run saves by itself, keeps within its disk, and touches no file of the user's."""

import errno
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support import losses, settings
from trainmark import InputError
from trainmark.train.batch_sources import ReadAhead
from trainmark.train.clock import Clock

FOLDER = Path("results/run_0")
CHECKPOINTS = FOLDER / "checkpoints"
STATEFUL = ["--seed=4", *settings(stateful=True)]


def saved_steps():
    return sorted(int(path.stem[5:]) for path in CHECKPOINTS.glob("step_?????????.pt"))


@pytest.fixture
def slow_steps(monkeypatch):
    """By the run's clock, each step takes ten minutes. Lists when each save begins."""
    end_step, save, minutes, saves = Clock.end_step, torch.save, [0], []

    def end_slow_step(clock):
        minutes[0] += 10
        clock._earlier_s += 600
        end_step(clock)

    monkeypatch.setattr(Clock, "end_step", end_slow_step)
    monkeypatch.setattr(torch, "save", lambda *given: saves.append(minutes[0]) or save(*given))
    return saves


def test_by_default_a_run_saves_hourly_and_resumes_after_a_crash(toy, slow_steps):
    crashed = toy(*STATEFUL, *settings(fault="crash", fault_batch=18)).json
    assert crashed["status"] == "failed"
    # This clock moves only once a step has made its request, which puts each save a step late.
    assert slow_steps == [70, 140]
    assert saved_steps() == [7, 14]
    assert crashed["phases_s"]["checkpoint"] > 0


def test_a_run_that_succeeds_removes_the_checkpoints_that_nobody_asked_for(toy, slow_steps):
    assert toy("--set=targets={}").json["status"] == "success"
    assert len(slow_steps) == 2
    assert saved_steps() == []
    assert (CHECKPOINTS / "model.safetensors").exists()


def test_a_run_on_synthetic_data_leaves_neither_checkpoints_nor_weights(toy, slow_steps):
    assert toy("--set=targets={}", "--set=engine.synthetic_samples=100").json["status"] == "success"
    assert len(slow_steps) == 2
    assert list(CHECKPOINTS.iterdir()) == []


def test_saving_by_the_clock_can_be_switched_off(toy, slow_steps):
    toy("--set=targets={}", "--set=engine.checkpoint_minutes=0")
    assert slow_steps == []


@pytest.mark.system
def test_ranks_agree_on_when_to_save_and_a_killed_run_goes_on_exactly(toy):
    options = [*STATEFUL, "--devices=2", *settings(load_s=0.02)]
    often = "--set=engine.checkpoint_minutes=0.001"
    killed = toy(*options, often, *settings(fault="SIGKILL once", fault_rank=1, fault_batch=15))
    assert killed.code == 1
    assert len(saved_steps()) == 2
    resumed = toy("--resume", FOLDER).json
    assert resumed["phases_s"]["checkpoint"] > 0
    assert sum(resumed["phases_s"].values()) == pytest.approx(resumed["wall_s"], rel=0.01)
    assert losses(FOLDER) == losses(toy(*options).json["run_folder"])


def test_a_run_that_is_cut_short_saves_its_last_step(toy):
    result = toy("--max-steps=14", "--checkpoint-every=4").json
    assert saved_steps() == [12, 14]
    # That save comes after the clock, so it is in no phase.
    assert sum(result["phases_s"].values()) == pytest.approx(result["wall_s"], abs=1e-3)


@pytest.fixture
def small_disk(toy, monkeypatch):
    """Sets how many checkpoints fit, and whether the free space shows it as a quota does not."""
    toy(*STATEFUL, "--max-steps=1", "--out=sized")
    size, save = Path("sized/run_0/checkpoints/step_000000001.pt").stat().st_size, torch.save

    def limit(checkpoints, is_quota=False):
        def free():
            return checkpoints * size - sum(path.stat().st_size for path in FOLDER.rglob("*.pt"))

        def save_if_it_fits(contents, file):
            if free() < size:
                raise OSError(errno.EDQUOT if is_quota else errno.ENOSPC, "No room")
            save(contents, file)

        monkeypatch.setattr(torch, "save", save_if_it_fits)
        if not is_quota:
            monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free()))

    return limit


@pytest.mark.parametrize("is_quota", [False, True])
def test_with_room_for_two_checkpoints_the_oldest_gives_way(toy, small_disk, is_quota):
    small_disk(2.5, is_quota)
    stopped = toy(*STATEFUL, "--checkpoint-every=4", *settings(fault="SIGTERM", fault_batch=9))
    assert stopped.code == 5
    assert saved_steps() == [8, 10]


def test_the_last_good_checkpoint_never_gives_way(toy, small_disk):
    toy(*STATEFUL, "--checkpoint-every=2", "--max-steps=4")
    newest = CHECKPOINTS / "step_000000004.pt"
    contents = bytearray(newest.read_bytes())
    contents[contents.rfind(torch.load(newest)["model"]["0.weight"].numpy().tobytes())] ^= 1
    newest.write_bytes(contents)
    small_disk(1.5, is_quota=True)
    resumed = toy("--resume", FOLDER, "--checkpoint-every=5", "--max-steps=5")
    assert "Cannot write" in resumed.err
    assert saved_steps() == [2]


def test_what_a_killed_save_left_behind_counts_as_room(toy, small_disk):
    toy(*STATEFUL, "--max-steps=2")
    small_disk(2.5)
    shards = CHECKPOINTS / "step_000000003.shards"
    shards.mkdir()
    (shards / "0.pt").write_bytes(bytes(3 * (CHECKPOINTS / "step_000000002.pt").stat().st_size))
    resumed = toy("--resume", FOLDER, "--max-steps=4")
    assert resumed.code == 3
    assert saved_steps() == [2, 4]


def test_a_run_without_room_for_its_checkpoints_does_not_start(toy, small_disk):
    # Most of so small a file is not tensors, so far less than two files is left.
    small_disk(0.05)
    toy(*STATEFUL).refused("two checkpoints take", "checkpoint_minutes=0")
    assert not FOLDER.exists()
    assert toy(*STATEFUL, "--set=engine.checkpoint_minutes=0").json["steps"] == 20


@pytest.mark.parametrize(
    "source", ["run_0/checkpoints/step_000000002", "run_1/checkpoints/step_000000004"]
)
def test_a_checkpoint_of_another_step_or_run_is_neither_used_nor_lost(toy, source):
    for seed in (4, 5):
        toy(*STATEFUL, f"--seed={seed}", "--checkpoint-every=2", "--max-steps=4")
    foreign = Path(f"results/{source}.pt").read_bytes()
    (CHECKPOINTS / "step_000000004.pt").write_bytes(foreign)
    resumed = toy("--resume", FOLDER, "--max-steps=20")
    assert "from another step, rank or run" in resumed.err
    assert losses(FOLDER) == losses(toy(*STATEFUL).json["run_folder"])
    assert (CHECKPOINTS / "step_000000004_aside_0.pt").read_bytes() == foreign


def test_pruning_leaves_the_users_files(toy):
    toy("--checkpoint-every=2", "--max-steps=4")
    names = ["step_000000001.pt", "step_000000002.copy.pt", "step_0_best.pt", "mine.shards/0.pt"]
    names.append("step_000000002.shards/notes.txt")
    for name in names:
        (CHECKPOINTS / name).parent.mkdir(exist_ok=True)
        (CHECKPOINTS / name).write_text("mine")
    assert toy("--resume", FOLDER, "--max-steps=10").code == 3
    assert saved_steps() == [1, 8, 10]
    assert {(CHECKPOINTS / name).read_text() for name in names} == {"mine"}


def test_a_refused_run_leaves_a_file_that_was_put_into_its_folder(toy, monkeypatch):
    def refuse(*arguments, **keywords):
        (FOLDER / "notes.txt").write_text("mine")
        raise InputError("No.")

    monkeypatch.setattr("trainmark.train.run.make_workload", refuse)
    toy().refused("No.")
    assert [path.name for path in FOLDER.iterdir()] == ["notes.txt"]


@pytest.mark.system
def test_a_zero_run_saves_after_a_fault_in_one_ranks_data(toy):
    options = [*STATEFUL, "--devices=2", "--batch-size=3", "--global-batch-size=12"]
    options.append("--set=engine.zero=true")
    failed = toy(*options, *settings(fault="vanished", fault_rank=1, fault_batch=7))
    failed.refused("toy.bin is gone", "Step 3 is saved")
    toy("--resume", FOLDER)
    assert losses(FOLDER) == losses(toy(*options).json["run_folder"])


@given(st.integers(0, 2), st.integers(1, 3), st.integers(9, 30))
def test_batches_last_until_all_ranks_have_heard_of_a_fault(lag, accumulation, good):
    def batches():
        yield from range(good)
        raise InputError("gone")

    ahead, trained, heard_at = ReadAhead(batches(), (lag + 1) * accumulation, 100), [], None
    while heard_at is None or len(trained) < heard_at:
        trained += [next(ahead) for _ in range(accumulation)]
        if ahead.fault and heard_at is None:
            heard_at = len(trained) + lag * accumulation
    assert trained == list(range(good - good % accumulation))


def test_a_fault_past_the_last_step_is_never_met():
    def batches():
        yield from range(4)
        raise InputError("gone")

    ahead = ReadAhead(batches(), ahead=3, total=4)
    assert [next(ahead) for _ in range(4)] == [0, 1, 2, 3]
    assert ahead.fault is None
