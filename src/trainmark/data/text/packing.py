"""Lays sequences end to end, so that the encoder computes nothing for padding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from trainmark.data.prefetch import to_device

Ints = NDArray[Any]
# Portable attention pads a group of sequences to its longest. A GPU prefers fewer, larger groups.
_SHORTEST_SHARE = {"cpu": 0.85, "cuda": 0.6}


class Group(NamedTuple):
    """Sequences of similar length, which share one call of attention."""

    sequences: int
    length: int
    is_padded: bool


@dataclass(frozen=True)
class HostBatch:
    """A packed batch on the host, in one array, so that it is one copy to the device."""

    values: NDArray[np.int32]
    sizes: dict[str, int]
    groups: tuple[Group, ...]

    def on_device(self, values: torch.Tensor) -> "Batch":
        parts = values.split(list(self.sizes.values()))
        return Batch(dict(zip(self.sizes, parts, strict=True)), self.groups)


@dataclass(frozen=True)
class Batch:
    """A packed batch on the device: its tensors by name, and its groups."""

    tensors: dict[str, torch.Tensor]
    groups: tuple[Group, ...]

    def __getitem__(self, name: str) -> torch.Tensor:
        return self.tensors[name]

    # Every layer needs these two, so they are made once.

    @cached_property
    def starts_in_32_bits(self) -> torch.Tensor:
        return self["starts"].int()

    @cached_property
    def real_keys(self) -> list[torch.Tensor | None]:
        """Each group's attention mask, or None where it has no padding."""
        lengths = self["lengths"].split([group.sequences for group in self.groups])
        return [
            torch.arange(group.length, device=real.device) < real.view(-1, 1, 1, 1)
            if group.is_padded
            else None
            for group, real in zip(self.groups, lengths, strict=True)
        ]


def longest_first(lengths: Sequence[int] | Ints) -> Ints:
    """Return the indices that sort sequences from the longest to the shortest."""
    return np.argsort(-np.asarray(lengths, dtype=np.int64), kind="stable")


def balanced_share(lengths: Sequence[int] | Ints, rank: int, world_size: int) -> Ints:
    """Return this rank's share of a global micro-batch.

    Sequences are dealt back and forth by length, which gives equal counts and near-equal tokens.
    """
    rounds = longest_first(lengths).reshape(-1, world_size)
    seats = np.where(np.arange(len(rounds)) % 2, world_size - 1 - rank, rank)
    share: Ints = rounds[np.arange(len(rounds)), seats]
    return share


def pack(
    tokens: Sequence[Ints], segments: Sequence[Ints], device_type: str, extras: Mapping[str, Ints]
) -> HostBatch:
    """Pack sequences, which must come longest first, into one batch."""
    lengths = np.array([len(sequence) for sequence in tokens])
    starts = np.concatenate([[0], np.cumsum(lengths)])
    groups = _groups(lengths, _SHORTEST_SHARE[device_type])
    widths = np.repeat([group.length for group in groups], [group.sequences for group in groups])
    padded_starts = np.concatenate([[0], np.cumsum(widths)])
    positions = np.arange(starts[-1]) - np.repeat(starts[:-1], lengths)
    unpad = positions + np.repeat(padded_starts[:-1], lengths)
    pad = np.zeros(padded_starts[-1], np.int64)
    pad[unpad] = np.arange(starts[-1])
    arrays = {
        "tokens": np.concatenate(tokens),
        "segments": np.concatenate(segments),
        "positions": positions,
        "lengths": lengths,
        "starts": starts,
        "pad": pad,
        "unpad": unpad,
        **extras,
    }
    values = np.concatenate(list(arrays.values()), dtype=np.int32, casting="unsafe")
    return HostBatch(values, {name: len(array) for name, array in arrays.items()}, groups)


def _groups(lengths: Ints, shortest_share: float) -> tuple[Group, ...]:
    groups, first = [], 0
    while first < len(lengths):
        longest = int(lengths[first])
        count = int((lengths[first:] >= longest * shortest_share).sum())
        groups.append(Group(count, longest, bool(lengths[first + count - 1] < longest)))
        first += count
    return tuple(groups)


def sizes_around(batch_size: int) -> tuple[int, int]:
    """Return batch sizes with unusually few and many tokens, which compiled code may tell apart."""
    return max(1, batch_size // 2), batch_size + batch_size // 4


def place(batch: HostBatch, device: torch.device) -> Batch:
    """Copy a packed batch to the device."""
    return batch.on_device(to_device(batch.values, device).long())
