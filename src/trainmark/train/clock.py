"""The run's clock, which gives every instant to exactly one phase."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, Protocol, Self

import torch

from trainmark.hardware.device import synchronize

PHASES = ("data_wait", "compute", "evaluation", "checkpoint", "other")
#: `forward` is a part of `compute`: the part in which a rank waits for no other.
Phase = Literal["data_wait", "forward", "compute", "evaluation", "checkpoint", "other"]
_STEP_END = "step_end"
_KEPT_STEP_TIMES = 100_000


class Mark(Protocol):
    """The part of `torch.cuda.Event` that the clock uses."""

    def query(self) -> bool: ...

    def elapsed_time(self, end_event: Self) -> float: ...


class _HostMark:
    def __init__(self) -> None:
        self._at = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end_event: Self) -> float:
        return (end_event._at - self._at) * 1000


class Clock:
    """Measures a run's wall time on the host, and divides it among the phases.

    On a GPU, phases are marked in its stream and read later. So there is no host sync, and
    `data_wait` is the time for which the GPU stood idle, not the time for which the host waited
    while the GPU worked.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._marks: deque[tuple[Mark, str]] = deque()
        self._totals: dict[str, float] = dict.fromkeys(PHASES, 0.0)
        self._earlier_s = 0.0
        self._started = 0.0
        self._stopped: float | None = 0.0
        self.start_ms = 0
        #: The time in forward passes since `start`.
        self.forward_s = 0.0
        self.step_times_s: deque[float] = deque(maxlen=_KEPT_STEP_TIMES)
        self._step_s = 0.0

    def carry_over(self, elapsed_s: float, phases_s: dict[str, float]) -> None:
        """Continue from the times that a checkpoint holds."""
        self._earlier_s, self._totals = elapsed_s, dict(phases_s)

    def start(self) -> None:
        synchronize(self._device)
        self.start_ms = int(time.time() * 1000)
        self._started, self._stopped = time.perf_counter(), None
        self._marks.clear()
        self._enter("other")

    def stop(self) -> None:
        self._enter("other")
        synchronize(self._device)
        self._stopped = time.perf_counter()
        self._collect()

    def abandon(self) -> None:
        """Stop without touching a device that may be stuck."""
        if self._stopped is None:
            self._stopped = time.perf_counter()
            self._marks.clear()
            self._totals["other"] += max(0.0, self.elapsed_s - sum(self._totals.values()))

    @contextmanager
    def phase(self, phase: Phase) -> Iterator[None]:
        self._enter(phase)
        yield
        self._enter("other")

    def end_step(self) -> None:
        self._enter(_STEP_END)

    @property
    def elapsed_s(self) -> float:
        return self._earlier_s + self._running_s()

    @property
    def now_ms(self) -> int:
        """The time of day, advanced monotonically so that setting the clock alters no score."""
        return self.start_ms + round(self._running_s() * 1000)

    @property
    def phases_s(self) -> dict[str, float]:
        """The time in each phase, up to the last mark that the device has passed."""
        return dict(self._totals)

    def settle(self) -> tuple[float, dict[str, float]]:
        """Wait for the device, and return the elapsed time and the phases at that instant."""
        if self._stopped is None:
            self._enter(self._marks[-1][1])
            synchronize(self._device)
            self._collect()
        return self.elapsed_s, self.phases_s

    def _running_s(self) -> float:
        return (time.perf_counter() if self._stopped is None else self._stopped) - self._started

    def _enter(self, phase: str) -> None:
        self._marks.append((self._mark(), phase))
        self._collect()

    def _mark(self) -> Mark:
        if self._device.type != "cuda":
            return _HostMark()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _collect(self) -> None:
        while len(self._marks) > 1 and self._marks[1][0].query():
            mark, phase = self._marks.popleft()
            if phase == _STEP_END:
                self.step_times_s.append(self._step_s)
                phase, self._step_s = "other", 0.0
            seconds = mark.elapsed_time(self._marks[0][0]) / 1000
            self._totals["compute" if phase == "forward" else phase] += seconds
            self._step_s += seconds
            if phase == "forward":
                self.forward_s += seconds
