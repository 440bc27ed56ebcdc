"""Gives each rank cores of its own, near its GPU, from those that the job owns."""

import os
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from trainmark.plan.launcher import Placement


def bind_cores(placement: Placement, device: torch.device) -> int | None:
    """Returns how many cores this rank got; `None` if there are too few to share out."""
    if not hasattr(os, "sched_setaffinity"):
        return None
    # A rank that sees only its own GPU cannot know the others', so all split the job's cores.
    sees_all = device.type == "cuda" and torch.cuda.device_count() >= placement.local_size
    cores = core_shares(placement.local_size, sees_all)[placement.local_rank]
    if not cores:
        return None
    move_to(cores)
    return len(cores)


def core_shares(count: int, near_gpus: bool) -> list[set[int]]:
    """For each of a node's devices. They are empty if there are fewer cores than devices."""
    near = [_near_gpu(index) if near_gpus else set() for index in range(count)]
    return share_out(os.sched_getaffinity(0), near, _siblings)


def move_to(cores: Collection[int]) -> None:
    for thread in Path("/proc/self/task").iterdir():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cores)


def share_out(
    owned: set[int], near: Sequence[set[int]], siblings: Callable[[int], set[int]]
) -> list[set[int]]:
    """Ranks near the same cores split them evenly. The threads of one core stay together."""

    def split(pools: list[set[int]]) -> list[set[int]]:
        shares = []
        for rank, pool in enumerate(pools):
            ordered = sorted(pool, key=lambda core: (min(siblings(core)), core))
            size, place = len(pool) // pools.count(pool), pools[:rank].count(pool)
            shares.append(set(ordered[place * size : (place + 1) * size]))
        return shares

    shares = split([cores & owned for cores in near])
    return shares if all(shares) else split([owned] * len(near))


def parse_cpu_list(text: str) -> set[int]:
    spans = (span.partition("-") for span in text.strip().split(",") if span)
    return {core for low, _, high in spans for core in range(int(low), int(high or low) + 1)}


def _read_cpu_list(path: str) -> set[int]:
    try:
        return parse_cpu_list(Path(path).read_text())
    except (OSError, ValueError):
        return set()


def _siblings(core: int) -> set[int]:
    listed = _read_cpu_list(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list")
    return listed or {core}


def _near_gpu(index: int) -> set[int]:
    return _read_cpu_list(f"/sys/bus/pci/devices/{pci_address(index)}/local_cpulist")


def pci_address(index: int) -> str:
    gpu: Any = torch.cuda.get_device_properties(index)
    return f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
