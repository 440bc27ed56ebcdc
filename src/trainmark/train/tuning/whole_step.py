"""Runs a model's forward and backward pass on one made-up batch, for its values and its time."""

import gc
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from trainmark.hardware.device import autocast
from trainmark.kernels.choice import KernelSelection, run_selected
from trainmark.kernels.evidence import ANY_SHAPE, OUT_OF_TIME, KernelCheck, KernelTimes
from trainmark.kernels.operator import KernelContext, dispatching
from trainmark.kernels.timing import best_seconds
from trainmark.train.tuning.cuda_graphs import graphed, is_host_bound
from trainmark.train.tuning.step_reference import StepReference
from trainmark.train.workload import Workload

_FIRST_LOSS_SCALE, _SCALE_ROOM = 2.0**16, 4


class Implementation(NamedTuple):
    #: It shares the model's weights.
    module: nn.Module
    selection: KernelSelection


class _OutOfTimeError(Exception):
    pass


class WholeStep:
    """The first implementation that runs is the reference for later ones.

    Examining it changes the model's weights, which the caller must put back.
    """

    def __init__(
        self, workload: Workload[Any, Any], model: nn.Module, context: KernelContext
    ) -> None:
        self._workload, self._model, self._context = workload, model, context
        self._batch = workload.synthetic_batch(workload.plan.batch_size, 0)
        self._loss_scale = _FIRST_LOSS_SCALE if context.precision == "fp16" else 1.0
        self._reference: StepReference | None = None

    @property
    def has_reference(self) -> bool:
        return self._reference is not None

    def forget_reference(self) -> None:
        self._reference = None

    def loss(self, module: nn.Module, batch: Any = None) -> torch.Tensor:
        with autocast(self._context.device, self._context.precision):
            return self._workload.loss(module, self._batch if batch is None else batch)

    def run(self, implementation: Implementation, batch: Any = None) -> torch.Tensor:
        self._model.zero_grad()
        with dispatching(partial(run_selected, self._context, implementation.selection)):
            loss = self.loss(implementation.module, batch)
        (loss.float() * self._loss_scale).backward()
        return loss.detach()

    def examine(self, name: str, build: Callable[[], Implementation]) -> KernelCheck:
        """Check and time an implementation, and free whatever memory it has taken."""
        check = KernelCheck()
        try:
            self._examine(build(), check)
        except _OutOfTimeError:
            check.skip_reason = OUT_OF_TIME
        except Exception as error:
            check.note_failure(name, error, self._context.device)
        self.release_memory()
        return check

    def release_memory(self) -> None:
        self._model.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()

    def meet_every_shape(self, implementation: Implementation, deadline: float) -> None:
        """Other shapes may make torch compile again, and that code is what will train.

        After `deadline`, only shapes that need no new code are met.
        """
        self.run(implementation)
        for batch in self._workload._unusual_batches():
            if time.monotonic() <= deadline:
                self.run(implementation, batch)
                continue
            try:
                with torch.compiler.set_stance("fail_on_recompile"):
                    self.run(implementation, batch)
            except RuntimeError:
                raise _OutOfTimeError from None

    def is_host_bound(self, implementation: Implementation) -> bool:
        return is_host_bound(partial(self.run, implementation), self._context.device)

    def graphed(self, implementation: Implementation) -> Implementation:
        module, selection = implementation
        mixed = partial(autocast, self._context.device, self._context.precision)
        with dispatching(partial(run_selected, self._context, selection)):
            replaying = graphed(module, lambda it: self.run(Implementation(it, selection)), mixed)
        return Implementation(replaying, selection)

    def _examine(self, implementation: Implementation, check: KernelCheck) -> None:
        def step() -> float:
            return self.run(implementation).item()

        if self._reference:
            torch.manual_seed(0)
            check.error = self._reference.error_of(step())
        else:
            self._lower_loss_scale(implementation)
            self._reference = StepReference(self._model, step, self._context.precision)
        (seconds,) = best_seconds([partial(self.run, implementation)], self._context.device)
        check.times[ANY_SHAPE] = KernelTimes(fused_s=seconds)

    def _lower_loss_scale(self, implementation: Implementation) -> None:
        """Lower it until the gradients fit in fp16 with room to spare. Unscaled, many are zero."""
        while self._loss_scale > 1:
            self.run(implementation)
            self._loss_scale /= _SCALE_ROOM
            gradients = [each.grad for each in self._model.parameters() if each.grad is not None]
            if nn.utils.get_total_norm(gradients).isfinite():
                return
