"""Real ranks on Gloo, against one process."""

import hashlib
import io
import json
import os
import pickle
import shutil
import sys
import threading
from pathlib import Path

import pytest
import torch

import trainmark
from support import TRAINMARK, execute, losses, metric_lines, settings
from trainmark.data.weights.reading import locate_weights, read_weights
from trainmark.launch.ranks import Ranks
from trainmark.plan.launcher import Placement

# 7 samples leave a rank without any, and 257 tokens give shards of different sizes.
SMALL = {"max_length": 32, "eval_samples": 7, "vocab_size": 257, "warmup_samples": 0}
OPTIONS = ["--quick", "--platform=CPU", "--seed=1", "--workers=0", "--json", *settings(**SMALL)]
FAULTY_READS = """
import os
if os.environ.get("RANK") == "1":
    from trainmark import InputError
    from trainmark.data.text.windows import Windows

    def read(self, place, real=Windows.read):
        part = "train" if len(self) > 20_000 else "validation"
        if f"{part} {place}" == os.environ["FAULTY_SEQUENCE"]:
            raise InputError("The tokens are gone.")
        return real(self, place)

    Windows.read = read
"""
FAULTY_SAVE = """
import errno, os, pathlib, signal
if os.environ.get("RANK") == "1":
    def open_file(path, mode="r", *rest, real=pathlib.Path.open, **options):
        file = real(path, mode, *rest, **options)
        if path.parent.name == "step_000000003.shards" and mode == "wb":
            if os.environ["FAULT"] == "kill":
                file.write(b"the start of a shard")
                file.flush()
                os.kill(os.getpid(), signal.SIGKILL)
            return real(pathlib.Path("/dev/full"), mode)
        return file

    pathlib.Path.open = open_file
"""


def run(cwd, *options):
    return execute([*TRAINMARK, "run", "llama31_8b", *OPTIONS, *options], cwd=cwd)


def run_with_fault(cwd, fault, *options, **variables):
    """Run on two ranks, which first execute the code `fault`."""
    (cwd / "sitecustomize.py").write_text(fault)
    command = [*TRAINMARK, "run", "llama31_8b", *OPTIONS, "--devices=2", "--max-steps=4", *options]
    return execute(command, cwd=cwd, PYTHONPATH=os.pathsep.join([str(cwd), *sys.path]), **variables)


def weights_of(result):
    return read_weights(locate_weights(result["run_folder"]))[0]


def run_alone(out, steps):
    options = {"quick": True, "platform": "CPU", "seed": 1, "workers": 0, "max_steps": steps}
    return trainmark.run("llama31_8b", out=out, settings=SMALL, **options)[0].model_dump()


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return run_alone(tmp_path_factory.mktemp("alone"), steps=4)


@pytest.fixture(scope="module")
def alone_for_longer(tmp_path_factory):
    return run_alone(tmp_path_factory.mktemp("longer"), steps=6)


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    """A run of two ranks, with checkpoints of steps 3 and 4."""
    options = ["--devices=2", "--max-steps=4", "--checkpoint-every=1", "--set=shard_devices=2"]
    return run(tmp_path_factory.mktemp("sharded"), *options).json


@pytest.fixture
def stopped(sharded, cli, tmp_path):
    """A copy of that run's folder, to resume or to damage."""
    return shutil.copytree(sharded["run_folder"], tmp_path / "stopped/run_0")


def shards_of(folder, step):
    return Path(folder, f"checkpoints/step_{step:09}.shards")


def assert_trained_alike(result, expected):
    assert losses(result["run_folder"]) == pytest.approx(losses(expected["run_folder"]), rel=1e-5)
    assert result["metrics"] == pytest.approx(expected["metrics"], rel=1e-5)
    assert result["eval_samples"] == 7
    assert result["samples_trained"] == 16 * expected["steps"]
    assert result["tokens_per_s"] == pytest.approx(32 * result["samples_per_s"])
    torch.testing.assert_close(weights_of(result), weights_of(expected), rtol=0, atol=2e-5)


