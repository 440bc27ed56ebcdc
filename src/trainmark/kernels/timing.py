"""Times short pieces of work on a device."""

import time
from collections.abc import Callable

import torch

_ROUNDS, _CALLS_IN_A_ROUND = 3, {"cuda": 4, "cpu": 1}


def best_seconds(works: list[Callable[[], object]], device: torch.device) -> list[float]:
    """Time the works in turns, so that a busy moment does not hit just one.

    The first call of each is not counted.
    """
    for work in works:
        work()
    rounds = [[_seconds(work, device) for work in works] for _ in range(_ROUNDS)]
    return [min(seconds) for seconds in zip(*rounds, strict=True)]


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    calls, wait = _CALLS_IN_A_ROUND[device.type], torch.get_device_module(device).synchronize
    wait(device)
    started = time.perf_counter()
    for _ in range(calls):
        work()
    wait(device)
    return (time.perf_counter() - started) / calls
