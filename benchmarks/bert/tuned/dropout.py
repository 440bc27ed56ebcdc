"""Dropout masks inside a kernel, from Triton's own Philox generator.

`trainmark.kernels.dropout` defines the masks, and computes the same ones in PyTorch.
"""

import triton
import triton.language as tl

from trainmark.kernels.fused.tiles import Pointer, Value


@triton.jit
def are_kept(
    seed: Pointer, threshold: Value, stream: Value, row: Value, first: Value, COLUMNS: tl.constexpr
) -> Value:
    """Return the mask of rows `row` and of `COLUMNS` columns from `first`, which 8 divides."""
    zeros = tl.zeros((row.shape[0], COLUMNS // 8), tl.int32)
    eighth = zeros + first // 8 + tl.arange(0, COLUMNS // 8)[None, :]
    a, b, c, d = tl.philox(tl.load(seed), eighth, zeros + row.to(tl.int32), zeros + stream, zeros)
    words = tl.interleave(tl.interleave(a, c), tl.interleave(b, d))
    low, high = (words & 0xFFFF).to(tl.int32), (words >> 16).to(tl.int32)
    return tl.interleave(low >= threshold, high >= threshold)
