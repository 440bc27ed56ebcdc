"""Finds the operators that some work calls, and compares each one's forms at its shapes."""

import copy
import math
import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from traceback import format_exception
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._pytree import tree_leaves, tree_map

from trainmark.errors import RunError
from trainmark.kernels.operator import KernelContext, Operator, dispatching
from trainmark.kernels.timing import best_seconds

OUT_OF_TIME = "the time for the check had run out"
_TRACEBACK_LINES = 100


class KernelTimes(NamedTuple):
    """Summed over a step's calls."""

    eager_s: float = 0
    fused_s: float = 0


@dataclass
class KernelCheck:
    #: Why it was not tried.
    skip_reason: str = ""
    #: What it raised.
    failure: str = ""
    traceback: str = ""
    #: As a share of what is allowed, so above 1 is wrong.
    error: float = 0
    #: By shape.
    times: dict[str, KernelTimes] = field(default_factory=dict)
    #: Names the operators that compute the same thing, of which only one can be used.
    alternative_to: str = ""

    @property
    def is_right(self) -> bool:
        return not (self.skip_reason or self.failure or self.error > 1)

    @property
    def total(self) -> KernelTimes:
        return KernelTimes(*map(sum, zip(*self.times.values(), strict=True)))

    def add_times(self, shape: str, more: KernelTimes) -> None:
        before = self.times.get(shape, KernelTimes())
        self.times[shape] = KernelTimes(
            before.eager_s + more.eager_s, before.fused_s + more.fused_s
        )

    def note_failure(self, name: str, error: Exception, device: torch.device) -> None:
        """Keep what the code `name` raised, or end the run if that has disabled the GPU.

        After a fault such as an illegal address, a process cannot use its GPU again.
        """
        lines = str(error).strip().splitlines() or [""]
        # Cut between words and lines, since part of a secret could not be recognised and masked.
        self.failure = f"{type(error).__name__}: {textwrap.shorten(lines[0], 200)}"
        whole = "".join(format_exception(error)).splitlines(keepends=True)
        self.traceback = "".join(whole[-_TRACEBACK_LINES:])
        try:
            torch.get_device_module(device).synchronize(device)
        except RuntimeError:
            raise RunError(
                f"The GPU failed while the tuned {name} was checked, with {self.failure}. "
                "Run again with --kernels plain; if that fails too, suspect the device."
            ) from error

    def describe(self) -> dict[str, Any]:
        if self.error > 1:
            return {"verdict": "wrong", "error": self.error}
        if self.skip_reason:
            return {"verdict": "not tried", "why": self.skip_reason}
        if self.failure:
            return {"verdict": "failed", "why": self.failure, "traceback": self.traceback}
        return {"verdict": "right", "error": self.error}

    def describe_times(self) -> list[dict[str, Any]]:
        return [
            {"shape": shape, "plain_s": times.eager_s, "tuned_s": times.fused_s}
            for shape, times in self.times.items()
        ]


def worst_of(by_rank: Sequence[KernelCheck]) -> KernelCheck:
    """Join the ranks' evidence: any rank's objection stands, and the slowest rank's times count."""
    times: dict[str, KernelTimes] = {}
    for check in by_rank:
        for shape, found in check.times.items():
            times[shape] = KernelTimes(*map(max, times.get(shape, found), found))
    return KernelCheck(
        skip_reason=next(filter(None, (check.skip_reason for check in by_rank)), ""),
        failure=next(filter(None, (check.failure for check in by_rank)), ""),
        traceback=next(filter(None, (check.traceback for check in by_rank)), ""),
        error=max(check.error for check in by_rank),
        times=times,
        alternative_to=by_rank[0].alternative_to,
    )


#: Relative to a tensor's norm. Two roundings to each format stay well inside these.
_TOLERANCES = {"fp32": 1e-4, "tf32": 3e-3, "fp16": 3e-3, "bf16": 2e-2, "fp8": 5e-2}
# A sum that nearly cancels is inexact in any form, so the plain form's own error is the measure.
_TIMES_PLAIN_ERROR = 3
# Small enough that a weight's gradient, summed over millions of pixels, fits in fp16.
_GRADIENT_SIZE = 1 / 16


