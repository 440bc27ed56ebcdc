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
    """As a shell gives it for a process that this signal ended."""
    return 128 + number


def exit_rank(code: int) -> NoReturn:
    """Skips the interpreter's teardown, in which a process group's threads can hang or abort."""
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
    """Tells which signals ask for a stop. The SIGHUP of a terminal that was closed does not."""
    had_terminal = _has_terminal()
    is_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN

    def asks_to_stop(number: int) -> bool:
        if number == signal.SIGHUP:
            return not is_nohup and had_terminal == _has_terminal()
        return number in STOP_SIGNALS

    return asks_to_stop


@contextmanager
def handling_stop_signals(handle: Callable[[int], None]) -> Iterator[None]:
    asks_to_stop = stop_filter()

    def handler(number: int, frame: FrameType | None) -> None:
        if asks_to_stop(number):
            handle(number)

    is_main = threading.current_thread() is threading.main_thread()
    numbers = [
        number
        for number in STOP_SIGNALS
        # What nohup ignores must stay ignored in child processes too.
        if is_main and (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN)
    ]
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


class StopRequest:
    def __init__(self) -> None:
        self.is_set = False

    def receive(self, number: int) -> None:
        self.is_set = True
