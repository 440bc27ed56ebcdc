"""An operator has a plain form in PyTorch, and a tuned one that computes the same."""

import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import nn

from trainmark.kernels.evidence import ANY_SHAPE
from trainmark.plan.frozen import Precision

Output = TypeVar("Output")
#: Decides which form of an operator runs, and runs it.
Dispatch = Callable[["Operator[Any]", tuple[Any, ...]], Any]
_dispatch: ContextVar[Dispatch | None] = ContextVar("dispatch", default=None)


@dataclass(frozen=True)
class KernelContext:
    """What a tuned form runs on."""

    device: torch.device
    precision: Precision
    #: Of activations.
    dtype: torch.dtype
    #: What an operator keeps about a module from step to step. Checkpoints leave it out.
    module_state: WeakKeyDictionary[nn.Module, Any] = field(default_factory=WeakKeyDictionary)


def _call(form: Callable[..., Any], *arguments: Any) -> Any:
    return form(*arguments)


@dataclass(frozen=True)
class Operator(Generic[Output]):
    """Called like its plain form, which is what runs outside `dispatching`."""

    name: str
    eager: Callable[..., Output]
    #: `module:function`, imported only when needed. It takes a `KernelContext` first, without autocast.
    fused_path: str
    #: Why the tuned form cannot run on a target; empty if it can.
    why_unsupported: Callable[[KernelContext], str]
    #: Calls a form so that the two must agree, such as on one mask. May change its arguments.
    call_in_check: Callable[..., Any] = _call
    #: The relative error allowed besides the plain form's own, if not the precision's usual one.
    tolerance: float | None = None
    #: Names the shape of a call, for an operator that is chosen for each shape apart.
    shape_of: Callable[..., str] = lambda *arguments: ANY_SHAPE
    #: For a tuned form that draws its own dropout. Given that form and a call's arguments, it
    #: returns a plain form that drops the same values, or None if the draws cannot be right.
    eager_with_same_dropout: Callable[..., Callable[..., Output] | None] | None = None
    #: Other tuned forms of the same plain one.
    alternatives: tuple["Operator[Output]", ...] = ()

    def __call__(self, *arguments: Any) -> Output:
        if torch.compiler.is_compiling() or (dispatch := _dispatch.get()) is None:
            return self.eager(*arguments)
        output: Output = dispatch(self, arguments)
        return output

    def fused(self, context: KernelContext, *arguments: Any) -> Output:
        with torch.autocast(context.device.type, enabled=False):
            return self._fused(context, *arguments)

    @cached_property
    def _fused(self) -> Callable[..., Output]:
        function: Callable[..., Output] = pkgutil.resolve_name(self.fused_path)
        return function


@contextmanager
def dispatching(dispatch: Dispatch | None) -> Iterator[None]:
    token = _dispatch.set(dispatch)
    try:
        yield
    finally:
        _dispatch.reset(token)
