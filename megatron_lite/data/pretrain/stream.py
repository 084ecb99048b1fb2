"""The global order of training samples, which every rank computes alike without communicating."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from megatron_lite.config import Config
from megatron_lite.data.batch import Ids
from megatron_lite.data.blend import BlendSampler, Weights, normalize_weights
from megatron_lite.data.pretrain.cyclic import CyclicOrder, CyclicSampler
from megatron_lite.data.pretrain.data_state import DatasetState, DataState, resume_state
from megatron_lite.data.pretrain.gpt_dataset import GPTDataset, num_epochs_for
from megatron_lite.data.pretrain.splits import BlendedSplit, reading
from megatron_lite.errors import DataError


def blend_weights(split: BlendedSplit, seq_length: int) -> Weights:
    """The blend's weights. Normalised twice as in Megatron, since the last bit breaks ties."""
    sizes = [dataset.samples_per_epoch(seq_length) for dataset in split.datasets]
    return normalize_weights(normalize_weights(split.weights or sizes if len(sizes) > 1 else [1]))


def plan_dataset_sizes(
    split: BlendedSplit, num_samples: int, seq_length: int, surplus: float
) -> tuple[list[int], int]:
    """The samples that Megatron requests of each dataset, and the length of its blend."""
    if split.weights:
        targets = [math.ceil(num_samples * weight) for weight in normalize_weights(split.weights)]
        return [math.ceil(target * (1 + surplus)) for target in targets], sum(targets)
    if len(split.datasets) > 1:
        total = sum(dataset.samples_per_epoch(seq_length) for dataset in split.datasets)
        return [1] * len(split.datasets), min(num_samples, total)
    tokens = split.datasets[0].tokens
    epochs = num_epochs_for(num_samples, tokens, seq_length)
    return [num_samples], (epochs * tokens - 1) // seq_length


class TrainingStream:
    """Megatron's BlendedDataset as an endless stream, from sample `consumed` of `total` on."""

    def __init__(
        self,
        split: BlendedSplit,
        config: Config,
        total: int,
        consumed: int,
        saved: dict[str, Any] | None,
    ) -> None:
        self._vocab_size, self._consumed = config.model.vocab_size, consumed
        remaining = max(1, total - consumed)
        state = _initial_state(split, config, remaining if saved else total)
        self._state = state = resume_state(DataState.from_json(saved), state) if saved else state
        active = state.sources[: len(split.datasets)]
        self._blend = BlendSampler(np.array([entry.weight for entry in active]))
        self._blend.cursors[:] = [entry.cursor for entry in active]
        self._blend.counts[:] = [entry.walked for entry in active]
        self._datasets = [
            GPTDataset(dataset, state.seq_length, entry.request, state.seed)
            for dataset, entry in zip(split.datasets, active, strict=True)
        ]
        self._cyclic = state.cyclic and CyclicSampler(state.cyclic)
        if state.cyclic:  # it permutes a fixed prefix of the blend, and moves no cursor
            _check_cyclic_length(state.cyclic)
            self._cyclic_indices = BlendSampler(self._blend.weights).take(state.cyclic.length)
            return
        if not saved:
            self._blend.seek(consumed)
        for j, cursor in enumerate(self._blend.cursors.tolist()):
            self._datasets[j].prepare(cursor, cursor + math.ceil(active[j].weight * remaining))

    def take(self, size: int, rows: Sequence[int]) -> list[Ids]:
        """Advance by a global batch of `size` samples, and read only the given rows of it."""
        if self._cyclic:
            index, samples = self._cyclic_indices
            rows = [self._cyclic.sample_at(self._consumed + row) for row in rows]
        else:
            index, samples = self._blend.take(size)
        self._consumed += size
        with reading(self._datasets[index[i]].split for i in rows):
            return [self._datasets[index[i]].read(int(samples[i]), self._vocab_size) for i in rows]

    def state(self) -> dict[str, Any]:
        state = self._state.to_json()
        for j, cursor in enumerate(self._blend.cursors.tolist()):
            state["sources"][j].update(cursor=cursor, walked=int(self._blend.counts[j]))
        return state


def _initial_state(split: BlendedSplit, config: Config, num_samples: int) -> DataState:
    """The `DataState` of a new run of `num_samples` samples."""
    training, data, seq_length = config.training, config.data, config.training.seq_length
    for dataset in split.datasets:
        by_size = split.weights is None and len(split.datasets) > 1
        if dataset.tokens == 0 or (by_size and not dataset.samples_per_epoch(seq_length)):
            raise DataError(
                f"{split.flag} leaves {dataset.tokens} tokens of {dataset.indexed.name} for "
                f"training, too few for --seq-length {seq_length}; give it more, or leave it out."
            )
    surplus = data.mid_level_dataset_surplus
    requests, length = plan_dataset_sizes(split, num_samples, seq_length, surplus)
    weights = blend_weights(split, seq_length).tolist()
    sources = []
    for dataset, request, weight in zip(split.datasets, requests, weights, strict=True):
        path, fingerprint = dataset.indexed.name, dataset.indexed.fingerprint
        first, count = dataset.sequences.start, len(dataset.sequences)
        sources.append(DatasetState(path, fingerprint, first, count, request, weight))
    state = DataState(seq_length, training.seed, tuple(sources))
    if data.dataloader_type == "single":
        return state
    order = CyclicOrder(length, training.micro_batch_size, config.layout.dp, data.data_sharding)
    return replace(state, cyclic=order)


def _check_cyclic_length(order: CyclicOrder) -> None:
    if order.epoch_length == 0:
        raise DataError(
            f"--dataloader-type cyclic needs a microbatch of {order.micro_batch_size} for each of "
            f"{order.data_parallel_size} data-parallel ranks, and the training data has only "
            f"{order.length} samples; give more data, or use --dataloader-type single."
        )
