"""Whatever ends a healthy run, it saves if it can and says why. Nothing hangs or is left behind."""

import json
import os
import pty
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
from PIL import Image

from support import ROOT, TOY, TRAINMARK, execute, losses, settings
from trainmark import folder_lock
from trainmark.data.text.documents import QUICK_TEXT
from trainmark.launch import stall_guard
from trainmark.processes import STOP_SIGNALS

FOLDER = Path("results/run_0")
SLOW = ["--seed=4", *settings(stateful=True, load_s=0.01, targets={})]
ENDLESS = [*SLOW, *settings(steps=10**6, eval_every=10**5)]
QUICK_WATCHDOG = """
import os
if "RANK" in os.environ:
    from trainmark.launch import watchdog

    watchdog._POLL_S /= 5
    watchdog._SILENCE_LIMIT_S /= 5
    watchdog._HURRIED_LIMIT_S /= 5
    watchdog._UNWIND_WITHIN_S /= 2
"""
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="mounts a file system")


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def steps_logged(folder=FOLDER):
    metrics = folder / "metrics.jsonl"
    return metrics.read_text().count('"train"') if metrics.exists() else 0


def result():
    return json.loads((FOLDER / "result.json").read_text())


class Job(subprocess.Popen):
    def members(self):
        """The living processes of the job's session, other than itself, oldest first."""
        found = []
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError):
                state, _, _, session = stat.read_text().rpartition(")")[2].split()[:4]
                if int(session) == self.pid and state != "Z":
                    found.append(int(stat.parent.name))
        return sorted(set(found) - {self.pid})

    def is_idle(self):
        def ticks():
            fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
            return int(fields[11]) + int(fields[12])

        before = ticks()
        time.sleep(2)
        return ticks() - before < 5

    def trains_on(self, steps=3):
        before = steps_logged()
        wait_for(lambda: steps_logged() >= before + steps or self.poll() is not None)
        assert self.poll() is None, Path("err").read_text()

    def ending(self, seconds=60):
        """The exit code, and the one message."""
        code, said = self.wait(seconds), Path("err").read_text()
        wait_for(lambda: not self.members(), seconds=10)
        assert "Traceback" not in said, said
        assert said.count("trainmark: ") <= 1, said
        return code, said.partition("trainmark: ")[2]


@pytest.fixture
def start(cli):
    jobs = []

    def call(*arguments, **streams):
        with Path("err").open("w") as errors:
            streams = {"stdout": subprocess.DEVNULL, "stderr": errors, **streams}
            command = [*TRAINMARK, *map(str, arguments)]
            jobs.append(Job(command, start_new_session=True, **streams))
        return jobs[-1]

    yield call
    for job in jobs:
        with suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)
        job.wait()


@pytest.fixture
def pictures(tmp_path):
    noise = random.Random(0)
    for split in ("train", "val"):
        for number in range(16):
            path = tmp_path / "set" / split / "ab"[number % 2] / f"{number}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.frombytes("RGB", (64, 64), noise.randbytes(64 * 64 * 3)).save(path)
    small = ["--quick", "--model=squeezenet1_1", "--data=set", "--global-batch-size=8"]
    return ["run", "classifier", *small, "--workers=1", *settings(targets={}, epochs=10_000)]


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.system
def test_vanished_data_saves_the_model(toy, devices):
    options = ["--seed=1", f"--devices={devices}"]
    ran = toy(*options, *settings(fault="vanished", fault_rank=devices - 1))
    ran.refused("toy.bin is gone", "Step 3 is saved")
    assert result()["status"] == "failed"
    toy("--resume", FOLDER)
    assert losses(FOLDER) == losses(toy(*options).json["run_folder"])


def test_a_wait_for_data_ends_by_itself_in_time(toy, monkeypatch):
    monkeypatch.setattr(stall_guard, "_PATIENCE_S", 0.6)
    ran = toy(*settings(fault="stall"))
    assert ran.code == 1
    assert "got no data" in ran.err
    assert "Step 3 is saved" in ran.err