def test_a_sharded_model_trains_and_scores_as_one_process_does(sharded, alone):
    assert_trained_alike(sharded, alone)


@pytest.mark.system
def test_replicas_with_context_parallelism_train_alike_and_trade_checkpoints(
    alone_for_longer, cli, tmp_path
):
    """The run goes from two replicas of two shards to four shards, and then to one rank."""
    layout = settings(context_parallelism=2, shard_devices=2, recomputed_layers=1)
    batch = ["--batch-size=4", "--global-batch-size=16"]
    folder = run(tmp_path, "--max-steps=4", "--devices=4", *batch, *layout).json["run_folder"]
    assert len(list(shards_of(folder, 4).glob("*.distcp"))) == 2

    other_layout = settings(context_parallelism=1, shard_devices=4)
    resumed = run(tmp_path, "--resume", folder, "--max-steps=5", *other_layout)
    assert "resumed after step 4" in resumed.err
    assert len(list(shards_of(folder, 5).glob("*.distcp"))) == 4

    last = cli("run", "llama31_8b", "--resume", folder, "--devices=1", "--max-steps=6", "--json")
    assert "resumed after step 5" in last.err
    assert_trained_alike(last.json, alone_for_longer)


def test_a_checkpoint_of_two_ranks_resumes_on_one(stopped, alone_for_longer, cli):
    on_two_ranks_s = torch.load(stopped / "checkpoints/step_000000004.pt")["elapsed_s"]
    ran = cli("run", "llama31_8b", "--resume", stopped, "--devices=1", "--max-steps=6", "--json")
    assert "resumed after step 4" in ran.err
    result = ran.json
    assert result["world_size"] == 1
    assert_trained_alike(result, alone_for_longer)
    # The second device counts for as long as it worked.
    device_s = result["wall_s"] + on_two_ranks_s
    per_device = result["samples_trained"] / device_s
    assert result["samples_per_s_per_device"] == pytest.approx(per_device)


@pytest.mark.system
def test_a_checkpoint_of_one_rank_resumes_on_two(alone, alone_for_longer, cli, tmp_path):
    folder = shutil.copytree(alone["run_folder"], tmp_path / "stopped/run_0")
    ran = cli("run", "llama31_8b", "--resume", folder, "--devices=2", "--max-steps=6", "--json")
    assert "resumed after step 4" in ran.err
    assert ran.json["world_size"] == 2
    assert_trained_alike(ran.json, alone_for_longer)


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--global-batch-size=8", "global_batch_size was 16, now 8"),
        ("--precision=bf16", "precision was fp32, now bf16"),
        ("--set=learning_rate=1", "learning_rate was"),
        ("--set=context_parallelism=2", "must divide the devices"),
        ("--devices=3", "global batch of 16, which 3 ranks cannot share"),
    ],
)
def test_other_ranks_do_not_free_the_recipe(stopped, cli, option, words):
    cli("run", "llama31_8b", "--resume", stopped, "--devices=1", option).refused(words)


@pytest.mark.parametrize(
    "suffix", [".pt", pytest.param(".shards", marks=pytest.mark.system)], ids=["file", "folder"]
)
def test_a_sharded_checkpoint_is_scored_on_one_rank(sharded, cli, suffix):
    checkpoint = shards_of(sharded["run_folder"], 4).with_suffix(suffix)
    scored = cli("evaluate", "llama31_8b", "--weights", checkpoint, "--json").json
    assert scored["metrics"] == pytest.approx(sharded["metrics"], rel=1e-6)


