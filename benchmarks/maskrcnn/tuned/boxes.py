"""Non-maximum suppression and anchor matching for a whole batch, without a host sync.

A box's width is x2 - x1 + 1.
"""

import torch
import triton
import triton.language as tl

from trainmark import KernelContext
from trainmark.kernels.fused.tiles import Pointer, Value, blocks, upload

_WORD = tl.constexpr(32)
_PAIRED_ROWS, _ANCHORS = 128, 1024


@triton.jit
def _load_boxes(boxes: Pointer, number: Value, inside: Value) -> Value:
    """Load boxes, with the far corner moved just outside each."""
    return (
        tl.load(boxes + 4 * number, inside, other=0),
        tl.load(boxes + 4 * number + 1, inside, other=0),
        tl.load(boxes + 4 * number + 2, inside, other=0) + 1,
        tl.load(boxes + 4 * number + 3, inside, other=0) + 1,
    )


@triton.jit
def _iou(one: Value, other: Value) -> Value:
    width = tl.maximum(tl.minimum(one[2], other[2]) - tl.maximum(one[0], other[0]), 0)
    height = tl.maximum(tl.minimum(one[3], other[3]) - tl.maximum(one[1], other[1]), 0)
    one_area = (one[2] - one[0]) * (one[3] - one[1])
    other_area = (other[2] - other[0]) * (other[3] - other[1])
    shared = width * height
    return tl.div_rn(shared, one_area + other_area - shared)


@triton.jit(do_not_specialize=["count"])
def _find_conflicts(
    conflicts: Pointer,
    boxes: Pointer,
    threshold: Value,
    count: Value,
    WORDS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Set, for each box, a bit for each later box of its group that overlaps it too much."""
    group, word = tl.program_id(2).to(tl.int64), tl.program_id(0)
    if (word + 1) * _WORD <= tl.program_id(1) * ROWS:
        return
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    bit = tl.arange(0, _WORD)[None, :]
    column = word * _WORD + bit
    boxes += group * count * 4
    overlap = _iou(_load_boxes(boxes, row, row < count), _load_boxes(boxes, column, column < count))
    bits = tl.where((overlap > threshold) & (column > row), 1 << bit, 0)
    packed = tl.sum(bits, 1, keep_dims=True)
    tl.store(conflicts + (group * count + row) * WORDS + word, packed, row < count)


@triton.jit(do_not_specialize=["count"])
def _sweep(kept: Pointer, conflicts: Pointer, count: Value, WORDS: tl.constexpr) -> None:
    """Go through one group in order, a word's worth of boxes at a time."""
    group, word, bit = tl.program_id(0).to(tl.int64), tl.arange(0, WORDS), tl.arange(0, _WORD)
    conflicts += group * count * WORDS
    removed = tl.zeros((WORDS,), tl.int32)
    for current in range(0, tl.cdiv(count, _WORD)):
        removed_here = tl.sum(tl.where(word == current, removed, 0))
        for place in tl.static_range(_WORD):
            row = current * _WORD + place
            is_kept = (removed_here >> place) & 1 == 0
            within = tl.load(conflicts + row * WORDS + current, row < count, other=0)
            later = tl.load(conflicts + row * WORDS + word, row < count, other=0)
            removed_here |= tl.where(is_kept, within, 0)
            removed |= tl.where(is_kept, later, 0)
        number = current * _WORD + bit
        tl.store(kept + group * count + number, (removed_here >> bit) & 1 == 0, number < count)


def survivors(context: KernelContext, boxes: torch.Tensor, threshold: float) -> torch.Tensor:
    images, levels, count, _ = boxes.shape
    used_words = blocks(count, _WORD.value)
    words = max(_WORD.value, 1 << (used_words - 1).bit_length())
    conflicts = boxes.new_zeros(images * levels, count, words, dtype=torch.int32)
    kept = boxes.new_empty(images, levels, count, dtype=torch.bool)
    grid = used_words, blocks(count, _PAIRED_ROWS), images * levels
    _find_conflicts[grid](conflicts, boxes.contiguous(), threshold, count, words, _PAIRED_ROWS)
    _sweep[(images * levels,)](kept, conflicts, count, words, num_warps=1)
    return kept


@triton.jit(do_not_specialize=["count", "most"])
def _compare(
    best: Pointer,
    nearest: Pointer,
    is_best: Pointer,
    highest: Pointer,
    anchors: Pointer,
    truths: Pointer,
    truth_counts: Pointer,
    count: Value,
    most: Value,
    KNOWS_HIGHEST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Find each true box's highest overlap; or, once that is known, the anchors that reach it."""
    image, number = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = number < count
    anchor = _load_boxes(anchors, number, inside)
    best_overlap, nearest_truth = tl.full((BLOCK,), -1, tl.float32), tl.zeros((BLOCK,), tl.int32)
    is_highest = tl.zeros((BLOCK,), tl.int1)
    for truth in range(0, tl.load(truth_counts + image).to(tl.int32)):
        place = image * most + truth
        overlap = _iou(_load_boxes(truths, place, truth < most), anchor)
        if KNOWS_HIGHEST:
            nearest_truth = tl.where(overlap > best_overlap, truth, nearest_truth)
            best_overlap = tl.maximum(overlap, best_overlap)
            is_highest |= overlap == tl.load(highest + place)
        else:
            tl.atomic_max(highest + place, tl.max(tl.where(inside, overlap, 0)), sem="relaxed")
    if KNOWS_HIGHEST:
        tl.store(best + image * count + number, best_overlap, inside)
        tl.store(nearest + image * count + number, nearest_truth, inside)
        tl.store(is_best + image * count + number, is_highest, inside)


def compare_anchors(
    context: KernelContext, anchors: torch.Tensor, truths: torch.Tensor, counts: list[int]
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    (images, most, _), count = truths.shape, len(anchors)
    best = anchors.new_empty(images, count)
    nearest, is_best = (torch.empty_like(best, dtype=kind) for kind in (torch.long, torch.bool))
    on_device = upload(counts, context.device)
    highest = anchors.new_zeros(images, most)
    outputs = best, nearest, is_best, highest
    inputs = anchors, truths.contiguous(), on_device, count, most
    for knows_highest in (False, True):
        # Ties decide which anchors are positive, so both passes must round exactly as torch does.
        _compare[(blocks(count, _ANCHORS), images)](
            *outputs, *inputs, knows_highest, _ANCHORS, enable_fp_fusion=False
        )
    return best, nearest, is_best