class OperatorComparison(NamedTuple):
    #: The worst tensor's error as a share of what is allowed, so above 1 is wrong.
    error: float
    times: KernelTimes


def compare(
    operator: Operator[Any], context: KernelContext, arguments: tuple[Any, ...]
) -> OperatorComparison:
    """Leaves the arguments as they were."""
    error = error_of(operator, context, arguments)
    copies = _copied(arguments)
    forms = operator.eager, partial(operator.fused, context)
    seconds = best_seconds([_both_ways(form, copies) for form in forms], context.device)
    return OperatorComparison(error, KernelTimes(*seconds))


def error_of(operator: Operator[Any], context: KernelContext, arguments: tuple[Any, ...]) -> float:
    """Of outputs, gradients and buffers, against the plain form in strict fp32."""
    tuned_form = partial(_seeded, partial(operator.fused, context))
    plain_form: Callable[..., Any] | None = partial(_seeded, operator.eager)
    if operator.eager_with_same_dropout:
        plain_form = operator.eager_with_same_dropout(tuned_form, *arguments)
    if plain_form is None:
        return math.inf
    with _in_strict_fp32(context.device):
        exact = _outcome(operator, plain_form, _shaken(_copied(arguments, widen=True)))
    if not any(tensor.any() for tensor in exact if tensor.ndim):
        return math.inf  # a form that wrote nothing would agree
    plain = _outcome(operator, plain_form, _shaken(_copied(arguments)))
    tuned = _outcome(operator, tuned_form, _shaken(_copied(arguments)))
    tolerance = operator.tolerance or _TOLERANCES[context.precision]
    return max(_error(*tensors, tolerance) for tensors in zip(exact, plain, tuned, strict=True))


def _seeded(form: Callable[..., Any], *arguments: Any) -> Any:
    torch.manual_seed(0)
    return form(*arguments)


