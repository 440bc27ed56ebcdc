"""Sees that a signal is obeyed even while the main thread waits, and that no wait is endless.

Python runs a signal's handler only between two of its own instructions, so a thread listens too.
It counts its own ticks, not the clock, and so does not mistake a suspended job for a stalled one.
"""

import os
import select
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from trainmark.data.waiting import current_wait
from trainmark.errors import RunError, StoppedError
from trainmark.launch.ranks import JoinedRanks
from trainmark.launch.signals import (
    REPEAT_AFTER_S,
    StopRequest,
    exit_code_for,
    handling_stop_signals,
    stop_filter,
)
from trainmark.streams import safe_standard_error

_TICK_S = 0.25
_PATIENCE_AFTER_STOP_S = 8
_PATIENCE_S = 1800
# A read from a hung file system cannot be interrupted.
_UNWIND_WITHIN_S = 10
_INTERRUPT = signal.SIGUSR2


@contextmanager
def guarding(ranks: JoinedRanks) -> Iterator[StopRequest]:
    """Yield the flag that a stop signal sets, and end any wait for data that lasts too long."""
    stop = StopRequest()
    if threading.current_thread() is not threading.main_thread():
        yield stop
        return
    with safe_standard_error(), handling_stop_signals(stop.receive), _Guard(ranks, stop).running():
        yield stop


class _Guard:
    """Listens for signals on a thread, and interrupts a main thread that is stalled on data."""

    def __init__(self, ranks: JoinedRanks, stop: StopRequest) -> None:
        self._ranks, self._stop, self._asks_to_stop = ranks, stop, stop_filter()
        self._first_signal_at: float | None = None
        self._wait: int | None = None
        self._waited_s = 0.0
        self._error: RunError | None = None
        self._overdue_s = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        signals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        old_wakeup = signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        old_handler = signal.signal(_INTERRUPT, self._interrupt)
        thread = threading.Thread(target=self._listen, args=[signals], name="guard", daemon=True)
        thread.start()
        try:
            yield
        finally:
            signal.set_wakeup_fd(old_wakeup)
            os.write(wakeup, bytes(1))
            thread.join()
            signal.signal(_INTERRUPT, old_handler)
            os.close(signals)
            os.close(wakeup)

    def _listen(self, signals: int) -> None:
        while True:
            if not select.select([signals], [], [], _TICK_S)[0]:
                self._tick()
                continue
            number = os.read(signals, 1)[0]
            if number == 0:
                return
            if self._asks_to_stop(number):
                self._heard(number)

    def _heard(self, number: int) -> None:
        self._stop.receive(number)
        self._ranks.hurry()
        self._first_signal_at = self._first_signal_at or time.monotonic()
        if number == signal.SIGINT and time.monotonic() - self._first_signal_at > REPEAT_AFTER_S:
            os._exit(exit_code_for(number))  # a second Ctrl-C does not wait for a checkpoint

    def _tick(self) -> None:
        wait = current_wait()
        if wait is None or wait != self._wait:
            self._wait, self._error = wait, None
            self._waited_s = self._overdue_s = 0
            return
        self._waited_s += _TICK_S
        if self._error:
            self._overdue_s += _TICK_S
            if self._overdue_s > _UNWIND_WITHIN_S:
                self._ranks.abandon(self._error)
        elif self._waited_s > (_PATIENCE_AFTER_STOP_S if self._stop.is_set else _PATIENCE_S):
            self._error = self._describe_wait()
            signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT)

    def _describe_wait(self) -> RunError:
        who = f"rank {self._ranks.rank}" if self._ranks.world_size > 1 else "it"
        if self._stop.is_set:
            return StoppedError(f"A signal stopped the run while {who} was waiting for data.")
        return RunError(
            f"The run was ended because {who} got no data for {_PATIENCE_S / 60:g} minutes. "
            "Check the storage of its node."
        )

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        if self._error and current_wait() == self._wait:
            raise self._error
