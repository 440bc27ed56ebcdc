import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import TOY, TRAINMARK, execute, log_events, settings

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]


@pytest.mark.parametrize("devices", [1, 2])
def test_a_non_finite_loss_on_one_rank_stops_all(toy, devices):
    ran = toy("--devices", devices, *settings(fault="nan", fault_rank=devices - 1))
    assert ran.code == 4
    assert ran.json["status"] == "diverged"
    assert ran.json["steps"] == 4
    assert ran.err.count("learning rate 0.085 (base 0.1) and global batch 12") == 1
    assert log_events(ran.json["run_folder"], "run_stop")[0]["metadata"]["status"] == "aborted"


def test_endless_overflow_diverges(toy):
    ran = toy("--precision", "fp16", *settings(fault="overflow", steps=100))
    assert ran.code == 4
    assert "overflow" in ran.err
    assert ran.json["steps"] <= 3 + 17


def test_out_of_memory_suggests_a_batch_that_fits(toy):
    ran = toy(*settings(largest_batch=4))
    assert ran.code == 1
    assert ran.json["status"] == "failed"
    assert "This fits: --batch-size 3 --global-batch-size 12, which accumulates 4" in ran.err
    assert toy("--batch-size", 3, "--global-batch-size", 12, *settings(largest_batch=4)).code == 3


@pytest.mark.parametrize(
    ("fault", "rank", "code", "words"),
    [
        ("crash", 1, 1, "a toy crash"),
        ("input", 1, 2, "toy.bin is damaged"),
        ("SIGKILL", 1, 1, "Rank 1 was killed by SIGKILL"),
        ("SIGKILL", 0, 1, "Rank 0 was killed by SIGKILL"),
    ],
)
def test_one_failing_rank_ends_the_job_with_its_error(toy, tmp_path, fault, rank, code, words):
    ran = toy("--devices", 2, *settings(fault=fault, fault_rank=rank))
    assert ran.code == code
    assert ran.err.count("trainmark: ") == 1
    assert words in ran.err
    assert json.loads((tmp_path / "results/run_0/result.json").read_text())["status"] == "failed"


@pytest.mark.parametrize("is_resumed", [False, True])
def test_a_crash_in_the_set_up_is_recorded_unless_it_would_replace_a_result(
    toy, tmp_path, monkeypatch, is_resumed
):
    options = ["--resume", toy("--max-steps=2").json["run_folder"]] if is_resumed else []
    monkeypatch.setattr("trainmark.train.trainer.Trainer.warm_up", lambda trainer: 1 / 0)
    ran = toy(*options, "--max-steps=4")
    assert ran.code == 1
    assert "ZeroDivisionError" in ran.err
    stored = json.loads((tmp_path / "results/run_0/result.json").read_text())
    assert stored["status"] == ("not_converged" if is_resumed else "failed")


def test_a_miscounted_evaluation_is_never_reported(toy):
    ran = toy(*settings(fault="miscount"))
    assert ran.code == 1
    assert ran.json["metrics"] == {}
    assert "counted 100 samples of 101" in ran.err


@pytest.mark.system
def test_two_jobs_share_a_machine_and_an_out_folder(tmp_path):
    command = [*TRAINMARK, "run", TOY, "--platform=cpu", "--devices=2", "--json"]
    jobs = [subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) for _ in range(2)]
    results = [json.loads(job.communicate()[0]) for job in jobs]
    assert [result["steps"] for result in results] == [20, 20]
    assert results[0]["run_folder"] != results[1]["run_folder"]


def test_torchrun_starts_the_ranks_and_only_rank_0_prints(tmp_path):
    arguments = ["run", TOY, "--platform=cpu", "--json", *settings(targets={"top1": 0.5})]
    ran = execute([*TORCHRUN, "-m", "trainmark", *arguments], cwd=tmp_path)
    assert ran.code == 0
    assert ran.json["world_size"] == 2
    assert ran.err.count("Toy on CPU") == 1


def test_bad_input_leaves_no_run_folder(cli, tmp_path):
    (tmp_path / "empty").mkdir()
    cli("run", "resnet50", "--quick", "--model=resnet18", "--data=empty").refused("no train/")
    assert not list((tmp_path / "results").iterdir())


@pytest.mark.system
def test_ranks_that_cannot_start_end_with_the_message_alone(tmp_path):
    """As under srun, where rank 0 holds the store that the others talk to."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    step = {
        "STEP_NUM_TASKS": 3,
        "STEP_TASKS_PER_NODE": 3,
        "STEP_NODELIST": "127.0.0.1",
        "JOB_ID": 1,
    }

    def run_rank(rank):
        variables = {**step, "PROCID": rank, "LOCALID": rank}
        variables = {f"SLURM_{name}": value for name, value in variables.items()}
        command = [*TRAINMARK, "doctor", "--platform=DGXH100"]
        return execute(command, tmp_path, MASTER_PORT=port, CUDA_VISIBLE_DEVICES="", **variables)

    with ThreadPoolExecutor(3) as pool:
        ranks = list(pool.map(run_rank, range(3)))
    assert [(ran.code, len(ran.err.splitlines())) for ran in ranks] == [(1, 1), (1, 0), (1, 0)]
    assert "torch sees 0" in ranks[0].err
