"""Decides which samples a rank sees in which batch."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class SampleOrder:
    """One endless stream of permutations, dealt to the ranks a batch at a time.

    An epoch's last batch is filled from the next epoch, as the rules allow. So nothing is dropped
    or repeated, shapes are static, and a global batch is the same however it is split.
    """

    samples: int
    batch_size: int
    rank: int
    world_size: int
    seed: int

    def first_position(self, number: int) -> int:
        """Return where this rank's batch `number` begins in the stream."""
        return (number * self.world_size + self.rank) * self.batch_size

    def indices(self, number: int) -> Indices:
        """Return the samples of this rank's batch `number`."""
        return self.between(self.first_position(number), self.batch_size)

    def between(self, first: int, count: int) -> Indices:
        """Return the samples at `count` positions of the stream, from `first` on."""
        epochs, offsets = np.divmod(np.arange(first, first + count), self.samples)
        return np.concatenate(
            [self.epoch_order(int(epoch))[offsets[epochs == epoch]] for epoch in np.unique(epochs)]
        )

    def epoch_order(self, epoch: int) -> Indices:
        return permutation(self.samples, self.seed, epoch)

    def uniforms(self, number: int, per_sample: int) -> NDArray[np.float64]:
        """Draw random numbers for augmentation, tied to each sample's place in the stream."""
        bits = np.random.PCG64([self.seed, 1, 0])
        bits.advance(self.first_position(number) * per_sample)
        return np.random.Generator(bits).random((self.batch_size, per_sample))


@lru_cache(maxsize=2)
def permutation(samples: int, seed: int, epoch: int) -> Indices:
    return np.random.default_rng([seed, 2, epoch]).permutation(samples)


def evaluation_batches(samples: int, batch_size: int, rank: int, world_size: int) -> list[Indices]:
    """Split this rank's share of the samples into batches, without padding. It may be empty."""
    share = np.arange(rank, samples, world_size)
    return [share[start : start + batch_size] for start in range(0, len(share), batch_size)]
