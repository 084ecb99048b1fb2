"""Validation and test sets: one epoch of each dataset, the same samples at every evaluation."""

from collections.abc import Sequence

import numpy as np

from megatron_lite.config import Config
from megatron_lite.data.batch import Ids
from megatron_lite.data.blend import Counts, Weights, normalize_weights, samples_per_dataset
from megatron_lite.data.pretrain.gpt_dataset import GPTDataset
from megatron_lite.data.pretrain.splits import BlendedSplit, SplitName, reading
from megatron_lite.data.pretrain.stream import blend_weights
from megatron_lite.errors import DataError


class EvalDataset:
    """The samples of one validation or test set, capped by --eval-iters."""

    def __init__(self, name: SplitName, split: BlendedSplit, config: Config) -> None:
        seq_length, evaluation = config.training.seq_length, config.evaluation
        sizes = [dataset.samples_per_epoch(seq_length) for dataset in split.datasets]
        if not any(sizes):
            paths = ", ".join(dataset.indexed.name for dataset in split.datasets)
            raise DataError(
                f"the {name} set is empty: {split.flag} gives it "
                f"{max(d.tokens for d in split.datasets)} tokens of {paths}, and one sample takes "
                f"{seq_length + 1}. Give it more data or none at all, or turn evaluation off with "
                "--eval-iters 0."
            )
        cap = evaluation.steps * evaluation.global_batch_size or sum(sizes)
        counts = capped_counts(blend_weights(split, seq_length), sizes, cap)
        self._datasets = [
            GPTDataset(dataset, seq_length, 1, config.training.seed)
            for dataset, count in zip(split.datasets, counts, strict=True)
            if count
        ]
        self._starts = np.cumsum([0, *counts[counts > 0]])
        self._vocab_size = config.model.vocab_size

    def __len__(self) -> int:
        return int(self._starts[-1])

    def read(self, sample: int) -> Ids:
        j = int(self._starts.searchsorted(sample, side="right")) - 1
        with reading([self._datasets[j].split]):
            return self._datasets[j].read(sample - int(self._starts[j]), self._vocab_size)


def build_eval_datasets(
    name: SplitName, split: BlendedSplit, config: Config
) -> dict[str, EvalDataset]:
    """One set named after the split, or one for each NAME given to its datasets."""
    if not split.names:
        return {name: EvalDataset(name, split, config)}
    sets = {}
    for set_name in dict.fromkeys(split.names):
        datasets = tuple(d for j, d in enumerate(split.datasets) if split.names[j] == set_name)
        sets[set_name] = EvalDataset(name, BlendedSplit(datasets, None, None, split.flag), config)
    return sets


def capped_counts(weights: Weights, sizes: Sequence[int], cap: int) -> Counts:
    """How many samples each dataset supplies to a set of at most `cap` samples.

    The counts follow the blend's weights. When a dataset runs out, the others make up for it.
    """
    available = np.array(sizes, dtype=np.int64)
    if cap >= available.sum():
        return available
    counts = np.minimum(samples_per_dataset(weights, cap), available)
    while missing := cap - int(counts.sum()):
        has_more = counts < available
        counts[has_more] += samples_per_dataset(normalize_weights(weights[has_more]), missing)
        counts = np.minimum(counts, available)
    return counts
