"""Made-up sequences, as long and as densely masked as MLPerf's."""

import numpy as np

from trainmark.benchmarks.bert.shards import Sample

# Fitted to the official set's mean of 254 tokens in 512, with many sequences at the full length.
_FULL_SHARE, _SKEW = 0.235, 1.95


def synthetic_lengths(count: int, max_length: int, random: np.random.Generator) -> list[int]:
    """One from each quantile, so that even a small batch has about the mean length."""
    quantiles = (np.arange(count) + random.random(count)) / count
    shares = np.minimum(1, quantiles / (1 - _FULL_SHARE)) ** _SKEW
    lengths: list[int] = (5 + shares * (max_length - 5)).round().astype(int).tolist()
    return lengths


def synthetic_sample(
    length: int, vocab_size: int, max_predictions: int, random: np.random.Generator
) -> Sample:
    masks = min(max_predictions, max(1, round(0.15 * length)))
    return Sample(
        tokens=random.integers(1, vocab_size, length),
        segments=(np.arange(length) >= random.integers(2, length)).astype(np.int8),
        masked_positions=np.sort(random.choice(length - 1, masks, replace=False)) + 1,
        masked_labels=random.integers(1, vocab_size, masks),
        next_label=int(random.integers(2)),
    )
