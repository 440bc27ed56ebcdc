"""Finds the operators that some work calls, and compares each one's forms at its shapes."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks

from trainmark.kernels.comparison import Comparison, compare, signature
from trainmark.kernels.evidence import OUT_OF_TIME, Evidence
from trainmark.kernels.operator import Operator, Target, dispatching


def survey(
    work: Callable[[], object], target: Target, deadline: float = math.inf
) -> dict[str, Evidence]:
    """Run `work` in plain forms, and return what was found about each operator that it calls.

    It may not go backward, as nothing is kept for that. No comparison starts after `deadline`,
    a reading of `time.monotonic`.
    """
    found: dict[str, Evidence] = {}
    compared: dict[tuple[Any, ...], Comparison] = {}

    def examine(operator: Operator[Any], arguments: tuple[Any, ...]) -> None:
        key, evidence = (operator.name, signature(arguments)), found[operator.name]
        if key not in compared:
            if time.monotonic() > deadline:
                evidence.obstacle = OUT_OF_TIME
                return
            with dispatching(None), saved_tensors_hooks(torch.Tensor.detach, lambda kept: kept):
                compared[key] = compare(operator, target, arguments)
        evidence.error = max(evidence.error, compared[key].error)
        evidence.add_times(operator.shape_of(*arguments), compared[key].times)

    def dispatch(called: Operator[Any], arguments: tuple[Any, ...]) -> Any:
        for operator in (called, *called.rivals):
            if operator.name not in found:
                rivalry = called.name if called.rivals else ""
                found[operator.name] = Evidence(operator.obstacle(target), rivalry=rivalry)
            evidence = found[operator.name]
            if not (evidence.obstacle or evidence.failure):
                try:
                    examine(operator, arguments)
                except Exception as error:
                    evidence.note_failure(operator.name, error, target.device)
        return called.plain(*arguments)

    # Dropping the activations leaves the device's memory to the comparisons.
    with dispatching(dispatch), saved_tensors_hooks(lambda tensor: None, lambda kept: kept):
        work()
    return found