@pytest.mark.system
def test_an_unsharded_checkpoint_is_scored_on_two_ranks(alone, cli):
    checkpoint = Path(alone["run_folder"], "checkpoints/step_000000004.pt")
    scored = cli("evaluate", "llama31_8b", "--weights", checkpoint, "--devices=2", "--json").json
    assert scored["metrics"] == pytest.approx(alone["metrics"], rel=1e-6)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_each_rank_saves_its_half_in_a_format_that_torch_reads(sharded, tmp_path):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    shards, final = shards_of(sharded["run_folder"], 4), weights_of(sharded)
    size = 12 * sum(weight.numel() for weight in final.values())
    first, second = (file.stat().st_size for file in shards.glob("*.distcp"))
    assert 0.5 * size < min(first, second) <= max(first, second) < 0.55 * size
    assert shards.with_suffix(".pt").stat().st_size < 50_000
    assert sorted(shards.parent.glob("*.shards")) == [shards_of(sharded["run_folder"], 3), shards]

    dcp_to_torch_save(shards, tmp_path / "whole.pt")
    by_torch = torch.load(tmp_path / "whole.pt")
    by_trainmark, _ = read_weights(shards.with_suffix(".pt"))
    for name, weight in final.items():
        assert torch.equal(by_torch[f"model.{name}"], weight), name
        assert torch.equal(by_trainmark[name], weight), name


@pytest.mark.system
def test_a_large_shard_is_split_into_files(alone, cli, monkeypatch):
    monkeypatch.setattr("trainmark.train.checkpoints.sharded._FILE_BYTES", 1 << 20)
    monkeypatch.setattr("trainmark.train.checkpoints.sharded._HASHED_BYTES", 100_000)
    options = [*OPTIONS, "--set=engine.always_distribute=true", "--checkpoint-every=1"]
    folder = cli("run", "llama31_8b", *options, "--max-steps=2").json["run_folder"]
    sizes = [file.stat().st_size for file in shards_of(folder, 2).glob("*.distcp")]
    assert max(sizes) < 2 << 20 < sum(sizes) / 3
    assert_trained_alike(
        cli("run", "llama31_8b", "--resume", folder, "--max-steps=4", "--json").json, alone
    )
    assert not shards_of(folder, 2).exists()


ONE_SAVE = [*OPTIONS, "--set=engine.always_distribute=true", "--max-steps=1"]


@pytest.mark.system
def test_files_are_written_while_earlier_ones_are_hashed(cli, monkeypatch):
    third_is_begun, waits = threading.Event(), []

    def open_file(path, mode="r", *rest, real=Path.open, **options):
        if path.name == "__0_2_0.distcp" and mode == "wb":
            third_is_begun.set()
        if path.name == "__0_0_0.distcp" and mode == "rb" and all(waits):
            waits.append(third_is_begun.wait(10))
        return real(path, mode, *rest, **options)

    monkeypatch.setattr("trainmark.train.checkpoints.sharded._FILE_BYTES", 1 << 20)
    monkeypatch.setattr(Path, "open", open_file)
    cli("run", "llama31_8b", *ONE_SAVE)
    assert set(waits) == {True}


@pytest.mark.system
def test_a_save_leaves_nccl_room_for_its_first_gather(cli, monkeypatch):
    events = []

    def gather_object(*arguments, real=torch.distributed.gather_object, **options):
        events.append("gather")
        return real(*arguments, **options)

    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: events.append("free"))
    monkeypatch.setattr(torch.distributed, "gather_object", gather_object)
    cli("run", "llama31_8b", *ONE_SAVE, "--kernels=plain")
    assert events[:2] == ["free", "gather"]


def test_a_gather_on_rank_0_leaves_nccl_room_too(monkeypatch):
    events = []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: events.append("free"))
    monkeypatch.setattr(torch.distributed, "gather_object", lambda *_: events.append("gather"))
    Ranks(Placement(world_size=2), torch.device("cpu")).gather_on_main(None)
    assert events == ["free", "gather"]


