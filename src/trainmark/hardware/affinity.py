"""Binds each rank to its share of the job's cores, near its GPU."""

import os
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from trainmark.plan.launcher import Placement


def bind_cores(placement: Placement, device: torch.device) -> int | None:
    """Bind this rank, and return how many cores it got, or `None` if there are too few."""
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
    """Return the cores for each of a node's devices. With too few cores, all get none."""
    near = [_near_gpu(index) if near_gpus else set() for index in range(count)]
    return share_out(os.sched_getaffinity(0), near, _siblings)


def move_to(cores: Collection[int]) -> None:
    """Bind every thread of this process to `cores`."""
    for thread in Path("/proc/self/task").iterdir():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cores)


def share_out(
    owned: set[int], near: Sequence[set[int]], siblings: Callable[[int], set[int]]
) -> list[set[int]]:
    """Divide the `owned` cores among ranks, given the cores that are `near` each one's GPU.

    Ranks near the same cores split them evenly, and the threads of one core stay together. If that
    leaves a rank without any, all the cores are split evenly instead.
    """

    def split(pools: list[set[int]]) -> list[set[int]]:
        shares = []
        for rank, pool in enumerate(pools):
            ordered = sorted(pool, key=lambda core: (min(siblings(core)), core))
            size = len(pool) // pools.count(pool)
            place = pools[:rank].count(pool)
            shares.append(set(ordered[place * size : (place + 1) * size]))
        return shares

    shares = split([cores & owned for cores in near])
    return shares if all(shares) else split([owned] * len(near))


def parse_cpu_list(text: str) -> set[int]:
    """Parse a list of cores in the kernel's format, such as `0-19,40-59`."""
    cores: set[int] = set()
    for span in filter(None, text.strip().split(",")):
        first, _, last = span.partition("-")
        cores.update(range(int(first), int(last or first) + 1))
    return cores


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
    """Return a GPU's address on the PCI bus, as sysfs spells it."""
    gpu: Any = torch.cuda.get_device_properties(index)
    return f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
