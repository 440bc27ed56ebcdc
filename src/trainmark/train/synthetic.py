"""Synthetic data, which takes the place of a workload's data set."""

import itertools
from collections.abc import Generator
from typing import Any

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
        return (pool[number % size] for number in itertools.count(first))


DataSource = Workload[Any, Any] | SyntheticData
