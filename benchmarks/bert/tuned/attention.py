"""Flash attention with dropout, over sequences that lie end to end.

Queries, keys and values, and their gradients, stay side by side as one matmul made them:
tokens x 3 x heads x width. Each program takes one block of one head of one sequence.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from trainmark.benchmarks.bert.tuned.dropout import are_kept
from trainmark.kernels.dropout import Draw
from trainmark.kernels.fused.tiles import Pointer, Tile, Value, blocks

_FORWARD = Tile(64, 64)
_QUERIES = Tile(64, 64)
_KEYS = Tile(64, 64)
_LOG2_E = tl.constexpr(1.4426950408889634)


class Sequences(NamedTuple):
    """The packed sequences of a batch."""

    #: Where each begins, and where the last ends.
    starts: torch.Tensor
    longest: int
    heads: int


@triton.jit
def _span(starts: Pointer) -> Value:
    first = tl.load(starts + tl.program_id(2))
    return first.to(tl.int64), (tl.load(starts + tl.program_id(2) + 1) - first).to(tl.int32)


@triton.jit
def _load(
    base: Pointer,
    token: Value,
    length: Value,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    MAY_OVERHANG: tl.constexpr = True,
) -> Value:
    place = token[:, None] * STRIDE + tl.arange(0, WIDTH)[None, :]
    if MAY_OVERHANG:
        return tl.load(base + place, (token < length)[:, None], other=0)
    else:  # noqa: RET505, since Triton would compile both returns
        return tl.load(base + place)


@triton.jit
def _stretch(length: Value, COLUMNS: tl.constexpr, IS_TAIL: tl.constexpr) -> Value:
    """Return the range of a sequence's whole tiles, which need no mask, or of its tail."""
    whole = length // COLUMNS * COLUMNS
    if IS_TAIL:
        return whole, length
    else:  # noqa: RET505
        return 0, whole


@triton.jit
def _store(
    base: Pointer,
    values: Value,
    token: Value,
    length: Value,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    place = token[:, None] * STRIDE + tl.arange(0, WIDTH)[None, :]
    tl.store(base + place, values, (token < length)[:, None])


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["starts"])
def _attend(
    out: Pointer,
    log_sums: Pointer,
    projected: Pointer,
    starts: Pointer,
    seed: Pointer,
    threshold: Value,
    kept_scale: Value,
    tokens: Value,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    first, length = _span(starts)
    if tl.program_id(0) * ROWS >= length:
        return
    head, row = tl.program_id(1), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    projected += first * 3 * HIDDEN + head * WIDTH
    query = _load(projected, row, length, 3 * HIDDEN, WIDTH)
    highest = tl.full((ROWS,), -float("inf"), tl.float32)
    weight_sum = tl.zeros((ROWS,), tl.float32)
    total = tl.zeros((ROWS, WIDTH), tl.float32)
    for IS_TAIL in tl.static_range(2):
        begin, end = _stretch(length, COLUMNS, IS_TAIL)
        for done in tl.range(begin, end, COLUMNS, num_stages=1 if IS_TAIL else None):
            column = done + tl.arange(0, COLUMNS)
            key = _load(projected + HIDDEN, column, length, 3 * HIDDEN, WIDTH, IS_TAIL)
            value = _load(projected + 2 * HIDDEN, column, length, 3 * HIDDEN, WIDTH, IS_TAIL)
            scores = tl.dot(query, key.T) * (_LOG2_E * WIDTH**-0.5)
            if IS_TAIL:
                scores += tl.where(column < length, 0, -float("inf"))[None, :]
            new_highest = tl.maximum(highest, tl.max(scores, 1))
            weights = tl.exp2(scores - new_highest[:, None])
            fading = tl.exp2(highest - new_highest)
            highest = new_highest
            weight_sum = weight_sum * fading + tl.sum(weights, 1)
            if seed is not None:
                kept = are_kept(seed, threshold, head, first + row[:, None], done, COLUMNS)
                weights = tl.where(kept, weights, 0)
            total = tl.dot(weights.to(value.dtype), value, total * fading[:, None])
    total *= (kept_scale / weight_sum)[:, None]
    _store(out + first * HIDDEN + head * WIDTH, total, row, length, HIDDEN, WIDTH)
    tl.store(log_sums + head * tokens + first + row, highest + tl.log2(weight_sum), row < length)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["starts"])
