"""Real ranks on Gloo, against one process."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

import trainmark
from support import TRAINMARK, execute, losses, metric_lines, settings
from trainmark.data.weights.reading import locate_weights, read_weights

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


def run(cwd, *options):
    return execute([*TRAINMARK, "run", "llama31_8b", *OPTIONS, *options], cwd=cwd)


def weights_of(result):
    return read_weights(locate_weights(result["run_folder"]))[0]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    options = {"quick": True, "platform": "CPU", "seed": 1, "workers": 0, "max_steps": 4}
    out = tmp_path_factory.mktemp("alone")
    return trainmark.run("llama31_8b", out=out, settings=SMALL, **options)[0].model_dump()


@pytest.mark.parametrize(
    "layout",
    [
        ["--devices=2"],
        pytest.param(
            [
                *("--devices=4", "--batch-size=4", "--global-batch-size=16"),
                *settings(context_parallelism=2, shard_devices=2, recomputed_layers=1),
            ],
            marks=pytest.mark.system,
        ),
    ],
    ids=["sharded", "two copies that split each sequence and accumulate"],
)
def test_any_layout_trains_and_scores_as_one_process_does(alone, layout, tmp_path):
    result = run(tmp_path, "--max-steps=4", *layout).json
    assert losses(result["run_folder"]) == pytest.approx(losses(alone["run_folder"]), rel=1e-5)
    assert result["metrics"] == pytest.approx(alone["metrics"], rel=1e-5)
    assert (result["eval_samples"], result["samples_trained"]) == (7, 64)
    assert result["tokens_per_s"] == pytest.approx(32 * result["samples_per_s"])
    torch.testing.assert_close(weights_of(result), weights_of(alone), rtol=0, atol=2e-5)


@pytest.mark.system
def test_a_sharded_run_resumes_exactly_and_past_a_damaged_shard(tmp_path):
    options = ["--devices=2", "--checkpoint-every=1"]
    whole, first = (run(tmp_path, *options, f"--max-steps={steps}").json for steps in (6, 4))
    folder = Path(first["run_folder"], "checkpoints")
    shards = sorted(str(own.relative_to(folder)) for own in folder.glob("*.shards/*"))
    assert shards == [f"step_00000000{step}.shards/{rank}.pt" for step in (3, 4) for rank in (0, 1)]
    size = 12 * sum(own.numel() for own in weights_of(first).values())
    assert 0.5 * size < (folder / shards[0]).stat().st_size < 0.55 * size
    assert (folder / "step_000000004.pt").stat().st_size < 50_000

    damaged = bytearray((folder / shards[-1]).read_bytes())
    damaged[len(damaged) // 2] ^= 1
    (folder / shards[-1]).write_bytes(damaged)
    resumed = run(tmp_path, *options, "--max-steps=6", "--resume", first["run_folder"])
    assert "resumed after step 3" in resumed.err
    assert losses(first["run_folder"]) == losses(whole["run_folder"])
    torch.testing.assert_close(weights_of(resumed.json), weights_of(whole), rtol=0, atol=0)

    command = ["evaluate", "llama31_8b", "--weights", whole["run_folder"], "--platform=CPU"]
    scored = execute([*TRAINMARK, *command, "--devices=2", "--json"]).json
    assert scored["metrics"] == pytest.approx(whole["metrics"], rel=1e-6)


@pytest.mark.system
@pytest.mark.parametrize(
    "other", ["step", *(pytest.param(kind, marks=pytest.mark.long) for kind in ("rank", "run"))]
)
def test_a_shard_of_another_step_rank_or_run_counts_as_damaged(other, tmp_path):
    options = ["--devices=2", "--checkpoint-every=1", "--max-steps=4"]
    folder = source = Path(run(tmp_path, *options).json["run_folder"])
    shard, unbroken = "checkpoints/step_00000000{}.shards/{}.pt".format, losses(folder)
    label = torch.load(folder / shard(4, 1))["label"]
    assert (label["step"], label["rank"], label["seed"]) == (4, 1, 1)
    if other == "run":
        source = Path(run(tmp_path, *options).json["run_folder"])
    foreign = {"step": shard(3, 1), "rank": shard(4, 0), "run": shard(4, 1)}[other]
    shutil.copy(source / foreign, folder / shard(4, 1))
    resumed = run(tmp_path, "--resume", folder)
    assert "from another step, rank or run" in resumed.err
    assert "resumed after step 3" in resumed.err
    assert losses(folder) == unbroken


@pytest.mark.system
@pytest.mark.parametrize(
    "sequence", ["train 47", pytest.param("validation 6", marks=pytest.mark.long)]
)
def test_a_fault_in_one_ranks_data_saves_all_shards(alone, sequence, tmp_path):
    """Only the second rank reads these: in step 3, and in the evaluation after step 2."""
    (tmp_path / "sitecustomize.py").write_text(FAULTY_READS)
    options = ["--devices=2", "--max-steps=4", *settings(eval_every_samples=32, eval_batch_size=2)]
    command = [*TRAINMARK, "run", "llama31_8b", *OPTIONS, *options]
    path = os.pathsep.join([str(tmp_path), *sys.path])
    failed = execute(command, cwd=tmp_path, PYTHONPATH=path, FAULTY_SEQUENCE=sequence)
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
    assert (ran.code, ran.json["samples_per_s"] > 0) == (0, True), ran.err
