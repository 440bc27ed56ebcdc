"""What a loader needs to know about the workload that it feeds."""

from typing import Protocol

import torch

from trainmark.data.sampling import SampleOrder
from trainmark.plan.plan import Plan


class Seat(Protocol):
    rank: int
    world_size: int
    cores: int


class Consumer(Protocol):
    plan: Plan
    device: torch.device

    @property
    def ranks(self) -> Seat: ...

    def loader_workers(self, on_gpu: int) -> int: ...

    def sample_order(self, train_samples: int) -> SampleOrder: ...
