"""Masks on their way in (to small canvases) and out (to COCO's run-length encoding)."""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import numpy as np
import torch
from hotcoco import mask as coco_mask
from numpy.typing import NDArray
from torch.nn import functional

from trainmark.errors import InputError

Side = Annotated[int, msgspec.Meta(gt=0, le=2**16)]
# Each character holds five bits of a number, and a bit that says whether more follow.
_FIRST_CHARACTER, _BITS, _MORE, _SIGN = ord("0"), 5, 0x20, 0x10
_LONGEST_NUMBER = 7
# A positive region is at least half as wide as its instance, so each of its cells gets two pixels.
CANVAS_SIDE = 128
#: The mask, and the box that it covers; that box is empty if there is no mask.
Canvas = tuple[NDArray[np.uint8], NDArray[Any]]


class RunLengths(msgspec.Struct, gc=False):
    """A mask in COCO's run-length encoding (RLE), with its counts as numbers or compressed."""

    size: tuple[Side, Side]
    counts: str | list[Annotated[int, msgspec.Meta(ge=0, lt=2**32)]]


def compressed(mask: RunLengths) -> dict[str, Any]:
    """Return the mask as COCO writes it in results, with its counts compressed to text."""
    encoded = {"size": list(mask.size), "counts": mask.counts}
    if not isinstance(mask.counts, str):
        encoded["counts"] = coco_mask.frPyObjects(encoded, *mask.size)["counts"].decode()
    return encoded


def checked(mask: RunLengths, size: tuple[int, int], where: str) -> RunLengths:
    """Return the mask if it covers an image of this height and width, or else refuse it.

    A damaged one would score 0 without a word.
    """
    counts = mask.counts
    # Python's str() of the bytes that pycocotools returns. No true mask holds a quote.
    if isinstance(counts, str) and counts.startswith("b'") and counts.endswith("'"):
        counts = counts[2:-1].replace("\\\\", "\\")
    runs = _expanded(counts) if isinstance(counts, str) else np.array(counts, dtype=np.int64)
    if runs is None:
        raise InputError(
            f"{where} has damaged run lengths. Encode the mask again, and save its counts with "
            ".decode()."
        )
    if mask.size != size or runs.sum() != size[0] * size[1]:
        raise InputError(
            f"{where} has a mask that does not cover its image of {size[0]} x {size[1]} "
            "pixels. Encode it at the image's size."
        )
    return RunLengths(mask.size, counts)


def _expanded(text: str) -> NDArray[np.int64] | None:
    """Decode compressed counts, or return None if they are damaged."""
    codes = np.frombuffer(text.encode(errors="replace"), np.uint8).astype(np.int64)
    codes -= _FIRST_CHARACTER
    if not len(codes) or codes.min() < 0 or codes.max() >= 2 * _MORE or codes[-1] & _MORE:
        return None
    ends = np.flatnonzero(codes < _MORE)
    lengths = np.diff(ends, prepend=-1)
    if lengths.max() > _LONGEST_NUMBER:
        return None
    starts = ends + 1 - lengths
    shifts = _BITS * (np.arange(len(codes)) - np.repeat(starts, lengths))
    runs = np.add.reduceat(codes % _MORE << shifts, starts)
    runs -= np.where(codes[ends] & _SIGN, 1 << _BITS * lengths, 0)
    # From the fourth on, each is stored as its difference from the last of its colour.
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return None if runs.min() < 0 else runs


def empty_canvas() -> Canvas:
    return np.zeros((CANVAS_SIDE, CANVAS_SIDE), np.uint8), np.zeros(4)


def draw_polygons(polygons: Sequence[NDArray[Any]]) -> Canvas:
    """Draw polygons, each an array of points x (x, y), on a canvas that just holds them."""
    if not polygons:
        return empty_canvas()
    points = np.concatenate(polygons)
    low, high = points.min(axis=0), points.max(axis=0)
    scale = CANVAS_SIDE / np.maximum(high - low, 1e-3)
    scaled = [((polygon - low) * scale).ravel().tolist() for polygon in polygons]
    merged = coco_mask.merge(coco_mask.frPyObjects(scaled, CANVAS_SIDE, CANVAS_SIDE))
    return coco_mask.decode(merged), np.concatenate([low, high])


def draw_run_lengths(mask: RunLengths) -> Canvas:
    """Sample a run-length mask on a canvas that just holds it."""
    pixels = coco_mask.decode(compressed(mask))
    rows, columns = np.flatnonzero(pixels.any(axis=1)), np.flatnonzero(pixels.any(axis=0))
    if not len(rows):
        return empty_canvas()
    frame = np.array([columns[0], rows[0], columns[-1] + 1, rows[-1] + 1])
    centres = (np.arange(CANVAS_SIDE)[:, None] + 0.5) / CANVAS_SIDE
    xs, ys = (frame[:2] + centres * (frame[2:] - frame[:2])).astype(int).T
    return pixels[ys][:, xs], frame


def paste(
    probabilities: torch.Tensor, box: Sequence[float], height: int, width: int
) -> dict[str, Any]:
    """Stretch a predicted mask over its box, as the reference does, and encode it.

    The runs are found inside the box, without making an image of the full size.
    """
    # A border of zeros keeps the mask from being cut off square at the box.
    padded = functional.pad(probabilities, (1, 1, 1, 1))
    corners = np.array(box).reshape(2, 2)
    reach = (corners[1] - corners[0]) / 2 * len(padded) / len(probabilities)
    centre = corners.mean(axis=0)
    left, top = (centre - reach).astype(int).tolist()
    right, bottom = (centre + reach).astype(int).tolist()
    size = max(1, bottom - top + 1), max(1, right - left + 1)
    resized = functional.interpolate(padded[None, None], size, mode="bilinear")[0, 0]
    stretched = resized.numpy() > 0.5
    visible = stretched[max(0, -top) : max(0, height - top), max(0, -left) : max(0, width - left)]
    return encode_part(visible, max(0, top), max(0, left), height, width)


def encode_part(
    part: NDArray[np.bool_], top: int, left: int, height: int, width: int
) -> dict[str, Any]:
    """Encode the mask of a whole image that is empty but for `part`, at `top` and `left`."""
    columns, rows = np.nonzero(np.diff(part.T, axis=1, prepend=False, append=False))
    edges, repeats = np.unique((left + columns) * height + top + rows, return_counts=True)
    # A run that ends at the foot of one column and resumes at the head of the next is one run.
    edges = edges[(repeats == 1) & (edges < height * width)]
    counts = np.diff(edges, prepend=0, append=height * width)
    return compressed(RunLengths((height, width), counts.tolist()))