def test_a_run_that_is_cut_short_is_no_success_and_can_go_on(toy):
    assert toy("--set=targets={}", "--max-steps=2", "--out=my runs").code == 3
    assert toy("--resume=my runs/run_0", "--max-steps=20").json["status"] == "success"
    assert "--resume '/" in toy("--out=my runs", *settings(fault="SIGHUP")).json["message"]


def test_a_closed_pipe_does_not_end_training(start):
    job = start("run", TOY, *ENDLESS, "--set=engine.report_every=1", stderr=subprocess.PIPE)
    job.stderr.readline()
    job.stderr.close()
    job.trains_on(20)
    job.send_signal(signal.SIGHUP)
    assert job.wait(60) == 5
    assert result()["status"] == "interrupted"


def test_under_nohup_a_hangup_does_not_end_training(tmp_path):
    command = ["nohup", *TRAINMARK, "run", TOY, "--json", *settings(fault="SIGHUP", targets={})]
    ran = execute(command, cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
    assert ran.code == 0, ran.err
    assert ran.json["status"] == "success"


def test_a_closed_terminal_does_not_end_training(start):
    reader, terminal = pty.openpty()
    # A session's leader adopts the first terminal that it opens.
    adopt = os.ttyname(terminal)
    streams = {"stdin": terminal, "stdout": terminal, "stderr": terminal}
    job = start("run", TOY, *ENDLESS, preexec_fn=lambda: os.open(adopt, os.O_RDWR), **streams)
    job.trains_on()
    os.close(terminal)
    os.close(reader)
    job.trains_on(50)
    job.terminate()
    assert job.wait(60) == 5


def test_a_folder_has_one_writer_and_a_dead_one_does_not_count(start, toy):
    job = start("run", TOY, *ENDLESS, "--checkpoint-every=2")
    job.trains_on(5)
    toy("--resume", FOLDER).refused(f"Process {job.pid}", "still writing")
    job.trains_on()
    job.kill()
    job.wait()
    last = steps_logged() + 1
    assert toy("--resume", FOLDER, f"--max-steps={last}").json["steps"] == last


def test_another_hosts_claim_lapses_only_once_it_is_no_longer_touched(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_lock, "_LEASE_S", 1.0)
    monkeypatch.setattr(folder_lock, "_TOUCH_EVERY_S", 0.1)
    marker = tmp_path / folder_lock.LOCK_FILE
    with folder_lock.FolderLock(tmp_path):
        foreign = marker.read_text().replace(os.uname().nodename, "elsewhere")
    marker.write_text(foreign)
    with (
        subprocess.Popen(["sh", "-c", 'sleep 0.3; touch "$0"', marker]),
        pytest.raises(folder_lock.InputError, match="on elsewhere is still writing"),
    ):
        folder_lock.FolderLock(tmp_path).__enter__()
    with folder_lock.FolderLock(tmp_path) as taken:
        taken.check()


def test_the_claim_of_a_killed_process_lapses_though_nobody_has_reaped_it(tmp_path, monkeypatch):
    """A container's first process may never reap the ranks of a launcher that was killed."""
    monkeypatch.setattr(folder_lock, "_LEASE_S", 1.0)
    monkeypatch.setattr(folder_lock, "_TOUCH_EVERY_S", 0.1)
    script = """if True:
        import os, pathlib, sys
        from trainmark import folder_lock
        folder_lock._LEASE_S, folder_lock._TOUCH_EVERY_S = 1.0, 0.1
        with folder_lock.FolderLock(pathlib.Path(sys.argv[1])):
            os.kill(os.getpid(), 9)
    """
    with subprocess.Popen([sys.executable, "-c", script, tmp_path]) as holder:
        os.waitid(os.P_PID, holder.pid, os.WEXITED | os.WNOWAIT)
        assert f"pid={holder.pid}" in (tmp_path / folder_lock.LOCK_FILE).read_text()
        with folder_lock.FolderLock(tmp_path) as taken:
            taken.check()


def test_a_removed_run_folder_ends_the_run_with_a_checkpoint(start, toy):
    job = start("run", TOY, *ENDLESS)
    job.trains_on()
    shutil.rmtree("results")
    code, message = job.ending()
    assert code == 1
    assert "was removed" in message
    step = result()["steps"] + 1
    assert toy("--resume", FOLDER, f"--max-steps={step}").json["steps"] == step


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_signal_during_start_up_leaves_nothing(start, number):
    job = start("run", TOY, *ENDLESS, "--devices=2")
    wait_for(lambda: len(job.members()) == 2)
    job.send_signal(number)
    code, message = job.ending()
    assert code == (-9 if number == signal.SIGKILL else 128 + number)
    assert "memory" not in message
    assert not FOLDER.exists()


@pytest.mark.parametrize("victim", ["main", "worker"])
def test_a_pools_workers_go_with_it(start, victim):
    job = start(
        "data", "prepare", "bert", "--quick", "--data", QUICK_TEXT, "--out=made", "--workers=2"
    )
    # The first helper is multiprocessing's own.
    wait_for(lambda: len(job.members()) >= 2)
    os.kill(job.pid if victim == "main" else job.members()[1], signal.SIGKILL)
    code = job.wait(60)
    wait_for(lambda: not job.members(), seconds=10)
    if victim == "worker":
        assert code == 1
        assert "worker process was killed" in job.ending()[1]


@pytest.mark.system
@pytest.mark.parametrize("loader", ["torch", "dali"])
def test_a_killed_loader_worker_saves_the_model(start, pictures, loader):
    job = start(*pictures, f"--loader={loader}", "--set=engine.evaluate=false")
    job.trains_on()
    os.kill(job.members()[0], signal.SIGKILL)
    code, message = job.ending()
    assert code == 1
    assert "killed by SIGKILL" in message
    assert "is saved" in message
    assert result()["status"] == "failed"


@pytest.mark.system
@pytest.mark.parametrize(
    ("loader", "says"),
    # DALI still holds a decoded batch, so the run can finish a step and stop as usual.
    [("torch", "is saved"), ("dali", "stopped the run after step")],
)
def test_a_signal_ends_a_wait_for_a_stuck_loader(start, pictures, loader, says):
    job = start(*pictures, f"--loader={loader}", "--set=engine.evaluate=false")
    job.trains_on()
    os.kill(job.members()[0], signal.SIGSTOP)
    wait_for(job.is_idle)  # the batches that were read ahead are used up
    job.terminate()
    code, message = job.ending(seconds=30)
    assert code == 5, message
    assert says in message, message
    assert result()["status"] == "interrupted"
    assert (FOLDER / f"checkpoints/step_{result()['steps']:09}.pt").exists()
    assert "--resume" in message


@pytest.mark.system
@needs_root
@pytest.mark.parametrize("loader", ["torch", "dali"])
def test_too_little_shared_memory_ends_the_run(cli, pictures, loader):
    small = 'mount -t tmpfs -o size=64k tmpfs /dev/shm && exec "$@"'
    command = [*TRAINMARK, *pictures, f"--loader={loader}", "--global-batch-size=64"]
    ran = execute(["unshare", "--mount", "sh", "-c", small, "sh", *command], timeout=120)
    assert ran.code == 1, ran.err
    assert "Traceback" not in ran.err, ran.err
    assert "/dev/shm" in ran.err, ran.err


@pytest.mark.system
@needs_root
@pytest.mark.parametrize("devices", [1, 2])
def test_a_full_disk_gives_one_message_and_a_result(cli, devices):
    script = """mount -t tmpfs -o size=400k tmpfs results
    (until [ -s results/run_0/metrics.jsonl ]; do sleep 0.1; done; cat /dev/zero >results/x) 2>&- &
    "$@"; code=$?; cp results/run_0/result.json .; exit $code"""
    Path("results").mkdir()
    command = [*TRAINMARK, "run", TOY, *ENDLESS, f"--devices={devices}"]
    ran = execute(["unshare", "--mount", "sh", "-c", script, "sh", *command], timeout=120)
    assert ran.code == 1, ran.err
    assert "Traceback" not in ran.err, ran.err
    assert ran.err.count("trainmark: ") == 1
    assert "No space left on device. Free" in json.loads(Path("result.json").read_text())["message"]


@pytest.fixture
def quick_watchdog(tmp_path, monkeypatch):
    """In the ranks, a silent rank is given up after 6 s and not 30, or after 2.4 s in a hurry."""
    (tmp_path / "sitecustomize.py").write_text(QUICK_WATCHDOG)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))


