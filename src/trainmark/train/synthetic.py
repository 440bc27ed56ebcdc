"""A workload that trains another one's model on made-up batches."""

import itertools
from collections.abc import Callable, Generator, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from trainmark.errors import RunError
from trainmark.plan.recipe import Schedule
from trainmark.train.workload import DataSummary, Evaluation, Workload

# Enough to vary lengths and boxes, and few enough to leave the device's memory to the model.
_POOL, _STATIC_POOL = 8, 2


class MadeUpData(Workload[Any, Any]):
    def __init__(self, real: Workload[Any, Any], samples: int) -> None:
        """An epoch has `samples` samples."""
        super().__init__(real.plan, real.ranks, real.seed)
        self._real, self._samples = real, samples
        self.purpose, self.note, self.departures = real.purpose, real.note, real.departures
        self._tunable = real._tunable

    @property
    def pool_size(self) -> int:
        """After this many batches they repeat."""
        return _STATIC_POOL if self.plan.benchmark.manifest.static_shapes else _POOL

    def open_data(self) -> DataSummary:
        return DataSummary(self._samples, 0, f"synthetic-{self._samples}", "the data is synthetic")

    def train_batches(self, first: int) -> Generator[Any, None, None]:
        """The pool is made at once, so that making it is not mistaken for loading."""
        size = self.pool_size
        pool = [self.synthetic_batch(self.plan.batch_size, number) for number in range(size)]
        return (pool[number % size] for number in itertools.count(first))

    def evaluate(self, model: nn.Module) -> Evaluation:
        raise RunError("Made-up data cannot be scored. Give --data.")

    def save_weights(self, model: nn.Module, folder: Path) -> None:
        """Weights that were trained on noise are not worth keeping."""

    # The rest is the real workload's.

    def build_model(self) -> nn.Module:
        model = self._real.build_model()
        self.model_name = self._real.model_name
        return model

    def build_optimizer(self, model: nn.Module) -> Optimizer:
        return self._real.build_optimizer(model)

    def synthetic_batch(self, batch_size: int, number: int) -> Any:
        return self._real.synthetic_batch(batch_size, number)

    def loss(self, model: nn.Module, batch: Any) -> torch.Tensor:
        return self._real.loss(model, batch)

    def adjust_optimizer(self, optimizer: Optimizer, step: int, schedule: Schedule) -> float:
        return self._real.adjust_optimizer(optimizer, step, schedule)

    def compile(self, model: nn.Module) -> None:
        self._real.compile(model)

    def warm_up_evaluation(self, model: nn.Module) -> None:
        self._real.warm_up_evaluation(model)

    def weights_metadata(self) -> dict[str, str]:
        return self._real.weights_metadata()

    def close(self) -> None:
        self._real.close()

    def _compilable_parts(self, model: nn.Module) -> Mapping[str, Callable[[nn.Module], None]]:
        return self._real._compilable_parts(model)

    def _unusual_batches(self) -> Iterator[Any]:
        return self._real._unusual_batches()

    def _use_layout(self, layout: torch.memory_format) -> None:
        self._real._use_layout(layout)
