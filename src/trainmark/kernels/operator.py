"""An operator: eager PyTorch code, and a fused implementation that computes the same."""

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

from trainmark.plan.frozen import Precision

#: The shape of an operator that is chosen for all its shapes at once.
ANY_SHAPE = ""
Output = TypeVar("Output")
#: Decides which implementation of an operator runs, and runs it.
Dispatch = Callable[["Operator[Any]", tuple[Any, ...]], Any]
_dispatch: ContextVar[Dispatch | None] = ContextVar("dispatch", default=None)


@dataclass(frozen=True)
class KernelContext:
    """The device and precision of a run, which a fused implementation gets as first argument."""

    device: torch.device
    precision: Precision
    #: The type of the activations.
    dtype: torch.dtype
    #: What an operator keeps about a module from step to step. Checkpoints leave it out.
    module_state: WeakKeyDictionary[nn.Module, Any] = field(default_factory=WeakKeyDictionary)


def _call(implementation: Callable[..., Any], *arguments: Any) -> Any:
    return implementation(*arguments)


@dataclass(frozen=True)
class Operator(Generic[Output]):
    """A function with an eager and a fused implementation, of which a run picks one.

    Call it like `eager`, with positional arguments. Outside a training step, and inside
    `torch.compile`, `eager` is what runs.
    """

    #: What results and messages call it.
    name: str
    eager: Callable[..., Output]
    #: The fused implementation as `module:function`, which is imported only when needed. It takes
    #: a `KernelContext` and then the arguments of `eager`, and runs without autocast.
    fused_path: str
    #: Returns why the fused implementation cannot run in a context, or "" if it can.
    why_unsupported: Callable[[KernelContext], str]
    #: How the self-check calls either implementation, if it must arrange for the two to agree.
    #: It gets the implementation and copies of the arguments, and returns what is compared.
    call_in_check: Callable[..., Any] = _call
    #: The relative error allowed beyond that of `eager`, if not the precision's usual one.
    tolerance: float | None = None
    #: Names the shape of a call, for an operator that is chosen separately for each shape.
    shape_of: Callable[..., str] = lambda *arguments: ANY_SHAPE
    #: For a fused implementation that draws its own dropout. Given that and a call's arguments, it
    #: returns eager code that drops the same values, or None if the draws cannot be right.
    eager_with_same_dropout: Callable[..., Callable[..., Output] | None] | None = None
    #: Other fused implementations of the same eager code. At most one of them all is used.
    alternatives: tuple["Operator[Output]", ...] = ()

    def __call__(self, *arguments: Any) -> Output:
        if torch.compiler.is_compiling() or (dispatch := _dispatch.get()) is None:
            return self.eager(*arguments)
        output: Output = dispatch(self, arguments)
        return output

    def fused(self, context: KernelContext, *arguments: Any) -> Output:
        """Run the fused implementation, whatever the run has chosen."""
        with torch.autocast(context.device.type, enabled=False):
            return self._fused(context, *arguments)

    @cached_property
    def _fused(self) -> Callable[..., Output]:
        function: Callable[..., Output] = pkgutil.resolve_name(self.fused_path)
        return function


@contextmanager
def dispatching(dispatch: Dispatch | None) -> Iterator[None]:
    """Send every call of an operator through `dispatch`. With None, all run eagerly."""
    token = _dispatch.set(dispatch)
    try:
        yield
    finally:
        _dispatch.reset(token)
