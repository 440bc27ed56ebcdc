"""Brings each step's loss to all ranks without a host sync, and watches for divergence."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist

from trainmark.launch.ranks import Ranks
from trainmark.train.tensor_shards import local_shard
from trainmark.train.trainer import Trainer

# The host reads a step while the GPU has the next two queued, so the queue never runs dry.
_GPU_LAG_STEPS = 2
# At this scale gradients are not being magnified any more, so lowering it further cannot help.
_LOWEST_LOSS_SCALE = 1.0
_SKIPPED_IN_A_ROW = 4


@dataclass(frozen=True)
class Reading:
    """What a step gave. All ranks get the same reading at the same step, and so decide alike."""

    step: int
    learning_rate: float
    loss: float
    loss_scale: float
    stop_requested: bool
    save_requested: bool


class StepMonitor:
    """All-reduces the loss and any request to stop or save, and reads them some steps later."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._on_gpu = ranks.device.type == "cuda"
        #: How many steps after a step the hosts read it.
        self.lag_steps = _GPU_LAG_STEPS if self._on_gpu else 0
        self._pending: deque[tuple[int, float, torch.Tensor, torch.cuda.Event | None]] = deque()

    def submit(
        self,
        step: int,
        learning_rate: float,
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
        self._pending.append((step, learning_rate, values, copied))

    def readings(self, drain: bool) -> Iterator[Reading]:
        """Yield the steps that are at least `lag_steps` old, or with `drain` all of them."""
        lag = 0 if drain else self.lag_steps
        while len(self._pending) > lag:
            step, learning_rate, values, copied = self._pending.popleft()
            if copied is not None:
                copied.synchronize()
            loss, scale, stop, save = (value / self._ranks.world_size for value in values.tolist())
            yield Reading(step, learning_rate, loss, scale, stop > 0, save > 0)


class DivergenceWatch:
    """Tells divergence from the occasional overflow that loss scaling absorbs."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._bad_in_a_row = 0

    def seen_in(self, reading: Reading) -> str | None:
        """Return None, or if the run has diverged, what happened and what to try."""
        self._bad_in_a_row = 0 if math.isfinite(reading.loss) else self._bad_in_a_row + 1
        if self._bad_in_a_row and not self._was_harmless():
            return self._explain(f"The loss became {reading.loss}", reading)
        if reading.loss_scale < _LOWEST_LOSS_SCALE:
            return self._explain("Gradients overflow fp16 at every loss scale", reading)
        return None

    def _was_harmless(self) -> bool:
        """Return whether loss scaling skipped the step, and left batch norm's statistics finite."""
        trainer = self._trainer
        if not trainer.scaler.is_enabled() or self._bad_in_a_row > _SKIPPED_IN_A_ROW:
            return False
        tensors = trainer.model.state_dict().values()
        spoilt = sum(not local_shard(tensor).isfinite().all() for tensor in tensors)
        return not trainer.workload.ranks.sum([spoilt])[0]

    def _explain(self, cause: str, reading: Reading) -> str:
        plan = self._trainer.workload.plan
        precision = ", or --precision bf16 or fp32" if plan.precision == "fp16" else ""
        return (
            f"{cause} at step {reading.step:,}, with learning rate "
            f"{reading.learning_rate:.4g} (base {plan.recipe.learning_rate:g}) and global batch "
            f"{plan.recipe.global_batch_size}. Try a lower --set learning_rate=..., "
            f"or a larger --global-batch-size{precision}."
        )
