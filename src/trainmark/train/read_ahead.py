"""Meets a fault in the data some steps before the batch is due.

A sharded run can be saved only by all its ranks, and a rank that dropped out of a step would leave
the others inside a collective. With batches in hand, it trains on until all have heard of it.
"""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

from trainmark.errors import InputError, RunError


class ReadAhead(Iterator[Any]):
    def __init__(self, batches: Iterator[Any], ahead: int, total: int) -> None:
        """Nothing past the `total` that the run needs is read."""
        self._batches, self._ahead = islice(batches, total), ahead
        self._ready: deque[Any] | None = None
        self.fault: Exception | None = None

    def __next__(self) -> Any:
        if self._ready is None:
            # A fault here is raised at once: nothing has been trained that could be lost.
            self._ready = deque(islice(self._batches, self._ahead))
        if self.fault is None:
            try:
                self._ready.extend(islice(self._batches, 1))
            except (InputError, RunError, OSError) as error:
                self.fault = error
        return self._ready.popleft()
