"""The one starter of ranks. It starts them on this machine, and sees that all of them end.

Unlike torchrun it keeps the exit code, and ranks of one node meet through a file, so they need no
free port. `run_ranks` waits for its ranks, and `accept`'s agent polls its `RankProcesses`.
"""

import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from trainmark.errors import RunError
from trainmark.launch.failures import Failure, decode_failure
from trainmark.launch.signals import REPEAT_AFTER_S, exit_code_for, handling_stop_signals
from trainmark.plan.launcher import JOB_FOLDER_VARIABLE, Placement
from trainmark.processes import KILLED_HINT, holding_stop_signals, is_suspended

Outcome = TypeVar("Outcome")
#: The files in a job's folder through which the starter and its ranks talk.
SLOTS_FILE, WORK_FILE, OUTCOME_FILE = "slots.pickle", "work.pickle", "outcome.pickle"
# Long enough for the watchdog to let a rank write the result.
_GRACE_S = 15.0


class OutOfTimeError(RunError):
    """The job was killed at its deadline."""


class Slot(NamedTuple):
    """Where one rank runs."""

    placement: Placement
    #: The cores that it is bound to. With none, it keeps those of its starter.
    cores: tuple[int, ...] = ()
    #: Whether its starter wants its outcome, although it is not rank 0.
    reports: bool = False