@pytest.mark.system
def test_a_whole_job_can_be_suspended(start, quick_watchdog):
    job = start("run", TOY, *ENDLESS, "--devices=2")
    job.trains_on()
    os.killpg(job.pid, signal.SIGSTOP)
    time.sleep(8)
    os.killpg(job.pid, signal.SIGCONT)
    job.trains_on(300)


@pytest.mark.system
@pytest.mark.parametrize(("rank", "number", "limit_s"), [(0, None, 6), (1, signal.SIGTERM, 2)])
def test_the_rank_that_is_stuck_is_the_one_named(start, quick_watchdog, rank, number, limit_s):
    job = start("run", TOY, *ENDLESS, "--devices=2")
    job.trains_on()
    os.kill(job.members()[rank], signal.SIGSTOP)
    if number:
        job.send_signal(number)
    code, message = job.ending(seconds=limit_s + 23)
    assert code == 1
    assert message.startswith(f"Rank {rank} has been silent")
    assert f"Rank {rank} has been silent for {limit_s} s" in result()["message"]


@pytest.mark.system
def test_a_second_ctrl_c_exits_at_once(start):
    job = start("run", TOY, *ENDLESS, "--devices=2")
    job.trains_on()
    os.kill(job.members()[1], signal.SIGSTOP)
    for _ in range(2):
        time.sleep(1.5)
        os.killpg(job.pid, signal.SIGINT)
    assert job.ending(seconds=5) == (130, "")


