"""Dropout masks from stock generators, which the closed division asks for.

Each element gets 16 random bits, and is kept if they reach a threshold. In the fused kernels they
come from Philox-4x32-10, whose counter is (column // 8, row, stream, 0), so that the backward pass
can draw any part of a mask again. On a CPU they come from NumPy's PCG64.
"""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import nn
from torch.nn import functional

_LEVELS = 2**16
_WORD = 2**32 - 1
_PHILOX_ROUNDS = 10
_PHILOX_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_PHILOX_KEY_STEPS = 0x9E3779B9, 0xBB67AE85


class Draw(NamedTuple):
    """The values that fix one dropout mask, in the order in which the kernels take them."""

    seed: torch.Tensor | None
    threshold: int
    scale: float

    @classmethod
    def of(cls, probability: float, device: torch.device) -> Self:
        """Draw a mask's seed from torch's generator, on the device to avoid a host sync."""
        if not probability:
            return cls(None, 0, 1.0)
        seed = torch.empty(1, dtype=torch.int64, device=device).random_()
        return cls(seed, round(probability * _LEVELS), 1 / (1 - probability))

    def mask(self, rows: int, columns: int, stream: int = 0) -> torch.Tensor:
        """Compute in PyTorch which elements a fused kernel keeps."""
        assert self.seed is not None
        row, eighth = torch.meshgrid(
            torch.arange(rows, device=self.seed.device),
            torch.arange(-(-columns // 8), device=self.seed.device),
            indexing="ij",
        )
        counter = eighth, row, torch.full_like(row, stream), torch.zeros_like(row)
        words = torch.stack(philox(self.seed, counter), dim=2)
        halves = [words % _LEVELS >= self.threshold, words // _LEVELS >= self.threshold]
        return torch.stack(halves, dim=3).flatten(1)[:, :columns]


def philox(seed: torch.Tensor, counter: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    """Compute Philox-4x32-10 (Salmon et al., 2011), with each 32-bit word held in an int64."""
    keys = [seed & _WORD, (seed >> 32) & _WORD]
    for _ in range(_PHILOX_ROUNDS):
        first, second = counter[0] * _PHILOX_MULTIPLIERS[0], counter[2] * _PHILOX_MULTIPLIERS[1]
        mixed = (second >> 32) ^ counter[1] ^ keys[0], (first >> 32) ^ counter[3] ^ keys[1]
        counter = tuple(word & _WORD for word in (mixed[0], second, mixed[1], first))
        keys = [key + step for key, step in zip(keys, _PHILOX_KEY_STEPS, strict=True)]
    return counter


def cpu_mask(like: torch.Tensor, probability: float) -> torch.Tensor:
    """Draw 0 for each dropped element and 1 for each kept one, in the type of `like`.

    torch's own draws take 7 to 18% of BERT's step. The seed comes from torch's generator, so
    checkpoints and `--seed` cover it.
    """
    generator = np.random.PCG64(int(torch.empty((), dtype=torch.int64).random_()))
    bits = generator.random_raw(-(-like.numel() // 4)).view(np.int16)[: like.numel()]
    threshold = min(round(probability * _LEVELS), _LEVELS - 1) - _LEVELS // 2
    return torch.ge(
        torch.from_numpy(bits).view(like.shape), threshold, out=like.new_empty(like.shape)
    )


def is_drawn_by_numpy(values: torch.Tensor, probability: float) -> bool:
    """Return whether `cpu_mask` is the way to drop `values`. Compiled code draws its own."""
    return bool(probability) and values.is_cpu and not torch.compiler.is_compiling()


class Dropout(nn.Dropout):
    """An `nn.Dropout` that is faster on a CPU, and the same elsewhere."""

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        if self.training and is_drawn_by_numpy(values, self.p):
            return values * cpu_mask(values, self.p).mul_(1 / (1 - self.p))
        return functional.dropout(values, self.p, self.training)


class DropoutAsFused(nn.Dropout):
    """A slow dropout for the self-check, which drops what a fused kernel with its seed would."""

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        draw = Draw.of(self.p if self.training else 0, values.device)
        if draw.seed is None:
            return values
        return values * draw.mask(*values.shape) * draw.scale
