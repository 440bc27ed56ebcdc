"""LAMB for all of a group's tensors in two passes over memory, where torch's kernels take five."""

import torch
import triton
import triton.language as tl

from trainmark.kernels.fused.tiles import Pointer, Value, blocks, upload
from trainmark.kernels.operator import KernelContext

_CHUNK, _BLOCK = 1 << 15, 2048
_COLUMNS = tl.constexpr(6)


@triton.jit
def _address(table: Pointer, column: tl.constexpr, ALIGNED: tl.constexpr = False) -> Pointer:
    address = tl.load(table + tl.program_id(1) * _COLUMNS + column).to(tl.pointer_type(tl.float32))
    if ALIGNED:
        # Without this hint and the one on the size, each load takes 4 bytes instead of 16.
        address = tl.multiple_of(address, 16)
    return address


@triton.jit
def _update(
    table: Pointer,
    parts: Pointer,
    squares: Pointer,
    found_inf: Pointer,
    learning_rate: Value,
    weight_decay: Value,
    beta_1: Value,
    beta_2: Value,
    epsilon: Value,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Advance the moments and sum squares into `parts`; or, given the sums, take the step."""
    size, first = tl.load(table + tl.program_id(1) * _COLUMNS + 5), tl.program_id(0) * CHUNK
    if first >= size:
        return
    if found_inf is not None:  # noqa: SIM102, since only the outer test is settled when compiling
        if tl.load(found_inf) != 0:
            return
    weights, gradients = _address(table, 0, ALIGNED), _address(table, 1)
    means, mean_squares = _address(table, 2, ALIGNED), _address(table, 3, ALIGNED)
    if ALIGNED:
        size = tl.multiple_of(size, 4)
    step = tl.load(_address(table, 4))
    mean_factor = 1 / (1 - tl.exp(step * tl.log(beta_1)))
    square_factor = 1 / (1 - tl.exp(step * tl.log(beta_2)))
    if squares is not None:
        weight_square = tl.load(squares + 2 * tl.program_id(1))
        update_square = tl.load(squares + 2 * tl.program_id(1) + 1)
        has_norms = (weight_square > 0) & (update_square > 0)
        learning_rate *= tl.where(has_norms, tl.sqrt(weight_square / update_square), 1)
    weight_squares = tl.zeros((BLOCK,), tl.float32)
    update_squares = tl.zeros((BLOCK,), tl.float32)
    for done in range(0, tl.minimum(CHUNK, size - first).to(tl.int32), BLOCK):
        place = first + done + tl.arange(0, BLOCK)
        inside = place < size
        weight = tl.load(weights + place, inside, other=0)
        mean = tl.load(means + place, inside, other=0)
        mean_square = tl.load(mean_squares + place, inside, other=0)
        if squares is None:
            gradient = tl.load(gradients + place, inside, other=0)
            mean = beta_1 * mean + (1 - beta_1) * gradient
            mean_square = beta_2 * mean_square + (1 - beta_2) * gradient * gradient
            tl.store(means + place, mean, inside)
            tl.store(mean_squares + place, mean_square, inside)
        update = mean * mean_factor / (tl.sqrt(mean_square * square_factor) + epsilon)
        update = tl.where(inside, update + weight_decay * weight, 0)
        if squares is None:
            weight_squares += weight * weight
            update_squares += update * update
        else:
            tl.store(weights + place, weight - learning_rate * update, inside)
    if squares is None:
        parts += 2 * tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        tl.store(parts, tl.sum(weight_squares))
        tl.store(parts + tl.num_programs(0), tl.sum(update_squares))


def lamb_step(
    context: KernelContext,
    tensors: list[list[torch.Tensor]],
    found_inf: torch.Tensor | None,
    settings: tuple[float, ...],
) -> None:
    """Take one step of LAMB. A weight's gradient and moments must have its memory layout."""
    weights, steps = tensors[0], tensors[-1]
    torch._foreach_add_(steps, 1)
    if found_inf is not None:
        torch._foreach_sub_(steps, [found_inf] * len(steps))
    rows = []
    for of_one_weight in zip(*tensors, strict=True):
        addresses = [tensor.data_ptr() for tensor in of_one_weight]
        rows.append([*addresses, of_one_weight[0].numel()])
    table = upload(rows, context.device)
    chunks = blocks(max(weight.numel() for weight in weights), _CHUNK)
    parts = weights[0].new_zeros(len(weights), 2, chunks)
    # Gradients are left out: under DistributedDataParallel they lie anywhere in its buckets.
    is_aligned = all(
        size % 4 == 0 and weight % 16 == mean % 16 == mean_square % 16 == 0
        for weight, _, mean, mean_square, _, size in rows
    )
    launch = _update[(chunks, len(weights))]
    rest = found_inf, *map(float, settings), _CHUNK, _BLOCK, is_aligned
    launch(table, parts, None, *rest, num_warps=8)
    launch(table, None, parts.sum(dim=2), *rest, num_warps=8)
