"""Runs a model's forward and backward pass on a synthetic batch, to check and time it."""

import gc
import math
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from trainmark.hardware.device import autocast, synchronize
from trainmark.kernels.choice import KernelSelection, run_selected
from trainmark.kernels.operator import ANY_SHAPE, KernelContext, dispatching
from trainmark.kernels.self_check import OUT_OF_TIME, KernelCheck, KernelTimes
from trainmark.kernels.timing import best_seconds
from trainmark.plan.frozen import Precision
from trainmark.train.workload import Workload

Context = Callable[[], AbstractContextManager[Any]]
# The share of a step that the host must spend launching it for graphs to be worth their memory.
_HOST_BOUND_SHARE = 0.7
_FIRST_LOSS_SCALE, _SCALE_ROOM = 2.0**16, 4
_DRAWS, _TIMES_THE_SCATTER = 5, 3
_ROUNDING = {"fp32": 2**-20, "tf32": 2**-11, "fp16": 2**-11, "bf16": 2**-8, "fp8": 2**-6}
_LOSS_TOLERANCES = {"fp32": 2e-3, "tf32": 2e-2, "fp16": 2e-2, "bf16": 6e-2, "fp8": 6e-2}
#: The relative error allowed in each weight's gradient, beyond the scatter.
_GRADIENT_TOLERANCE = 0.2
# This share of the median gradient's norm is allowed too, as some gradients are only rounding.
_GRADIENT_FLOOR = 0.05
# A few draws say little about a tensor of a few elements. So this share of the tensors may be
# beyond their limits, by this share of the whole gradient's norm in all.
_OUTLIERS = 0.05
_VECTOR_NOISE = 0.1


class StepReference:
    """What eager code gives for one step, and how far right code may stray from that.

    Each implementation draws its own dropout and rounds in its own way, and an untrained, deep
    network magnifies both. So eager code is run several times, with other seeds and with its
    weights nudged by as much as rounding would, and its scatter is the yardstick. That changes the
    model's weights, and later steps must run on the changed ones.
    """

    @torch.no_grad()
    def __init__(self, model: nn.Module, step: Callable[[], float], precision: Precision) -> None:
        """`step` returns the loss, and leaves the gradients in the model."""
        self._weights = [weight for weight in model.parameters() if weight.requires_grad]
        torch.manual_seed(0)
        # The initial 1 and 0 of biases and normalisation layers would hide code that ignores them.
        for vector in (weight for weight in self._weights if weight.ndim == 1):
            vector.add_(torch.randn_like(vector), alpha=_VECTOR_NOISE)
        self._mean = [torch.zeros_like(weight) for weight in self._weights]
        losses, norms = [], []
        for seed in range(1, _DRAWS + 1):
            torch.manual_seed(seed)
            for weight in self._weights:
                weight.addcmul_(weight, torch.randn_like(weight), value=_ROUNDING[precision])
            with torch.enable_grad():
                losses.append(step())
            norms.append(_norms(self._gradients()))
            torch._foreach_add_(self._mean, self._gradients(), alpha=1 / _DRAWS)
        by_draw = torch.stack(norms)
        if not (math.isfinite(sum(losses)) and by_draw.isfinite().all()):
            raise FloatingPointError("its loss or gradient is not finite")

        self._loss = sum(losses) / _DRAWS
        self._loss_allowed = _LOSS_TOLERANCES[precision] * abs(self._loss)
        self._loss_allowed += _TIMES_THE_SCATTER * (max(losses) - min(losses))
        self._norms = by_draw.mean(dim=0)
        variances = (by_draw.square().mean(dim=0) - _norms(self._mean).square()).clamp(min=0)
        deviations = (variances * _DRAWS / (_DRAWS - 1)).sqrt()
        tolerated = _GRADIENT_TOLERANCE * self._norms + _GRADIENT_FLOOR * self._norms.median()
        self._distances_allowed = tolerated + _TIMES_THE_SCATTER * deviations
        self._norms_allowed = tolerated + _TIMES_THE_SCATTER * by_draw.std(dim=0)

    @torch.no_grad()
    def error_of(self, loss: float) -> float:
        """Judge a step by its loss and the gradients that it left. Above 1 is wrong.

        Where rounding alone turns a gradient around, its norm is all that can be compared.
        """
        gradients = self._gradients()
        pairs = zip(gradients, self._mean, strict=True)
        distances = torch.stack([torch.dist(found, mean) for found, mean in pairs]).cpu().double()
        excesses = torch.maximum(
            distances - self._distances_allowed,
            (_norms(gradients) - self._norms).abs() - self._norms_allowed,
        )
        allowed = _OUTLIERS * self._norms.norm().item()
        errors = (
            (excesses > 0).sum().item() / max(2, _OUTLIERS * len(excesses)),
            excesses.clamp(min=0).norm().item() / max(allowed, 1e-30),
            abs(loss - self._loss) / max(self._loss_allowed, 1e-30),
        )
        return math.inf if math.isnan(sum(errors)) else max(errors)

    def _gradients(self) -> list[torch.Tensor]:
        return [
            torch.zeros_like(weight) if weight.grad is None else weight.grad
            for weight in self._weights
        ]


