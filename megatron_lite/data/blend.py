"""Megatron's walk through a weighted blend: each position goes to the source most behind its share.

The walk has no randomness, and its whole state is the number of samples each source has given.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Counts = NDArray[np.int64]
Weights = NDArray[np.float64]

_BLOCK = 2**18  # positions that are walked at a time, which bounds the memory


def normalize_weights(weights: Sequence[float] | Weights) -> Weights:
    values = np.asarray(weights, dtype=np.float64)
    return values / values.sum()


def build_dataset_index(weights: Weights, counts: Sequence[int] | Counts, length: int) -> Counts:
    """The source of each of the next `length` positions, after source j has given `counts[j]`.

    The weights are positive and normalised.
    """
    sources = np.zeros(length, dtype=np.int64)
    if len(weights) > 1:
        given = np.array(counts, dtype=np.int64)
        for start in range(0, length, _BLOCK):
            block = _walk_in_lanes(weights, given, min(_BLOCK, length - start))
            sources[start : start + len(block)] = block
            given += np.bincount(block, minlength=len(weights))
    return sources


def samples_per_dataset(weights: Weights, length: int) -> Counts:
    """How many samples each source has given after the first `length` positions."""
    counts = np.zeros(len(weights), dtype=np.int64)
    for start in range(0, length, _BLOCK):
        block = build_dataset_index(weights, counts, min(_BLOCK, length - start))
        counts += np.bincount(block, minlength=len(weights))
    return counts


def build_dataset_sample_index(sources: Counts, cursors: Sequence[int] | Counts) -> Counts:
    """For each position of a walk, which sample of its source it takes, counting from `cursors`."""
    taken = np.bincount(sources, minlength=len(cursors))
    shifts = np.asarray(cursors, dtype=np.int64) - (np.cumsum(taken) - taken)
    numbers = np.empty_like(sources)
    numbers[np.argsort(sources, kind="stable")] = np.arange(len(sources)) + np.repeat(shifts, taken)
    return numbers


def _walk_in_lanes(weights: Weights, counts: Counts, length: int) -> Counts:
    """The exact walk, without a turn of a Python loop for each position.

    The stretch is cut into lanes that are walked side by side, each from a guess at its counts. A
    lane that did not start where the one before it ended is walked again from there. The first
    lane is right, so all are in the end; and soon, since walks from nearby counts merge.
    """
    steps = min(length, max(32, math.isqrt(length)))
    positions = counts.sum() + np.arange(0, length, steps)
    starts = _fair_counts(weights, positions)
    starts[0] = counts
    ends = np.empty_like(starts)
    sources = np.empty((len(positions), steps), dtype=np.int64)
    lanes = np.arange(len(positions))
    while len(lanes):
        given, rows = starts[lanes], np.arange(len(lanes))
        clock = np.maximum(positions[lanes] + np.arange(steps)[:, None], 1).astype(np.float64)
        for step in range(steps):
            chosen = (weights * clock[step, :, None] - given).argmax(axis=1)
            given[rows, chosen] += 1
            sources[lanes, step] = chosen
        ends[lanes] = given
        lanes = 1 + np.flatnonzero((starts[1:] != ends[:-1]).any(axis=1))
        starts[lanes] = ends[lanes - 1]
    return sources.ravel()[:length]


def _fair_counts(weights: Weights, positions: Counts) -> Weights:
    """For each position, whole numbers that add up to it and are nearest to the weights' shares."""
    remainders, counts = np.modf(weights * positions[:, None])
    ranking = np.argsort(np.argsort(-remainders, axis=1), axis=1)
    fair: Weights = counts + (ranking < (positions - counts.sum(axis=1))[:, None])
    return fair
