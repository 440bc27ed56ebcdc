"""Runs a model's forward and backward pass on one made-up batch, for its values and its time."""

import gc
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from trainmark.cluster.device import autocast
from trainmark.engine.graphs import graphed, is_host_bound
from trainmark.engine.workload import Workload
from trainmark.kernels.choice import Selection, run_selected
from trainmark.kernels.evidence import ANY_SHAPE, OUT_OF_TIME, Evidence, Times
from trainmark.kernels.operator import Target, dispatching
from trainmark.kernels.timing import best_seconds

# An untrained, deep network magnifies rounding, so only its loss and gradient's norm are compared.
_LOSS_TOLERANCES = {"fp32": 2e-3, "tf32": 2e-2, "fp16": 2e-2, "bf16": 6e-2, "fp8": 6e-2}
_GRADIENT_TOLERANCE = 0.25
# Each implementation draws its own dropout, so the range over this many seeds is allowed as well.
_SEEDS, _TIMES_THE_RANGE = 5, 3
_FIRST_LOSS_SCALE, _SCALE_ROOM = 2.0**16, 4


class Implementation(NamedTuple):
    #: It shares the model's weights.
    module: nn.Module
    selection: Selection


class _OutOfTimeError(Exception):
    pass


class _Expected(NamedTuple):
    value: float
    allowed: float

    def error_of(self, found: float) -> float:
        share = abs(found - self.value) / max(self.allowed, 1e-30)
        return math.inf if math.isnan(share) else share


class WholeStep:
    """The first implementation that runs sets the values that later ones must give."""

    def __init__(self, workload: Workload[Any, Any], model: nn.Module, target: Target) -> None:
        self._workload, self._model, self._target = workload, model, target
        self._batch = workload.synthetic_batch(workload.plan.batch_size, 0)
        self._loss_scale = _FIRST_LOSS_SCALE if target.precision == "fp16" else 1.0
        self._expected: list[_Expected] = []

    @property
    def has_reference(self) -> bool:
        return bool(self._expected)

    def loss(self, module: nn.Module, batch: Any = None) -> torch.Tensor:
        with autocast(self._target.device, self._target.precision):
            return self._workload.loss(module, self._batch if batch is None else batch)

    def run(self, implementation: Implementation, batch: Any = None) -> torch.Tensor:
        self._model.zero_grad()
        with dispatching(partial(run_selected, self._target, implementation.selection)):
            loss = self.loss(implementation.module, batch)
        (loss.float() * self._loss_scale).backward()
        return loss.detach()

    def examine(self, name: str, build: Callable[[], Implementation]) -> Evidence:
        """Check and time an implementation, and free whatever memory it has taken."""
        evidence = Evidence()
        try:
            self._examine(build(), evidence)
        except _OutOfTimeError:
            evidence.obstacle = OUT_OF_TIME
        except Exception as error:
            evidence.note_failure(name, error, self._target.device)
        self.release_memory()
        return evidence

    def release_memory(self) -> None:
        self._model.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()

    def meet_every_shape(self, implementation: Implementation, deadline: float) -> None:
        """Other shapes may make torch compile again, and that code is what will train."""
        self.run(implementation)
        for batch in self._workload._unusual_batches():
            if time.monotonic() > deadline:
                raise _OutOfTimeError
            self.run(implementation, batch)

    def is_host_bound(self, implementation: Implementation) -> bool:
        return is_host_bound(partial(self.run, implementation), self._target.device)

    def graphed(self, implementation: Implementation) -> Implementation:
        module, selection = implementation
        mixed = partial(autocast, self._target.device, self._target.precision)
        with dispatching(partial(run_selected, self._target, selection)):
            replaying = graphed(module, lambda it: self.run(Implementation(it, selection)), mixed)
        return Implementation(replaying, selection)

    def _examine(self, implementation: Implementation, evidence: Evidence) -> None:
        if self._expected:
            found = zip(self._expected, self._values(implementation, seed=0), strict=True)
            evidence.error = max(expected.error_of(value) for expected, value in found)
        else:
            self._set_reference(implementation)
        (seconds,) = best_seconds([partial(self.run, implementation)], self._target.device)
        evidence.times[ANY_SHAPE] = Times(tuned_s=seconds)

    def _set_reference(self, implementation: Implementation) -> None:
        self._lower_loss_scale(implementation)
        losses, norms = zip(
            *(self._values(implementation, seed) for seed in range(_SEEDS)), strict=True
        )
        self._expected = [
            _expected(losses, _LOSS_TOLERANCES[self._target.precision]),
            _expected(norms, _GRADIENT_TOLERANCE),
        ]

    def _lower_loss_scale(self, implementation: Implementation) -> None:
        """Lower it until the gradients fit in fp16 with room to spare. Unscaled, many are zero."""
        while self._loss_scale > 1:
            fits = math.isfinite(self._values(implementation, seed=0)[1])
            self._loss_scale /= _SCALE_ROOM
            if fits:
                return

    def _values(self, implementation: Implementation, seed: int) -> tuple[float, float]:
        """The loss, and the norm of the gradient."""
        torch.manual_seed(seed)
        loss = self.run(implementation).item()
        gradients = [weight.grad for weight in self._model.parameters() if weight.grad is not None]
        return loss, nn.utils.get_total_norm(gradients).item()


def _expected(values: tuple[float, ...], tolerance: float) -> _Expected:
    mean = sum(values) / len(values)
    return _Expected(mean, tolerance * abs(mean) + _TIMES_THE_RANGE * (max(values) - min(values)))
