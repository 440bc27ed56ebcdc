"""Two sources of batches for the loop: synthetic data, and a reader that stays ahead."""

from collections import deque
from collections.abc import Generator, Iterator
from itertools import count, islice
from typing import Any

from trainmark.errors import InputError, RunError
from trainmark.train.workload import DataSummary, Workload

# Enough to vary lengths and boxes, and few enough to leave the device's memory to the model.
_POOL, _STATIC_POOL = 8, 2


class SyntheticData:
    """Repeats a few of a workload's synthetic batches, as a data set of `samples` samples."""

    def __init__(self, workload: Workload[Any, Any], samples: int) -> None:
        self._workload, self._samples = workload, samples

    @property
    def pool_size(self) -> int:
        """The number of batches after which they repeat."""
        return _STATIC_POOL if self._workload.plan.benchmark.manifest.static_shapes else _POOL

    def open_data(self) -> DataSummary:
        return DataSummary(self._samples, 0, f"synthetic-{self._samples}", "the data is synthetic")

    def train_batches(self, first: int) -> Generator[Any, None, None]:
        """Make the whole pool at once, so that making it is not mistaken for loading."""
        size, batch_size = self.pool_size, self._workload.plan.batch_size
        pool = [self._workload.synthetic_batch(batch_size, number) for number in range(size)]
        return (pool[number % size] for number in count(first))


DataSource = Workload[Any, Any] | SyntheticData


class ReadAhead(Iterator[Any]):
    """Reads batches early, so that a fault in the data is met some steps before the batch is due.

    A sharded run can be saved only by all its ranks, and a rank that dropped out of a step would
    leave the others inside a collective. With batches in hand, it trains on until all have heard.
    """

    def __init__(self, batches: Iterator[Any], ahead: int, total: int) -> None:
        """Stay `ahead` batches ahead, but read no more than the `total` that the run needs."""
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