def _shaken(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Norms start as 1 and 0, and biases as 0, which would hide a form that ignores them."""
    modules = _modules_in(arguments)
    fill_randomly(
        *(tensor for tensor in _tensors_in(arguments) if tensor.requires_grad and tensor.ndim == 1),
        *(weight for module in modules for weight in module.parameters() if weight.ndim == 1),
        *(buffer for module in modules for buffer in module.buffers() if buffer.ndim == 1),
    )
    return arguments


@torch.no_grad()
def fill_randomly(*tensors: torch.Tensor) -> None:
    """Fill tensors with random values, a sixth of them negative, and the same on every call."""
    random = torch.Generator().manual_seed(0)
    for tensor in tensors:
        # Exact in both 16-bit types, so that a widened copy has the same values.
        values = torch.normal(0.5, 0.5, tensor.shape, generator=random).bfloat16()
        tensor.copy_(values)


def _error(
    exact: torch.Tensor, plain: torch.Tensor, tuned: torch.Tensor, tolerance: float
) -> float:
    if tuned.shape != exact.shape:
        return math.inf
    if not exact.is_floating_point():
        return (tuned != exact).sum().item() / max(1, exact.numel()) / tolerance
    plain_error = (plain - exact).norm().nan_to_num(0, 0)
    allowed = _TIMES_PLAIN_ERROR * plain_error + tolerance * exact.norm()
    share = ((tuned - exact).norm() / allowed.clamp(min=1e-30)).item()
    return math.inf if math.isnan(share) else share


def _outcome(
    operator: Operator[Any], form: Callable[..., Any], arguments: tuple[Any, ...]
) -> list[torch.Tensor]:
    outputs = _tensors_in(operator.call_in_check(form, *arguments))
    gradients = _backward(outputs, _made_up_gradients(outputs), arguments)
    buffers = [buffer for module in _modules_in(arguments) for buffer in module.buffers()]
    return [tensor.detach() for tensor in (*outputs, *gradients, *buffers)]


def _both_ways(form: Callable[..., Any], arguments: tuple[Any, ...]) -> Callable[[], object]:
    gradients = _made_up_gradients(_tensors_in(form(*arguments)))
    return lambda: _backward(_tensors_in(form(*arguments)), gradients, arguments)


def _made_up_gradients(outputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """The same values for each form, whatever the layout and type of its outputs."""
    gradients = []
    for number, output in enumerate(own for own in outputs if own.requires_grad):
        random = torch.Generator(output.device).manual_seed(number)
        values = torch.randn(output.shape, generator=random, device=output.device)
        gradients.append(torch.empty_like(output).copy_(values.mul_(_GRADIENT_SIZE)))
    return gradients


def _backward(
    outputs: list[torch.Tensor], gradients: list[torch.Tensor], arguments: tuple[Any, ...]
) -> tuple[torch.Tensor, ...]:
    if not gradients:
        return ()
    weights = [weight for module in _modules_in(arguments) for weight in module.parameters()]
    inputs = [tensor for tensor in (*_tensors_in(arguments), *weights) if tensor.requires_grad]
    with torch.autocast(gradients[0].device.type, enabled=False):
        return torch.autograd.grad(
            [own for own in outputs if own.requires_grad], inputs, gradients, materialize_grads=True
        )


def signature(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Equal for calls that do the same work, such as those of a model's like layers."""

    def describe(value: Any) -> Any:
        if isinstance(value, nn.Module):
            return tuple(weight.shape for weight in value.parameters())
        if isinstance(value, torch.Tensor):
            return value.shape, value.dtype, value.requires_grad
        return value if isinstance(value, int | None) else type(value)

    return torch.is_grad_enabled(), *map(describe, tree_leaves(arguments))


def _copied(arguments: tuple[Any, ...], widen: bool = False) -> tuple[Any, ...]:
    def copied(value: Any) -> Any:
        if isinstance(value, nn.Module):
            return copy.deepcopy(value).float() if widen else copy.deepcopy(value)
        if not isinstance(value, torch.Tensor):
            return value
        dtype = torch.float32 if widen and value.is_floating_point() else value.dtype
        return value.detach().to(dtype, copy=True).requires_grad_(value.requires_grad)

    own: tuple[Any, ...] = tree_map(copied, arguments)
    return own


def _tensors_in(values: Any) -> list[torch.Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def _modules_in(values: Any) -> list[nn.Module]:
    return [value for value in tree_leaves(values) if isinstance(value, nn.Module)]


@contextmanager
def _in_strict_fp32(device: torch.device) -> Iterator[None]:
    """Also keeps cuDNN from searching for fast kernels that will be used only once."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.allow_tf32, cudnn.allow_tf32, cudnn.benchmark
    matmul.allow_tf32 = cudnn.allow_tf32 = cudnn.benchmark = False
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32, cudnn.benchmark = before


def check_operators(
    work: Callable[[], object], context: KernelContext, deadline: float = math.inf
) -> dict[str, KernelCheck]:
    """Run `work` in plain forms, and return what was found about each operator that it calls.

    It may not go backward, as nothing is kept for that. No comparison starts after `deadline`,
    a reading of `time.monotonic`.
    """
    found: dict[str, KernelCheck] = {}
    compared: dict[tuple[Any, ...], OperatorComparison] = {}

    def examine(operator: Operator[Any], arguments: tuple[Any, ...]) -> None:
        key, check = (operator.name, signature(arguments)), found[operator.name]
        if key not in compared:
            if time.monotonic() > deadline:
                check.skip_reason = OUT_OF_TIME
                return
            with dispatching(None), saved_tensors_hooks(torch.Tensor.detach, lambda kept: kept):
                compared[key] = compare(operator, context, arguments)
        check.error = max(check.error, compared[key].error)
        check.add_times(operator.shape_of(*arguments), compared[key].times)

    def dispatch(called: Operator[Any], arguments: tuple[Any, ...]) -> Any:
        for operator in (called, *called.alternatives):
            if operator.name not in found:
                alternative_to = called.name if called.alternatives else ""
                found[operator.name] = KernelCheck(
                    operator.why_unsupported(context), alternative_to=alternative_to
                )
            check = found[operator.name]
            if not (check.skip_reason or check.failure):
                try:
                    examine(operator, arguments)
                except Exception as error:
                    check.note_failure(operator.name, error, context.device)
        return called.eager(*arguments)

    # Dropping the activations leaves the device's memory to the comparisons.
    with dispatching(dispatch), saved_tensors_hooks(lambda tensor: None, lambda kept: kept):
        work()
    return found
