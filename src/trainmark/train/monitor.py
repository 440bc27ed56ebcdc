"""Brings each step's loss and any request to stop or save to all hosts, without a device sync."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist

from trainmark.launch.ranks import Ranks

# The host reads a step while the GPU has the next two queued, so the queue never runs dry.
_GPU_LAG_STEPS = 2


@dataclass(frozen=True)
class Reading:
    """The same on every rank, and read at the same step, so all ranks decide alike."""

    step: int
    learning_rate: float
    loss: float
    loss_scale: float
    stop_requested: bool
    save_requested: bool


class StepMonitor:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._on_gpu = ranks.device.type == "cuda"
        #: How many steps after a step the hosts read it.
        self.lag_steps = _GPU_LAG_STEPS if self._on_gpu else 0
        self._pending: deque[tuple[int, float, torch.Tensor, torch.cuda.Event | None]] = deque()

    def submit(
        self,
        step: int,
        rate: float,
        loss: torch.Tensor,
        loss_scale: torch.Tensor,
        stop: bool,
        save: bool = False,
    ) -> None:
        requests = [torch.full_like(loss, float(request)) for request in (stop, save)]
        values = torch.stack([loss, loss_scale, *requests])
        if self._ranks.world_size > 1:
            dist.all_reduce(values)
        copied = None
        if self._on_gpu:
            values = torch.empty(len(values), pin_memory=True).copy_(values, non_blocking=True)
            copied = torch.cuda.Event()
            copied.record()
        self._pending.append((step, rate, values, copied))

    def readings(self, drain: bool) -> Iterator[Reading]:
        lag = 0 if drain else self.lag_steps
        while len(self._pending) > lag:
            step, rate, values, copied = self._pending.popleft()
            if copied is not None:
                copied.synchronize()
            loss, scale, stop, save = (value / self._ranks.world_size for value in values.tolist())
            yield Reading(step, rate, loss, scale, stop > 0, save > 0)
