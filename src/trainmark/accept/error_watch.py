"""Notes when a node's error counters rise during a soak."""

import threading
import time
from typing import Self

import torch

from trainmark.accept.evidence import NewError
from trainmark.hardware.health import GpuHealth, read_ports

_EVERY_S = 5
#: A device's index, or None for a port; and what is counted.
_Counter = tuple[int | None, str]


class ErrorWatch:
    def __init__(self, gpu_count: int) -> None:
        uuids = (str(torch.cuda.get_device_properties(index).uuid) for index in range(gpu_count))
        self._gpus = [GpuHealth(uuid) for uuid in uuids]
        self._first, self._is_over = self._counts(), threading.Event()
        self._thread = threading.Thread(target=self._watch, name="errors", daemon=True)
        #: The first rise of each counter.
        self.errors: dict[_Counter, NewError] = {}

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._is_over.set()
        self._thread.join()
        self._look()

    def _counts(self) -> dict[_Counter, int]:
        counts: dict[_Counter, int | None] = {}
        for index, gpu in enumerate(self._gpus):
            counts[index, "an uncorrected ECC error"] = gpu.ecc_errors()
        for port in read_ports():
            counts[None, f"a link error on {port.name}"] = port.link_errors
        return {counter: count for counter, count in counts.items() if count is not None}

    def _watch(self) -> None:
        while not self._is_over.wait(_EVERY_S):
            self._look()

    def _look(self) -> None:
        for (device, what), count in self._counts().items():
            if count > self._first.get((device, what), count):
                error = NewError(time_ms=int(time.time() * 1000), device=device, what=what)
                self.errors.setdefault((device, what), error)
