"""The training samples in their global order, which every rank works out alike without talking."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from megatron_lite.config import Config
from megatron_lite.data import blend
from megatron_lite.data.batch import Ids
from megatron_lite.data.pretrain.cyclic import CyclicOrder, CyclicSampler
from megatron_lite.data.pretrain.data_state import DataState, SourceState, continue_state
from megatron_lite.data.pretrain.gpt_dataset import GPTDataset, num_epochs_for
from megatron_lite.data.pretrain.splits import BlendedSplit
from megatron_lite.errors import DataError


def blend_weights(split: BlendedSplit, seq_length: int) -> blend.Weights:
    """Megatron normalises twice, and the last bit of a weight decides ties."""
    sizes = [part.samples_per_epoch(seq_length) for part in split.datasets]
    return blend.normalize_weights(
        blend.normalize_weights(split.weights or sizes if len(sizes) > 1 else [1])
    )


def plan_requests(
    split: BlendedSplit, request: int, seq_length: int, surplus: float
) -> tuple[list[int], int]:
    """What Megatron asks of each part for `request` samples, and the length of its dataset."""
    if split.weights:
        targets = [math.ceil(request * weight) for weight in blend.normalize_weights(split.weights)]
        return [math.ceil(target * (1 + surplus)) for target in targets], sum(targets)
    if len(split.datasets) > 1:
        total = sum(part.samples_per_epoch(seq_length) for part in split.datasets)
        return [1] * len(split.datasets), min(request, total)
    tokens = split.datasets[0].tokens
    return [request], (num_epochs_for(request, tokens, seq_length) * tokens - 1) // seq_length


class TrainingStream:
    """Starts after `consumed` samples of a run of `total`, and never ends."""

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
        if saved:
            state = continue_state(DataState.from_json(saved), _plan(split, config, remaining))
        else:
            state = _plan(split, config, total)
        self._state = state
        active = state.sources[: len(split.datasets)]
        self._weights = np.array([source.weight for source in active])
        self._cursors = np.array([source.cursor for source in active])
        self._walked = np.array([source.walked for source in active])
        self._sources = [
            GPTDataset(part, state.seq_length, source.request, state.seed)
            for part, source in zip(split.datasets, active, strict=True)
        ]
        self._sampler = state.cyclic and CyclicSampler(state.cyclic)
        if state.cyclic:
            _check_fills_a_round(state.cyclic)
            self._dataset = self._walk(state.cyclic.length)
            return
        if not saved:
            self._advance(blend.samples_per_dataset(self._weights, consumed))
        for source, cursor, weight in zip(self._sources, self._cursors, self._weights, strict=True):
            source.prepare(int(cursor), int(cursor) + math.ceil(weight * remaining))

    def take(self, size: int, rows: Sequence[int]) -> list[Ids]:
        """Move on by a global batch of `size` samples, and read only these rows of it."""
        if self._sampler:
            sources, numbers = self._dataset
            rows = [self._sampler.sample_at(self._consumed + row) for row in rows]
        else:
            sources, numbers = self._walk(size)
            self._advance(np.bincount(sources, minlength=len(self._sources)))
        self._consumed += size
        return [self._sources[sources[i]].read(int(numbers[i]), self._vocab_size) for i in rows]

    def state(self) -> dict[str, Any]:
        state = self._state.to_json()
        counts = zip(state["sources"], self._cursors.tolist(), self._walked.tolist(), strict=False)
        for source, cursor, walked in counts:
            source.update(cursor=cursor, walked=walked)
        return state

    def _walk(self, length: int) -> tuple[blend.Counts, blend.Counts]:
        sources = blend.build_dataset_index(self._weights, self._walked, length)
        return sources, blend.build_dataset_sample_index(sources, self._cursors)

    def _advance(self, counts: blend.Counts) -> None:
        self._cursors += counts
        self._walked += counts


def _plan(split: BlendedSplit, config: Config, request: int) -> DataState:
    """The state of a run that starts now."""
    training, data = config.training, config.data
    for part in split.datasets:
        by_size = split.weights is None and len(split.datasets) > 1
        if part.tokens == 0 or (by_size and not part.samples_per_epoch(training.seq_length)):
            raise DataError(
                f"{split.flag} leaves {part.tokens} tokens of {part.dataset.name} for training, "
                f"too few for --seq-length {training.seq_length}; give it more, or leave it out."
            )
    requests, length = plan_requests(
        split, request, training.seq_length, data.mid_level_dataset_surplus
    )
    weights = blend_weights(split, training.seq_length).tolist()
    sources = tuple(
        SourceState(
            p.dataset.name, p.dataset.fingerprint, p.sequences.start, len(p.sequences), r, w
        )
        for p, r, w in zip(split.datasets, requests, weights, strict=True)
    )
    state = DataState(training.seq_length, training.seed, sources)
    if data.dataloader_type == "single":
        return state
    order = CyclicOrder(length, training.micro_batch_size, config.layout.dp, data.data_sharding)
    return replace(state, cyclic=order)


def _check_fills_a_round(order: CyclicOrder) -> None:
    if order.epoch_length == 0:
        raise DataError(
            f"--dataloader-type cyclic needs a microbatch of {order.micro_batch_size} for each of "
            f"{order.data_parallel_size} data-parallel ranks, and the training data has only "
            f"{order.length} samples; give more data, or use --dataloader-type single."
        )
