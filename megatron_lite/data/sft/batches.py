"""One data-parallel rank's microbatches, for training and for sets of known length."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from megatron_lite.config import Config
from megatron_lite.data.batch import MicroBatch, StepBatch
from megatron_lite.data.packing import conversation_flops, plan_step
from megatron_lite.data.sft.dataset import SFTDataset
from megatron_lite.data.sft.order import SampleRef, TrainingOrder
from megatron_lite.schedules.batch_size import batch_size_at


@dataclass(frozen=True)
class BatchPacker:
    config: Config
    rank: int  # in the data-parallel group
    dp: int

    def training(self, order: TrainingOrder, consumed: int) -> Iterator[StepBatch]:
        training = self.config.training
        while True:
            size = batch_size_at(training, consumed)
            microbatches, targets = self._pack(order.take(size), training.micro_batch_size)
            yield StepBatch(microbatches, size, targets, order.state(), order.epoch)
            consumed += size

    def evaluation(self, files: Sequence[SFTDataset]) -> Iterator[list[MicroBatch]]:
        """An `EvalSet` pass. All ranks compute the same plan, so it needs no communication."""
        settings = self.config.evaluation
        counts = scored_counts([len(file) for file in files], eval_sample_limit(self.config))
        starts = np.cumsum([0, *counts])
        per_round = max(settings.global_batch_size, self.dp * self.config.layout.pp)
        for start in range(0, starts[-1], per_round):
            numbers = np.arange(start, min(start + per_round, starts[-1]))
            owners = np.searchsorted(starts, numbers, side="right") - 1
            refs = [(files[f], n - starts[f]) for f, n in zip(owners, numbers, strict=True)]
            yield self._pack(refs, settings.micro_batch_size)[0]

    def _pack(
        self, refs: Sequence[SampleRef], micro_batch_size: int
    ) -> tuple[list[MicroBatch], int]:
        """This rank's microbatches, and the global target count. Reads only this rank's tokens."""
        config = self.config
        _, _, lengths, targets = zip(*(file.index[n].item() for file, n in refs), strict=True)
        costs = conversation_flops(config.model, lengths, targets)
        capacity = micro_batch_size * config.sample_length
        groups = plan_step(lengths, costs, capacity, self.rank, self.dp, config.layout.pp)
        samples = ([refs[i][0][refs[i][1]] for i in group] for group in groups)
        return [MicroBatch.pack(group, config.token_multiple) for group in samples], sum(targets)


def eval_sample_limit(config: Config) -> int | None:
    """The most conversations that an evaluation scores of one set."""
    return config.evaluation.steps * config.evaluation.global_batch_size or None


def scored_counts(sizes: Sequence[int], cap: int | None) -> list[int]:
    """How many conversations to score from each file: all, or `cap` split in proportion to size."""
    total = sum(sizes)
    if cap is None or cap >= total:
        return list(sizes)
    edges = [int(end) * cap // total for end in np.cumsum([0, *sizes])]
    return [int(count) for count in np.diff(edges)]
