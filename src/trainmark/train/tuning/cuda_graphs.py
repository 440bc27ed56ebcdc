"""Replays a model's forward and backward passes as CUDA graphs."""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn

from trainmark.hardware.device import synchronize

Context = Callable[[], AbstractContextManager[Any]]
# The share of a step that the host must spend launching it for graphs to be worth their memory.
_HOST_BOUND_SHARE = 0.7


def is_host_bound(step: Callable[[], object], device: torch.device) -> bool:
    step()
    synchronize(device)
    started = time.perf_counter()
    step()
    launched_s = time.perf_counter() - started
    synchronize(device)
    return launched_s > _HOST_BOUND_SHARE * (time.perf_counter() - started)


def graphed(model: nn.Module, step: Callable[[nn.Module], object], autocast: Context) -> nn.Module:
    """A module that replays `model` on inputs like those that `step` gives a module."""
    inputs: list[torch.Tensor] = []
    module = _UnderAutocast(model, autocast)
    # A capture that fails midway can spoil torch's state, and waiting is the usual cause.
    with module.register_forward_pre_hook(lambda _, given: inputs.extend(given)), _never_waiting():
        step(module)
    model.zero_grad()
    # Leaving the stream's context restores it, which a failed capture would not.
    with torch.cuda.stream(torch.cuda.current_stream()):
        torch.cuda.make_graphed_callables(module, tuple(own.clone() for own in inputs))
    return module


class _UnderAutocast(nn.Module):
    """A capture includes the backward pass, which must not run under autocast."""

    def __init__(self, model: nn.Module, autocast: Context) -> None:
        super().__init__()
        self.model, self._autocast = model, autocast

    def forward(self, *inputs: torch.Tensor) -> Any:
        with self._autocast():
            return self.model(*inputs)


@contextmanager
def _never_waiting() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
