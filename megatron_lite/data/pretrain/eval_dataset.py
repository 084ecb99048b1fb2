"""Validation and test sets: one epoch of each dataset, and the same rows at every evaluation."""

from collections.abc import Sequence

import numpy as np

from megatron_lite.config import Config
from megatron_lite.data import blend
from megatron_lite.data.batch import Ids
from megatron_lite.data.pretrain.gpt_dataset import GPTDataset
from megatron_lite.data.pretrain.splits import BlendedSplit, SplitName
from megatron_lite.data.pretrain.stream import blend_weights
from megatron_lite.errors import DataError


class EvalDataset:
    def __init__(self, name: SplitName, split: BlendedSplit, config: Config) -> None:
        seq_length, evaluation = config.training.seq_length, config.evaluation
        sizes = [part.samples_per_epoch(seq_length) for part in split.datasets]
        if not any(sizes):
            paths = ", ".join(part.dataset.name for part in split.datasets)
            raise DataError(
                f"the {name} set is empty: {split.flag} gives it "
                f"{max(part.tokens for part in split.datasets)} tokens of {paths}, and one sample "
                f"takes {seq_length + 1}. Give it more data or none at all, or turn evaluation off "
                "with --eval-iters 0."
            )
        cap = evaluation.steps * evaluation.global_batch_size or sum(sizes)
        counts = capped_counts(blend_weights(split, seq_length), sizes, cap)
        self._sources = [
            GPTDataset(part, seq_length, 1, config.training.seed)
            for part, count in zip(split.datasets, counts, strict=True)
            if count
        ]
        self._starts = np.cumsum([0, *counts[counts > 0]])
        self._vocab_size = config.model.vocab_size

    def __len__(self) -> int:
        return int(self._starts[-1])

    def read(self, row: int) -> Ids:
        j = int(self._starts.searchsorted(row, side="right")) - 1
        return self._sources[j].read(row - int(self._starts[j]), self._vocab_size)


def build_eval_datasets(
    name: SplitName, split: BlendedSplit, config: Config
) -> dict[str, EvalDataset]:
    """One set called after the split, or one for each name that its datasets were given."""
    if not split.names:
        return {name: EvalDataset(name, split, config)}
    sets = {}
    for own in dict.fromkeys(split.names):
        parts = tuple(
            p for p, other in zip(split.datasets, split.names, strict=True) if other == own
        )
        sets[own] = EvalDataset(name, BlendedSplit(parts, None, None, split.flag), config)
    return sets


def capped_counts(weights: blend.Weights, sizes: Sequence[int], cap: int) -> blend.Counts:
    """How many samples of each source a set of at most `cap` holds.

    They go by the blend's walk. A source that runs out leaves its turns to the others.
    """
    available = np.array(sizes, dtype=np.int64)
    if cap >= available.sum():
        return available
    counts = np.minimum(blend.samples_per_dataset(weights, cap), available)
    while missing := cap - int(counts.sum()):
        left = counts < available
        counts[left] += blend.samples_per_dataset(blend.normalize_weights(weights[left]), missing)
        counts = np.minimum(counts, available)
    return counts