def flip_a_bit(path):
    contents = bytearray(path.read_bytes())
    contents[len(contents) // 2] ^= 1
    path.write_bytes(contents)


@pytest.mark.system
def test_a_sharded_run_resumes_exactly_and_past_a_damaged_shard(stopped, tmp_path):
    whole = run(tmp_path, "--devices=2", "--max-steps=6").json
    flip_a_bit(shards_of(stopped, 4) / "__1_0_0.distcp")
    resumed = run(tmp_path, "--max-steps=6", "--resume", stopped)
    assert "__1_0_0.distcp is cut short, has changed" in resumed.err
    assert "resumed after step 3" in resumed.err
    assert losses(stopped) == losses(whole["run_folder"])
    torch.testing.assert_close(weights_of(resumed.json), weights_of(whole), rtol=0, atol=0)

    command = ["evaluate", "llama31_8b", "--weights", whole["run_folder"], "--platform=CPU"]
    scored = execute([*TRAINMARK, *command, "--devices=2", "--json"]).json
    assert scored["metrics"] == pytest.approx(whole["metrics"], rel=1e-6)


def replace_folder(shards, other):
    shutil.rmtree(shards)
    shutil.copytree(other, shards)


FOREIGN = "from another step, rank or run"
#: What each does to the newest shards, given the ones before them, and what the user is told.
DAMAGE = {
    "missing shard": (lambda new, old: (new / "__1_0_0.distcp").unlink(), "No such file"),
    "missing folder": (lambda new, old: shutil.rmtree(new), "chunks.json cannot be read"),
    "truncated": (lambda new, old: os.truncate(new / "__0_0_0.distcp", 100_000), "cut short"),
    "other step": (lambda new, old: shutil.copy(old / "__1_0_0.distcp", new), FOREIGN),
    "other rank": (
        lambda new, old: shutil.copy(new / "__0_0_0.distcp", new / "__1_0_0.distcp"),
        FOREIGN,
    ),
    "other save": (replace_folder, FOREIGN),
}


@pytest.mark.system
@pytest.mark.parametrize("kind", DAMAGE)
def test_damaged_shards_are_neither_scored_nor_trained_on(stopped, alone, cli, kind):
    damage, words = DAMAGE[kind]
    damage(shards_of(stopped, 4), shards_of(stopped, 3))
    checkpoint = shards_of(stopped, 4).with_suffix(".pt")
    cli("evaluate", "llama31_8b", "--weights", checkpoint).refused("is damaged", words)
    resumed = cli("run", "llama31_8b", "--resume", stopped, "--devices=1", "--json")
    assert words in resumed.err
    assert "resumed after step 3" in resumed.err
    assert_trained_alike(resumed.json, alone)


class MakesFolder:
    """Unpickling it makes the folder `executed`, which shows that code was run."""

    def __reduce__(self):
        return os.mkdir, ("executed",)


def test_no_part_of_a_checkpoint_is_executed(stopped, cli):
    shards, checkpoint = shards_of(stopped, 4), shards_of(stopped, 4).with_suffix(".pt")
    (shards / ".metadata").write_bytes(pickle.dumps(MakesFolder()))
    # The planted chunk gets the right digests, so that it reaches the unpickler.
    torch.save(MakesFolder(), planted := io.BytesIO())
    (shards / "planted.distcp").write_bytes(planted.getvalue())
    index = json.loads((shards / "chunks.json").read_text())
    entry = next(entry for entry in index if entry["tensor"] == "model.lm_head.weight")
    entry |= {"file": "planted.distcp", "start": 0, "length": planted.tell()}
    entry["sha256"] = hashlib.sha256(planted.getvalue()).hexdigest()
    (shards / "chunks.json").write_text(json.dumps(index))
    digest = hashlib.sha256((shards / "chunks.json").read_bytes()).hexdigest()
    torch.save(torch.load(checkpoint) | {"index_sha256": digest}, checkpoint)

    cli("evaluate", "llama31_8b", "--weights", checkpoint).refused("holds more than tensors")
    assert not Path("executed").exists()
    pickle.loads((shards / ".metadata").read_bytes())
    assert Path("executed").exists()


@pytest.mark.system
def test_a_rank_that_is_killed_in_a_save_leaves_the_last_checkpoint(alone, cli, tmp_path):
    killed = run_with_fault(tmp_path, FAULTY_SAVE, "--checkpoint-every=1", FAULT="kill")
    assert "Rank 1 was killed" in killed.err
    folder = tmp_path / "results/run_0"
    assert shards_of(folder, 3).exists()
    resumed = cli("run", "llama31_8b", "--resume", folder, "--devices=1", "--json")
    assert "resumed after step 2" in resumed.err
    assert_trained_alike(resumed.json, alone)
    assert list(folder.glob("checkpoints/*.shards")) == []


@pytest.mark.system
def test_a_save_that_fails_on_one_rank_holds_up_none(alone, tmp_path):
    ran = run_with_fault(tmp_path, FAULTY_SAVE, "--checkpoint-every=1", FAULT="full disk")
    assert "No space left on device" in ran.err
    assert_trained_alike(ran.json, alone)
    folder = Path(ran.json["run_folder"])
    assert sorted(folder.glob("checkpoints/*.shards")) == [
        shards_of(folder, 2),
        shards_of(folder, 4),
    ]


@pytest.mark.system
@pytest.mark.parametrize(
    "sequence", ["train 47", pytest.param("validation 6", marks=pytest.mark.long)]
)
def test_a_fault_in_one_ranks_data_saves_all_shards(alone, sequence, tmp_path):
    """Only the second rank reads these: in step 3, and in the evaluation after step 2."""
    options = settings(eval_every_samples=32, eval_batch_size=2)
    failed = run_with_fault(tmp_path, FAULTY_READS, *options, FAULTY_SEQUENCE=sequence)
    failed.refused("The tokens are gone.", "Step 2 is saved", "--resume")
    resumed = run(tmp_path, "--resume=results/run_0")
    assert "resumed after step 2" in resumed.err
    folder = resumed.json["run_folder"]
    assert losses(folder) == pytest.approx(losses(alone["run_folder"]), rel=1e-5)
    torch.testing.assert_close(weights_of(resumed.json), weights_of(alone), rtol=0, atol=2e-5)


@pytest.mark.system
@pytest.mark.parametrize(
    "narrow", [["--precision=bf16", "--set=narrow_exchange=true"], ["--precision=fp16"]]
)
def test_16_bits_follow_32(alone, narrow, tmp_path):
    result = run(tmp_path, "--devices=2", "--max-steps=4", *narrow).json
    assert losses(result["run_folder"]) == pytest.approx(losses(alone["run_folder"]), rel=2e-3)


def test_one_process_resumes_exactly(alone, cli):
    first = cli("run", "llama31_8b", *OPTIONS, "--max-steps=2").json["run_folder"]
    cli("run", "llama31_8b", "--resume", first, "--max-steps=4")
    assert losses(first) == losses(alone["run_folder"])
    assert metric_lines(first)[0]["learning_rate"] == 3e-3


def test_weights_of_another_size_are_refused(alone, cli):
    given = ["--weights", alone["run_folder"], "--set=vocab_size=300"]
    cli("evaluate", "llama31_8b", *given).refused("does not fit", "lm_head.weight")


def test_a_model_that_cannot_fit_is_refused_before_it_is_built(cli, monkeypatch):
    monkeypatch.setattr("os.sysconf", {"SC_PHYS_PAGES": 2**22, "SC_PAGE_SIZE": 4096}.get)
    cli("throughput", "llama31_8b").refused("120 GiB", "there are 16", "--model llama-400m")


@pytest.mark.system
@pytest.mark.parametrize(
    "command",
    [
        ["throughput", "--steps=2", "--warmup-steps=1", "--set=context_parallelism=2"],
        ["diagnose", "--seconds=0.3"],
    ],
)
def test_a_sharded_model_can_be_measured(command):
    ran = execute([*TRAINMARK, command[0], "llama31_8b", *OPTIONS, "--devices=2", *command[1:]])
    assert ran.code == 0, ran.err
    assert ran.json["samples_per_s"] > 0
