"""Finds the operators that some work calls, and compares each one's forms at its shapes."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks

from trainmark.kernels.comparison import OperatorComparison, compare, signature
from trainmark.kernels.evidence import OUT_OF_TIME, KernelCheck
from trainmark.kernels.operator import Operator, KernelContext, dispatching


def survey(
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
