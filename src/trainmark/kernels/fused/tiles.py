"""Helps Triton kernels to divide their work into tiles, and to lay out their tensors."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

import torch
import triton.language as tl

from trainmark.kernels.timing import best_seconds

#: For annotating a kernel's arguments. Triton would read `int` or `float` as an instruction.
Pointer: TypeAlias = tl.tensor
Value: TypeAlias = tl.tensor
_WARP_THREADS = 32
# More looping programs on a multiprocessor would only leave more partial sums to add up.
_MOST_RESIDENT = 4
# Each thread's registers are granted in steps of 8, and the driver takes shared memory for itself.
_REGISTER_STEP, _RESERVED_SHARED_BYTES = 8, 1024


class Tile(NamedTuple):
    """The block that one program works on. It must fit in 99 KiB, the least shared memory."""

    rows: int
    columns: int
    depth: int = 0
    warps: int = 4
    stages: int = 3

    @property
    def launch(self) -> dict[str, int]:
        sizes = {"ROWS": self.rows, "COLUMNS": self.columns}
        if self.depth:
            sizes["DEPTH"] = self.depth
        return {**sizes, "num_warps": self.warps, "num_stages": self.stages}


_fastest_tiles: dict[Hashable, Tile] = {}
_resident_programs: dict[Hashable, int] = {}


def blocks(size: int, block: int) -> int:
    return -(-size // block)


@cache
def multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return 1  # Triton's interpreter
    return torch.cuda.get_device_properties(device).multi_processor_count


def variant_of(*arguments: Any) -> Hashable:
    """Return what tells a kernel's binaries apart besides sizes: each tensor's type or absence."""
    return tuple(getattr(argument, "dtype", argument is None) for argument in arguments)


def fastest_tile(
    key: Hashable, tiles: Sequence[Tile], launch: Callable[[Tile], object], device: torch.device
) -> Tile:
    """Return the fastest tile. They are timed when `key` is first met, before the clock starts."""
    if len(tiles) == 1 or device.type != "cuda":
        return tiles[0]
    if key not in _fastest_tiles:
        seconds = best_seconds([partial(launch, tile) for tile in tiles], device)
        _fastest_tiles[key] = tiles[seconds.index(min(seconds))]
    return _fastest_tiles[key]


def resident_programs(kernel: Any, *arguments: Any, **launch: int) -> int:
    """Return how many programs the GPU runs at once, given the kernel's registers and memory.

    The first argument must be a tensor. Later ones may be given by their type alone.
    """
    device = arguments[0].device
    if device.type != "cuda":
        return 1  # Triton's interpreter
    key = kernel.fn, variant_of(*arguments), *launch.values()
    if key not in _resident_programs:
        compiled = kernel.warmup(*arguments, grid=(1,), **launch)
        compiled._init_handles()  # which reads the registers, as in Triton's softmax tutorial
        gpu: Any = torch.cuda.get_device_properties(device)
        threads = launch["num_warps"] * _WARP_THREADS
        registers = max(1, blocks(compiled.n_regs, _REGISTER_STEP)) * _REGISTER_STEP
        shared_bytes = compiled.metadata.shared + _RESERVED_SHARED_BYTES
        fitting = min(
            gpu.regs_per_multiprocessor // (registers * threads),
            gpu.shared_memory_per_multiprocessor // shared_bytes,
            gpu.max_threads_per_multi_processor // threads,
            _MOST_RESIDENT,
        )
        _resident_programs[key] = max(1, fitting) * gpu.multi_processor_count
    return _resident_programs[key]


def upload(numbers: list[Any], device: torch.device) -> torch.Tensor:
    """Copy numbers to the device through pinned memory, which avoids a host sync."""
    return torch.tensor(numbers, pin_memory=device.type == "cuda").to(device, non_blocking=True)


def as_rows(maps: torch.Tensor) -> torch.Tensor:
    """Return feature maps as pixels x channels, which in channels-last memory costs nothing."""
    return maps.permute(0, 2, 3, 1).contiguous().view(-1, maps.shape[1])


def as_maps(rows: torch.Tensor, like: torch.Size) -> torch.Tensor:
    """Undo `as_rows`, for maps with the batch, height and width of `like`."""
    return rows.view(like[0], like[2], like[3], rows.shape[1]).permute(0, 3, 1, 2)