class RankProcesses(Generic[Outcome]):
    """The processes of one job's ranks on this machine, which die with their starter.

    `folder` must be one that only this user can write to, since its files are unpickled.
    """

    def __init__(self, folder: Path, slots: Sequence[Slot], keeps_logs: bool = False) -> None:
        """With `keeps_logs`, each rank's output goes into a file, and not to this process's."""
        self._folder, self._slots, self._keeps_logs = folder, slots, keeps_logs
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        #: When each signal was first passed on.
        self._forwarded: dict[int, float] = {}

    def start(self, work: Callable[[Placement], Outcome], environment: Mapping[str, str]) -> None:
        """Have every rank call `work`. Pickle must be able to store it and what it returns."""
        (self._folder / SLOTS_FILE).write_bytes(pickle.dumps(self._slots))
        (self._folder / WORK_FILE).write_bytes(pickle.dumps(work))
        # The ranks inherit the mask, and lift it once a signal would no longer print a traceback.
        with holding_stop_signals():
            for slot in self._slots:
                self._processes[slot.placement.rank] = self._start(slot.placement, environment)

    def _start(self, placement: Placement, shared: Mapping[str, str]) -> subprocess.Popen[bytes]:
        environment = {
            **shared,
            JOB_FOLDER_VARIABLE: str(self._folder),
            "RANK": str(placement.rank),
            "LOCAL_RANK": str(placement.local_rank),
            "WORLD_SIZE": str(placement.world_size),
            "LOCAL_WORLD_SIZE": str(placement.local_size),
        }
        command = [sys.executable, "-P", "-m", "trainmark.launch.worker", str(os.getpid())]
        with self._log(placement.rank).open("wb") if self._keeps_logs else nullcontext() as log:
            return subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def _log(self, rank: int) -> Path:
        return self._folder / f"log_{rank}"

    def running_count(self) -> int:
        return [process.poll() for process in self._processes.values()].count(None)

    def failed_rank(self) -> int | None:
        """Return a rank that has ended badly, if any. One that was killed comes first."""
        failed = [
            (code, rank) for rank, process in self._processes.items() if (code := process.poll())
        ]
        return min(failed)[1] if failed else None

    def has_outcome(self) -> bool:
        """Say whether the rank that reports has returned, which means that all have finished."""
        return (self._folder / OUTCOME_FILE).exists()

    def outcome(self) -> Outcome:
        """Return what the work returned on the rank that reports."""
        outcome: Outcome = pickle.loads((self._folder / OUTCOME_FILE).read_bytes())
        return outcome

    def forward(self, number: int) -> None:
        """Pass a signal on to all ranks. A Ctrl-C that follows another signal ends the wait."""
        first_at = min(self._forwarded.values(), default=time.monotonic())
        if number == signal.SIGINT and time.monotonic() - first_at > REPEAT_AFTER_S:
            raise KeyboardInterrupt
        self._forwarded.setdefault(number, time.monotonic())
        for process in self._processes.values():
            process.send_signal(number)

    def wait(self, deadline: float) -> int | None:
        """Wait for all ranks to end, and return the first that failed, if any."""
        first_failed, grace_end = None, math.inf
        while time.monotonic() < grace_end:
            if time.monotonic() > deadline:
                raise OutOfTimeError("The job did not end in time.")
            # Counted first, so that no rank can fail unseen between the two questions.
            running = self.running_count()
            if first_failed is None and (first_failed := self.failed_rank()) is not None:
                grace_end = time.monotonic() + _GRACE_S
                if -self.exit_code(first_failed) in self._forwarded:
                    break
            if not running:
                break
            if first_failed is not None and running == len(self._suspended_ranks()):
                break
            time.sleep(0.05)
        return first_failed

    def exit_code(self, rank: int) -> int:
        """Return the exit code of a rank that has ended, or minus the signal that killed it."""
        return self._processes[rank].wait()

    def kill(self, wait_s: float | None = None) -> None:
        """Kill all ranks, and wait up to `wait_s` for each. One stuck in a driver does not end."""
        for process in self._processes.values():
            process.kill()
        for process in self._processes.values():
            with suppress(subprocess.TimeoutExpired):
                process.wait(wait_s)

    def _suspended_ranks(self) -> list[int]:
        return [rank for rank, process in self._processes.items() if is_suspended(process.pid)]

    def failure(self, rank: int) -> Failure:
        """Explain why the job failed, given the rank that failed first."""
        texts = [path.read_bytes() for path in sorted(self._folder.glob("failure_*"))]
        # A file is empty while its rank is still writing it.
        reports = [decode_failure(text) for text in texts if text]
        code = self.exit_code(rank)
        failure: Failure
        if suspended := self._suspended_ranks():
            failure = RunError(
                f"Rank {suspended[0]} has been silent because something stopped its process, so "
                "the job was ended. Suspend all ranks together, or none."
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
        elif self._keeps_logs:
            output = self._log(rank).read_text(errors="replace")
            failure = RunError(f"Rank {rank} ended with exit code {code}. {output}".strip())
        elif code == exit_code_for(signal.SIGINT) and self._forwarded:
            raise KeyboardInterrupt
        else:
            failure = RunError(f"Rank {rank} ended with exit code {code}; see its output above.")
        if isinstance(failure, RunError):
            results = [report.result for report in reports if isinstance(report, RunError)]
            failure.result = next(filter(None, results), None)
        return failure


def ranks_of_one_node(count: int, folder: str) -> list[Placement]:
    """Return the places of a job that is all on this machine, and meets in `folder`."""
    return [Placement(rank, count, rank, count, f"file://{folder}/store") for rank in range(count)]


def run_ranks(
    work: Callable[[Placement], Outcome],
    placements: int | Sequence[Placement],
    deadline: float = math.inf,
) -> Outcome:
    """Call `work` in a new process for each place, and return what it returned in the first.

    A number stands for a job of so many ranks here. `deadline` is a reading of `time.monotonic`.
    """
    with tempfile.TemporaryDirectory(prefix="trainmark-") as folder:
        if isinstance(placements, int):
            placements = ranks_of_one_node(placements, folder)
        slots = [Slot(place, reports=place.local_rank == 0) for place in placements]
        ranks = RankProcesses[Outcome](Path(folder), slots)
        try:
            with handling_stop_signals(ranks.forward):
                ranks.start(work, os.environ)
                first_failed = ranks.wait(deadline)
            if first_failed is not None and not ranks.has_outcome():
                raise ranks.failure(first_failed)
        finally:
            ranks.kill()
        return ranks.outcome()
