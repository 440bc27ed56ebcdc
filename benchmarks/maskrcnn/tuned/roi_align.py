"""Unaligned ROIAlign with 2 x 2 samples a cell, from a whole channels-last pyramid at once."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from trainmark import KernelContext
from trainmark.kernels.fused.tiles import Pointer, Value, as_rows, blocks

_CHANNELS = 256
_FINEST_STRIDE = tl.constexpr(4)


@triton.jit
def _neighbours(start: Value, cell_size: Value, cell: Value, size: Value) -> Value:
    """Return where the two samples of a cell lie along one axis, and what each counts."""
    near = start + (cell + 0.25) * cell_size
    far = start + (cell + 0.75) * cell_size
    # Samples more than a pixel outside count as zero, and nearer ones move onto the edge.
    near_share = tl.where((near < -1) | (near > size), 0.0, 0.5)
    far_share = tl.where((far < -1) | (far > size), 0.0, 0.5)
    near = tl.minimum(tl.maximum(near, 0), size - 1)
    far = tl.minimum(tl.maximum(far, 0), size - 1)
    return near, far, near_share, far_share


@triton.jit
def _tap(samples: Value, NUMBER: tl.constexpr) -> Value:
    """Return one of the four pixels along an axis, and its weight. A repeated one gets none."""
    near, far, near_share, far_share = samples
    pixel = tl.floor(near if NUMBER < 2 else far) + NUMBER % 2
    weight = near_share * tl.maximum(1 - tl.abs(near - pixel), 0)
    weight += far_share * tl.maximum(1 - tl.abs(far - pixel), 0)
    if NUMBER >= 2:
        weight = tl.where(pixel > tl.floor(near) + 1, weight, 0)
    return pixel.to(tl.int32), weight


@triton.jit(do_not_specialize=["height", "width"])
def _align(
    pooled: Pointer,
    finest: Pointer,
    second: Pointer,
    third: Pointer,
    coarsest: Pointer,
    regions: Pointer,
    levels: Pointer,
    height: Value,
    width: Value,
    channels: Value,
    GRID: tl.constexpr,
    IS_BACKWARD: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Pool one row of cells of one region; or, going backward, add `pooled` into the pyramid."""
    region, cell_y = tl.program_id(0) // GRID, tl.program_id(0) % GRID
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    level = tl.load(levels + region).to(tl.int32)
    maps = finest
    if level == 1:
        maps = second
    elif level == 2:
        maps = third
    elif level == 3:
        maps = coarsest
    height, width, scale = height >> level, width >> level, 1 / (_FINEST_STRIDE << level)
    regions += 5 * region
    maps += tl.load(regions).to(tl.int64) * height * width * channels
    left, top = tl.load(regions + 1) * scale, tl.load(regions + 2) * scale
    cell_width = tl.maximum(tl.load(regions + 3) * scale - left, 1) / GRID
    cell_height = tl.maximum(tl.load(regions + 4) * scale - top, 1) / GRID
    down = _neighbours(top, cell_height, cell_y, height)
    pooled += tl.program_id(0).to(tl.int64) * GRID * channels + channel
    for cell_x in range(GRID):
        across = _neighbours(left, cell_width, cell_x, width)
        if IS_BACKWARD:
            cell = tl.load(pooled + cell_x * channels, channel < channels).to(tl.float32)
        else:
            cell = tl.zeros((CHANNELS,), tl.float32)
        for row in tl.static_range(4):
            y, y_weight = _tap(down, row)
            for column in tl.static_range(4):
                x, x_weight = _tap(across, column)
                pixel, weight = maps + (y * width + x) * channels + channel, y_weight * x_weight
                counts = channel < tl.where(weight > 0, channels, 0)
                if IS_BACKWARD:
                    tl.atomic_add(pixel, weight * cell, counts, sem="relaxed")
                else:
                    cell += weight * tl.load(pixel, counts, other=0)
        if not IS_BACKWARD:
            tl.store(pooled + cell_x * channels, cell, channel < channels)


def _launch(
    pooled: torch.Tensor,
    pyramid: Sequence[torch.Tensor],
    shape: torch.Size,
    regions: torch.Tensor,
    levels: torch.Tensor,
    is_backward: bool,
) -> None:
    count, grid, _, channels = pooled.shape
    if count:
        arguments = pooled, *pyramid, regions, levels, *shape[2:], channels
        _align[(count * grid, blocks(channels, _CHANNELS))](
            *arguments, grid, is_backward, _CHANNELS, num_warps=2 if is_backward else 1
        )


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, requests: Sequence[Any], *pyramid: torch.Tensor) -> Any:
        ctx.requests, ctx.shapes = requests, [maps.shape for maps in pyramid]
        rows, outputs = [*map(as_rows, pyramid)], []
        for regions, levels, grid in requests:
            pooled = rows[0].new_empty(len(regions), grid, grid, rows[0].shape[1])
            _launch(pooled, rows, pyramid[0].shape, regions, levels, is_backward=False)
            outputs.append(pooled.permute(0, 3, 1, 2))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        shapes, sizes = ctx.shapes, [shape.numel() for shape in ctx.shapes]
        # Many regions add into one pixel, which 16 bits would round each time.
        sums = gradients[0].new_zeros(sum(sizes), dtype=torch.float32)
        for (regions, levels, _), gradient in zip(ctx.requests, gradients, strict=True):
            pooled = gradient.permute(0, 2, 3, 1).contiguous()
            _launch(pooled, sums.split(sizes), shapes[0], regions, levels, is_backward=True)
        parts = zip(sums.to(gradients[0].dtype).split(sizes), shapes, strict=True)
        return None, *(
            part.view(images, height, width, channels).permute(0, 3, 1, 2)
            for part, (images, channels, height, width) in parts
        )


def pool_all(
    context: KernelContext, pyramid: list[torch.Tensor], requests: Sequence[Any]
) -> list[torch.Tensor]:
    """Pool each request (regions, their levels, a grid) from four levels that halve in size."""
    return list(_Pool.apply(requests, *pyramid))
