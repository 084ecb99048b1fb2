"""The pairs in a microbatch, and the table of their reference scores.

A pair is a sample of two segments. A side's *score* is the summed log-probability of its targets.
"""

import hashlib
from collections.abc import Iterable
from itertools import pairwise

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from megatron_lite.data.batch import NO_TARGET, MicroBatch
from megatron_lite.errors import DataError

ScoredPair = tuple[int, tuple[float, float]]  # a key, and the scores of the two sides


def side_edges(batch: MicroBatch) -> NDArray[np.int64]:
    """Where each side starts, and where the last one ends."""
    return np.cumsum([0, *batch.segments[: 2 * batch.work.samples]])


def targets_per_side(batch: MicroBatch) -> NDArray[np.int64]:
    """As [pairs, 2]."""
    before = np.concatenate([[0], np.cumsum(batch.labels != NO_TARGET)])
    return np.diff(before[side_edges(batch)]).reshape(-1, 2)


def pair_keys(batch: MicroBatch) -> list[int]:
    """A hash of each pair's tokens and labels. Checkpoints store these, so it must never change."""
    keys = []
    for start, end in pairwise(side_edges(batch)[::2].tolist()):
        rows = [values[start:end] for values in (batch.tokens, batch.labels, batch.positions)]
        digest = hashlib.blake2b(np.array(rows, "<i4").tobytes(), digest_size=8).digest()
        keys.append(int.from_bytes(digest, "little", signed=True))
    return keys


class ReferenceScores:
    """The scores of pairs under a run's starting weights.

    A pair is found by its contents, so neither its file, its place nor the layout matters.
    """

    def __init__(self) -> None:
        self._by_key: dict[int, tuple[float, float]] = {}

    def __len__(self) -> int:
        return len(self._by_key)

    def __contains__(self, key: int) -> bool:
        return key in self._by_key

    def missing(self, batch: MicroBatch) -> list[int]:
        """The keys of those of its pairs that have no scores."""
        return [key for key in pair_keys(batch) if key not in self._by_key]

    def of(self, batch: MicroBatch) -> NDArray[np.float64]:
        """As [pairs, 2]."""
        try:
            return np.array([self._by_key[key] for key in pair_keys(batch)]).reshape(-1, 2)
        except KeyError:
            raise DataError(
                "a pair was not in the data at start-up, and so has no reference scores; run the "
                "command again, and leave its data as it is while it runs."
            ) from None

    def add(self, scored: Iterable[ScoredPair]) -> None:
        """A pair that has scores keeps them."""
        for key, scores in scored:
            self._by_key.setdefault(key, scores)

    def to_bytes(self) -> bytes:
        """A safetensors file."""
        keys = np.fromiter(self._by_key, np.int64, len(self))
        scores = np.array(list(self._by_key.values()), np.float64).reshape(-1, 2)
        return safetensors.numpy.save({"keys": keys, "scores": scores})

    def add_bytes(self, content: bytes) -> None:
        stored = safetensors.numpy.load(content)
        self.add(zip(stored["keys"].tolist(), map(tuple, stored["scores"].tolist()), strict=True))
