"""Sets up child processes, be they ranks, a loader's workers or those of a pool."""

import ctypes
import gc
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from trainmark.errors import RunError

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
KILLED_HINT = "If nobody killed it, the machine may be out of memory: see dmesg"
_PR_SET_PDEATHSIG = 1
_MIDDLE_COLLECTIONS_PER_FULL = 200


def make_full_collections_rare() -> None:
    """Space out full garbage collections: importing torch sets off many, which free nothing."""
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, _MIDDLE_COLLECTIONS_PER_FULL)


def die_with_parent(parent: int) -> None:
    """Have this process killed when its parent ends.

    An orphan would keep its GPU and its sockets.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def is_suspended(pid: int) -> bool:
    return _is_in_state(pid, "T")


def is_zombie(pid: int) -> bool:
    """Return whether a process has ended, and keeps its id until a parent reaps it."""
    return _is_in_state(pid, "Z")


def _is_in_state(pid: int, letter: str) -> bool:
    try:
        return f"\nState:\t{letter}" in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


@contextmanager
def holding_stop_signals() -> Iterator[None]:
    """Block stop signals, also for a child that starts in here, until it lifts the mask."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def serve_only(parent: int) -> None:
    """Make this worker ignore stop signals, and end with its parent.

    Terminals and Slurm signal every process, but it is for the parent to end its helpers.
    """
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    signal.set_wakeup_fd(-1)
    die_with_parent(parent)


def _start_worker(parent: int, set_up: Callable[[], object]) -> None:
    serve_only(parent)
    set_up()


@contextmanager
def worker_pool(workers: int, set_up: Callable[[], object]) -> Iterator[ProcessPoolExecutor]:
    """Yield a pool of worker processes.

    `set_up` runs in each worker before it imports the functions that it is sent.
    """
    others = set(multiprocessing.active_children())
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context, _start_worker, (os.getpid(), set_up)) as pool:
        try:
            yield pool
        except BaseException as error:
            # Or the pool would first finish all that it was given.
            for worker in set(multiprocessing.active_children()) - others:
                worker.kill()
            if isinstance(error, BrokenExecutor):
                raise RunError(
                    f"A worker process was killed. {KILLED_HINT}. Run the command again, "
                    "with fewer --workers."
                ) from None
            raise
