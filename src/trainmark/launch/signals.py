"""Turns a signal into a request that the loop honours between steps."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import NoReturn

from trainmark.processes import STOP_SIGNALS

#: One Ctrl-C can arrive twice, from the terminal and from a launcher.
REPEAT_AFTER_S = 1.0


def exit_code_for(number: int) -> int:
    """Return the exit code that a shell gives a process that this signal ended."""
    return 128 + number


def exit_rank(code: int) -> NoReturn:
    """Exit without the interpreter's teardown, in which a process group can hang or abort."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(code)


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def stop_filter() -> Callable[[int], bool]:
    """Return a test of whether a signal asks for a stop. A closed terminal's SIGHUP does not."""
    had_terminal = _has_terminal()
    is_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN

    def asks_to_stop(number: int) -> bool:
        if number == signal.SIGHUP:
            return not is_nohup and had_terminal == _has_terminal()
        return number in STOP_SIGNALS

    return asks_to_stop


@contextmanager
def handling_stop_signals(handle: Callable[[int], None]) -> Iterator[None]:
    """Call `handle` for each signal that asks for a stop. Off the main thread it does nothing."""
    asks_to_stop = stop_filter()

    def handler(number: int, frame: FrameType | None) -> None:
        if asks_to_stop(number):
            handle(number)

    is_main_thread = threading.current_thread() is threading.main_thread()
    numbers = list(STOP_SIGNALS) if is_main_thread else []
    if is_main_thread and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        # What nohup ignores must stay ignored in child processes too.
        numbers.remove(signal.SIGHUP)
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


class StopRequest:
    """A flag that a signal sets, and that the loop reads between steps."""

    def __init__(self) -> None:
        self.is_set = False

    def receive(self, number: int) -> None:
        self.is_set = True
