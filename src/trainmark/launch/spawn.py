"""Starts one process for each device of this machine, and sees that all of them end.

Unlike torchrun it keeps the exit code, and it meets through a file, so it needs no free port.
"""

import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from trainmark.errors import RunError
from trainmark.launch.failures import Failure, decode_failure
from trainmark.launch.signals import REPEAT_AFTER_S, exit_code_for, handling_stop_signals
from trainmark.launch.task import Outcome, Task
from trainmark.plan.launcher import JOB_FOLDER_VARIABLE
from trainmark.plan.plan import Plan
from trainmark.processes import KILLED_HINT, holding_stop_signals

JOB_FILE, OUTCOME_FILE = "job.pickle", "outcome.pickle"
# Long enough for the watchdog to let a rank write the result.
_GRACE_S = 15.0


class OutOfTimeError(RunError):
    """The job was killed at its deadline."""


def spawn(task: Task[Outcome], plan: Plan, deadline: float = math.inf) -> Outcome:
    """`deadline` is a reading of `time.monotonic`."""
    # Only this user can write to the folder, so what is unpickled from it is this job's own.
    with tempfile.TemporaryDirectory(prefix="trainmark-") as name:
        folder = Path(name)
        (folder / JOB_FILE).write_bytes(pickle.dumps((task, plan)))
        job = _Job(folder)
        try:
            with handling_stop_signals(job.forward):
                job.start(plan.devices)
                first_dead = job.wait(deadline)
            # Rank 0 writes the outcome only after all ranks have finished their work.
            if first_dead is not None and not (folder / OUTCOME_FILE).exists():
                raise job.failure(first_dead)
        finally:
            job.kill()
        outcome: Outcome = pickle.loads((folder / OUTCOME_FILE).read_bytes())
        return outcome


class _Job:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._workers: list[subprocess.Popen[bytes]] = []
        #: When each signal was first passed on.
        self._forwarded: dict[int, float] = {}

    def start(self, world_size: int) -> None:
        # The ranks inherit the mask, and lift it once a signal would no longer print a traceback.
        with holding_stop_signals():
            self._workers.extend(self._start(rank, world_size) for rank in range(world_size))

    def _start(self, rank: int, world_size: int) -> subprocess.Popen[bytes]:
        environment = {
            **os.environ,
            JOB_FOLDER_VARIABLE: str(self._folder),
            "RANK": str(rank),
            "LOCAL_RANK": str(rank),
            "WORLD_SIZE": str(world_size),
            "LOCAL_WORLD_SIZE": str(world_size),
        }
        # The ranks share what was bound to this one task.
        environment.pop("SLURM_CPU_BIND", None)
        command = [sys.executable, "-P", "-m", "trainmark.launch.worker", str(os.getpid())]
        return subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL)

    def forward(self, number: int) -> None:
        first_at = min(self._forwarded.values(), default=time.monotonic())
        if number == signal.SIGINT and time.monotonic() - first_at > REPEAT_AFTER_S:
            raise KeyboardInterrupt
        self._forwarded.setdefault(number, time.monotonic())
        for worker in self._workers:
            worker.send_signal(number)

    def wait(self, deadline: float) -> int | None:
        """The first rank to fail, if any."""
        first_dead, grace_end = None, math.inf
        while time.monotonic() < grace_end:
            if time.monotonic() > deadline:
                raise OutOfTimeError("The job did not end in time.")
            codes = [worker.poll() for worker in self._workers]
            failed = sorted((code, rank) for rank, code in enumerate(codes) if code)
            if failed and first_dead is None:
                first_dead, grace_end = failed[0][1], time.monotonic() + _GRACE_S
                if -failed[0][0] in self._forwarded:
                    break
            if codes.count(None) == (len(self._stopped_ranks()) if failed else 0):
                break
            time.sleep(0.05)
        return first_dead

    def kill(self) -> None:
        for worker in self._workers:
            worker.kill()
        for worker in self._workers:
            worker.wait()

    def _stopped_ranks(self) -> list[int]:
        stopped = []
        for rank, worker in enumerate(self._workers):
            with suppress(OSError):
                if "\nState:\tT" in Path(f"/proc/{worker.pid}/status").read_text():
                    stopped.append(rank)
        return stopped

    def failure(self, rank: int) -> Failure:
        reports = [decode_failure(path.read_bytes()) for path in self._folder.glob("failure_*")]
        results = [own.result for own in reports if isinstance(own, RunError) and own.result]
        code = self._workers[rank].returncode
        if stopped := self._stopped_ranks():
            failure: Failure = RunError(
                f"Rank {stopped[0]} has been silent because something stopped its process, so the "
                "job was ended. Suspend all ranks together, or none."
            )
        elif -code in self._forwarded:
            failure = RunError(f"{signal.Signals(-code).name} came before any training began.")
            failure.exit_code = exit_code_for(-code)
        elif code < 0:
            name = signal.Signals(-code).name
            failure = RunError(
                f"Rank {rank} was killed by {name}, so the job was ended. {KILLED_HINT}."
            )
        elif reports:
            failure = reports[0]
        else:
            failure = RunError(f"Rank {rank} ended with exit code {code}; see its output above.")
            if code == exit_code_for(signal.SIGINT):
                raise KeyboardInterrupt
        if isinstance(failure, RunError):
            failure.result = next(iter(results), None)
        return failure