@pytest.mark.system
@pytest.mark.minutes(1)
@pytest.mark.parametrize("devices", [1, 2])
def test_a_run_killed_at_random_moments_ends_with_the_unbroken_runs_losses(start, toy, devices):
    draw = random.Random(devices)
    options = [*SLOW, f"--devices={devices}", *settings(steps=600, eval_every=7)]
    blows = ["SIGTERM", "SIGINT", "SIGUSR1", "SIGHUP", "SIGKILL", "SIGKILL"]
    arguments = [*options, "--checkpoint-every=3"]
    for name in draw.sample(blows, len(blows)):
        job = start("run", TOY, *arguments)
        job.trains_on(draw.randrange(5, 30))
        time.sleep(draw.random() / 20)
        os.kill(draw.choice([job.pid, *job.members()]), getattr(signal, name))
        assert job.ending()[0] in ((-9, 1) if name == "SIGKILL" else (5,)), name
        arguments = ["--resume", FOLDER]
    assert toy(*arguments).json["status"] == "success"
    assert losses(FOLDER) == losses(toy(*options).json["run_folder"])


def test_a_run_with_relative_folders_resumes_from_anywhere(cli, pictures, tmp_path, monkeypatch):
    named = ["--set=train_folder=set/train", "--set=eval_folder=set/val", "--max-steps=1"]
    cli(*(word for word in pictures if word != "--data=set"), *named)
    monkeypatch.chdir("set")
    assert cli("run", "classifier", "--resume", tmp_path / FOLDER, "--max-steps=2").code == 3


def test_no_input_asks_for_gigabytes_that_it_does_not_need(tmp_path):
    (tmp_path / "empty.json").touch()
    reading = f"from trainmark.files import *; read_bytes(Path('{tmp_path}/empty.json'), 4 << 30)"
    limited = ["sh", "-c", 'ulimit -v 2000000; exec "$@"', "sh", sys.executable]
    assert execute([*limited, "-c", reading]).code == 0
    often = settings(training_steps=10**8, eval_every_samples=1)
    execute([*limited, "-m", "trainmark", "plan", "bert", *often]).refused("Evaluate less often")


def test_the_manual_lists_every_exit_code():
    table = (ROOT / "docs/running.md").read_text().partition("## Exit codes")[2]
    listed = set(re.findall(r"\d+", " ".join(re.findall(r"^\| ([\d, ]+) \|", table, re.M))))
    stopped = {str(128 + number) for number in (*STOP_SIGNALS, signal.SIGKILL, signal.SIGPIPE)}
    assert listed == {*"012345", *stopped}