def _norms(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack(torch._foreach_norm(tensors)).cpu().double()


class Implementation(NamedTuple):
    """A module to train through, and the tuned code that its operators use."""

    #: It shares the model's weights.
    module: nn.Module
    selection: KernelSelection


class _OutOfTimeError(Exception):
    pass


class WholeStep:
    """Checks and times implementations of a step. The first is the reference for later ones.

    Examining that one changes the model's weights, which the caller must put back.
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
        """Run every shape once, since each may make torch compile the code that will train.

        After `deadline`, only shapes that need no new code are met.
        """
        self.run(implementation)
        for batch in self._workload.extra_warm_up_batches():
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
            replaying = graphed(
                module, lambda wrapper: self.run(Implementation(wrapper, selection)), mixed
            )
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
        """Lower the loss scale until the gradients fit in fp16 with room to spare."""
        while self._loss_scale > 1:
            self.run(implementation)
            self._loss_scale /= _SCALE_ROOM
            gradients = [
                weight.grad for weight in self._model.parameters() if weight.grad is not None
            ]
            if nn.utils.get_total_norm(gradients).isfinite():
                return


def is_host_bound(step: Callable[[], object], device: torch.device) -> bool:
    """Return whether launching a step takes the host most of the time that the step takes."""
    step()
    synchronize(device)
    started = time.perf_counter()
    step()
    launched_s = time.perf_counter() - started
    synchronize(device)
    return launched_s > _HOST_BOUND_SHARE * (time.perf_counter() - started)


def graphed(model: nn.Module, step: Callable[[nn.Module], object], autocast: Context) -> nn.Module:
    """Return a module that replays `model` as CUDA graphs, on inputs like those of `step`."""
    inputs: list[torch.Tensor] = []
    module = _UnderAutocast(model, autocast)
    # A capture that fails midway can spoil torch's state, and a host sync is the usual cause.
    with (
        module.register_forward_pre_hook(lambda _, given: inputs.extend(given)),
        _forbidding_host_syncs(),
    ):
        step(module)
    model.zero_grad()
    # Leaving the stream's context restores it, which a failed capture would not.
    with torch.cuda.stream(torch.cuda.current_stream()):
        torch.cuda.make_graphed_callables(module, tuple(tensor.clone() for tensor in inputs))
    return module


class _UnderAutocast(nn.Module):
    """A wrapper that keeps autocast to the forward pass, as a capture includes the backward."""

    def __init__(self, model: nn.Module, autocast: Context) -> None:
        super().__init__()
        self.model, self._autocast = model, autocast

    def forward(self, *inputs: torch.Tensor) -> Any:
        with self._autocast():
            return self.model(*inputs)


@contextmanager
def _forbidding_host_syncs() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
