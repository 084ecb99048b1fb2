"""Megatron's BlendedDataset order: each position goes to the dataset furthest behind its weight.

The order is not random, and depends only on how many samples each dataset has supplied so far. So
it is computed a batch at a time, where Megatron builds it for the whole run.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Counts = NDArray[np.int64]
Weights = NDArray[np.float64]

_BLOCK_POSITIONS = 2**18  # computed at a time, to bound memory


def normalize_weights(weights: Sequence[float] | Weights) -> Weights:
    values = np.asarray(weights, dtype=np.float64)
    return values / values.sum()


def build_dataset_index(weights: Weights, counts: Counts, length: int) -> Counts:
    """Megatron's `dataset_index`: the dataset of each of the next `length` positions.

    Dataset j has supplied `counts[j]` samples so far. The weights are positive and sum to 1.
    """
    dataset_index = np.zeros(length, dtype=np.int64)
    if len(weights) > 1:
        taken = counts.copy()
        for start in range(0, length, _BLOCK_POSITIONS):
            block = _build_in_lanes(weights, taken, min(_BLOCK_POSITIONS, length - start))
            dataset_index[start : start + len(block)] = block
            taken += np.bincount(block, minlength=len(weights))
    return dataset_index


def samples_per_dataset(weights: Weights, length: int) -> Counts:
    """How many samples each dataset supplies to the first `length` positions of the blend."""
    counts = np.zeros(len(weights), dtype=np.int64)
    for start in range(0, length, _BLOCK_POSITIONS):
        block = build_dataset_index(weights, counts, min(_BLOCK_POSITIONS, length - start))
        counts += np.bincount(block, minlength=len(weights))
    return counts


class BlendSampler:
    """A position in a blend, which hands out the samples that follow it."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.cursors = np.zeros(len(weights), dtype=np.int64)  # samples taken from each dataset
        self.counts = self.cursors.copy()  # those taken since the weights last changed

    def seek(self, position: int) -> None:
        self.cursors[:] = self.counts[:] = samples_per_dataset(self.weights, position)

    def take(self, length: int) -> tuple[Counts, Counts]:
        """Advance, and return Megatron's `dataset_index` and `dataset_sample_index`."""
        dataset_index = build_dataset_index(self.weights, self.counts, length)
        taken = np.bincount(dataset_index, minlength=len(self.weights))
        shifts = np.repeat(self.cursors - (np.cumsum(taken) - taken), taken)
        sample_index = np.empty_like(dataset_index)
        sample_index[np.argsort(dataset_index, kind="stable")] = np.arange(length) + shifts
        self.cursors += taken
        self.counts += taken
        return dataset_index, sample_index


def _build_in_lanes(weights: Weights, counts: Counts, length: int) -> Counts:
    """Megatron's sequential loop, vectorized, with exactly the same result.

    The positions are cut into lanes that advance together, each from an estimate of its starting
    counts. A lane is redone if it did not start where the previous one ended. The first lane is
    exact, so all are in the end, and few rounds are needed because nearby counts converge.
    """
    steps = min(length, max(32, math.isqrt(length)))
    positions = counts.sum() + np.arange(0, length, steps)
    starts = _estimate_counts(weights, positions)
    starts[0] = counts
    ends = np.empty_like(starts)
    dataset_index = np.empty((len(positions), steps), dtype=np.int64)
    lanes = np.arange(len(positions))
    while len(lanes):
        taken, rows = starts[lanes], np.arange(len(lanes))
        totals = np.maximum(positions[lanes] + np.arange(steps)[:, None], 1).astype(np.float64)
        for step in range(steps):
            chosen = (weights * totals[step, :, None] - taken).argmax(axis=1)
            taken[rows, chosen] += 1
            dataset_index[lanes, step] = chosen
        ends[lanes] = taken
        lanes = 1 + np.flatnonzero((starts[1:] != ends[:-1]).any(axis=1))
        starts[lanes] = ends[lanes - 1]
    return dataset_index.ravel()[:length]


def _estimate_counts(weights: Weights, positions: Counts) -> Weights:
    """For each position, the integer counts that sum to it and are closest to the weights."""
    remainders, counts = np.modf(weights * positions[:, None])
    ranking = np.argsort(np.argsort(-remainders, axis=1), axis=1)
    estimate: Weights = counts + (ranking < (positions - counts.sum(axis=1))[:, None])
    return estimate