def _back_to_queries(
    out: Pointer,
    deltas: Pointer,
    contexts: Pointer,
    gradients: Pointer,
    log_sums: Pointer,
    projected: Pointer,
    starts: Pointer,
    seed: Pointer,
    threshold: Value,
    kept_scale: Value,
    tokens: Value,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Compute the queries' gradients, and in `deltas` a softmax term for `_back_to_keys`."""
    first, length = _span(starts)
    if tl.program_id(0) * ROWS >= length:
        return
    head, row = tl.program_id(1), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    narrow, wide = first * HIDDEN + head * WIDTH, first * 3 * HIDDEN + head * WIDTH
    query = _load(projected + wide, row, length, 3 * HIDDEN, WIDTH)
    gradient = _load(gradients + narrow, row, length, HIDDEN, WIDTH)
    context = _load(contexts + narrow, row, length, HIDDEN, WIDTH)
    delta = tl.sum(gradient.to(tl.float32) * context.to(tl.float32), 1) / kept_scale
    tl.store(deltas + head * tokens + first + row, delta, row < length)
    log_sum = tl.load(log_sums + head * tokens + first + row, row < length, other=0)
    projected += wide
    total = tl.zeros((ROWS, WIDTH), tl.float32)
    for IS_TAIL in tl.static_range(2):
        begin, end = _stretch(length, COLUMNS, IS_TAIL)
        for done in tl.range(begin, end, COLUMNS, num_stages=1 if IS_TAIL else None):
            column = done + tl.arange(0, COLUMNS)
            key = _load(projected + HIDDEN, column, length, 3 * HIDDEN, WIDTH, IS_TAIL)
            value = _load(projected + 2 * HIDDEN, column, length, 3 * HIDDEN, WIDTH, IS_TAIL)
            weights = tl.exp2(tl.dot(query, key.T) * (_LOG2_E * WIDTH**-0.5) - log_sum[:, None])
            if IS_TAIL:
                weights = tl.where((column < length)[None, :], weights, 0)
            pulls = tl.dot(gradient, value.T)
            if seed is not None:
                kept = are_kept(seed, threshold, head, first + row[:, None], done, COLUMNS)
                pulls = tl.where(kept, pulls, 0)
            total = tl.dot((weights * (pulls - delta[:, None])).to(key.dtype), key, total)
    _store(out + wide, total * (kept_scale * WIDTH**-0.5), row, length, 3 * HIDDEN, WIDTH)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["starts"])
def _back_to_keys(
    out: Pointer,
    deltas: Pointer,
    gradients: Pointer,
    log_sums: Pointer,
    projected: Pointer,
    starts: Pointer,
    seed: Pointer,
    threshold: Value,
    kept_scale: Value,
    tokens: Value,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Compute the gradients of keys and values. Here rows are keys, and columns are queries."""
    first, length = _span(starts)
    if tl.program_id(0) * ROWS >= length:
        return
    head, row = tl.program_id(1), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    narrow, wide = first * HIDDEN + head * WIDTH, first * 3 * HIDDEN + head * WIDTH
    key = _load(projected + wide + HIDDEN, row, length, 3 * HIDDEN, WIDTH)
    value = _load(projected + wide + 2 * HIDDEN, row, length, 3 * HIDDEN, WIDTH)
    log_sums += head * tokens + first
    deltas += head * tokens + first
    key_total = tl.zeros((ROWS, WIDTH), tl.float32)
    value_total = tl.zeros((ROWS, WIDTH), tl.float32)
    for IS_TAIL in tl.static_range(2):
        begin, end = _stretch(length, COLUMNS, IS_TAIL)
        for done in tl.range(begin, end, COLUMNS, num_stages=1 if IS_TAIL else None):
            column = done + tl.arange(0, COLUMNS)
            query = _load(projected + wide, column, length, 3 * HIDDEN, WIDTH, IS_TAIL)
            gradient = _load(gradients + narrow, column, length, HIDDEN, WIDTH, IS_TAIL)
            log_sum = tl.load(log_sums + column, column < length, other=float("inf"))
            delta = tl.load(deltas + column, column < length, other=0)
            weights = tl.exp2(tl.dot(key, query.T) * (_LOG2_E * WIDTH**-0.5) - log_sum[None, :])
            kept = weights
            if seed is not None:
                queries, first_key = first + column[:, None], tl.program_id(0) * ROWS
                is_kept = are_kept(seed, threshold, head, queries, first_key, ROWS)
                kept = tl.where(is_kept.T, weights, 0)
            value_total = tl.dot(kept.to(value.dtype), gradient, value_total)
            score_gradients = kept * tl.dot(value, gradient.T) - weights * delta[None, :]
            key_total = tl.dot(score_gradients.to(key.dtype), query, key_total)
    key_total *= kept_scale * WIDTH**-0.5
    _store(out + wide + HIDDEN, key_total, row, length, 3 * HIDDEN, WIDTH)
    _store(out + wide + 2 * HIDDEN, value_total * kept_scale, row, length, 3 * HIDDEN, WIDTH)


def attend(
    projected: torch.Tensor, sequences: Sequences, dropout: Draw
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the attended values, and each softmax's log-sum-exp."""
    tokens, hidden = len(projected), projected.shape[1] // 3
    contexts = projected.new_empty(tokens, hidden)
    log_sums = projected.new_empty(sequences.heads, tokens, dtype=torch.float32)
    sizes = (tokens, hidden, hidden // sequences.heads)
    _attend[_grid(sequences, _FORWARD)](
        contexts, log_sums, projected, sequences.starts, *dropout, *sizes, **_FORWARD.launch
    )
    return contexts, log_sums


def attend_backward(
    gradients: torch.Tensor,
    contexts: torch.Tensor,
    log_sums: torch.Tensor,
    projected: torch.Tensor,
    sequences: Sequences,
    dropout: Draw,
) -> torch.Tensor:
    tokens, hidden = contexts.shape
    out, deltas = torch.empty_like(projected), torch.empty_like(log_sums)
    inputs = (gradients, log_sums, projected, sequences.starts, *dropout)
    sizes = (tokens, hidden, hidden // sequences.heads)
    _back_to_queries[_grid(sequences, _QUERIES)](
        out, deltas, contexts, *inputs, *sizes, **_QUERIES.launch
    )
    _back_to_keys[_grid(sequences, _KEYS)](out, deltas, *inputs, *sizes, **_KEYS.launch)
    return out


def _grid(sequences: Sequences, tile: Tile) -> tuple[int, int, int]:
    return blocks(sequences.longest, tile.rows), sequences.heads, len(sequences.starts) - 1
