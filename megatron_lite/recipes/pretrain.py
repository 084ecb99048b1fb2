"""Pretraining: this rank's batches from Megatron's GPT datasets, in Megatron's order."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from megatron_lite.config import Config
from megatron_lite.data.batch import MicroBatch, Sample, StepBatch
from megatron_lite.data.pretrain.eval_dataset import EvalDataset, build_eval_datasets
from megatron_lite.data.pretrain.samples import Masking, rows_for_rank
from megatron_lite.data.pretrain.splits import BlendedSplit, SplitName, open_splits
from megatron_lite.data.pretrain.stream import TrainingStream
from megatron_lite.data.tokenizers import Tokenizer, load_tokenizer
from megatron_lite.data.workload import EvalSet, Workload
from megatron_lite.errors import ConfigError
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.schedules.batch_size import batch_size_at

Take = Callable[[int, int, list[int]], tuple[list[Sample], dict[str, Any]]]
"""From the samples consumed, a global batch's size and some of its rows: those, and the state."""


def build_workload(
    config: Config, parallel: ParallelContext, has_user_sets: bool = False
) -> Workload:
    notes: list[str] = []
    has_user_data = config.extensions.train_data is not None
    has_user_sets |= has_user_data and any((config.data.split or ())[1:])
    # Building an index can outlast the timeout of a collective, and can fail on one host alone.
    with parallel.barrier.sync_errors():
        tokenizer = load_tokenizer(config.tokenizer)
        config = config.with_vocabulary(tokenizer.vocab_size)
        splits = open_splits(config.data, tokenizer, notes.append)
        scored = [name for name in splits if name != "train" and config.evaluation.enabled]
        _check_has_work(config, "train" in splits or has_user_data, bool(scored) or has_user_sets)
        sets: dict[SplitName, dict[str, EvalDataset]] = {
            name: build_eval_datasets(name, splits[name], config) for name in scored
        }

    loader = PretrainLoader(config, parallel, tokenizer)
    notes += [_describe_split(name, split, config) for name, split in splits.items()]
    if config.evaluation.enabled and not ("valid" in splits or has_user_sets):
        notes.append("no validation set: no data is held out for one")

    def eval_sets(name: SplitName) -> dict[str, EvalSet]:
        return {key: loader.eval_set(rows) for key, rows in sets.get(name, {}).items()}

    batches = partial(loader.batches, splits.get("train"))
    return Workload(config, tokenizer, batches, eval_sets("valid"), eval_sets("test"), notes)


class PretrainLoader:
    """Reads this rank's rows of each global batch, and no others."""

    def __init__(self, config: Config, parallel: ParallelContext, tokenizer: Tokenizer) -> None:
        self._config, self._dp = config, parallel.dp
        # Megatron's RoPE ignores the position ids.
        learned = config.model.position_embedding_type == "learned_absolute"
        self.masking = Masking(
            tokenizer.eod,
            tokenizer.pad,
            eod_mask_loss=config.data.eod_mask_loss,
            reset_positions=config.data.reset_position_ids and learned,
            reset_attention=config.data.reset_attention_mask,
        )

    def batches(
        self, split: BlendedSplit | None, consumed: int, state: dict[str, Any] | None
    ) -> Iterator[StepBatch]:
        training = self._config.training
        if split is None:  # only under --skip-train
            return iter(())
        total = training.train_samples or (training.train_iters or 0) * training.global_batch_size
        stream = TrainingStream(split, self._config, total, consumed, state)

        def take(_: int, size: int, rows: list[int]) -> tuple[list[Sample], dict[str, Any]]:
            return list(map(self.masking.sample, stream.take(size, rows))), stream.state()

        return self.steps(consumed, take)

    def eval_set(self, rows: EvalDataset) -> EvalSet:
        return partial(self.rounds, len(rows), lambda row: self.masking.sample(rows.read(row)))

    def rounds(self, count: int, read: Callable[[int], Sample]) -> Iterator[Sequence[MicroBatch]]:
        evaluation = self._config.evaluation
        for start in range(0, count, evaluation.global_batch_size):
            batch = range(start, min(count, start + evaluation.global_batch_size))
            local = self._local_rows(batch, evaluation.micro_batch_size)
            most = math.ceil(len(batch) / (evaluation.micro_batch_size * self._dp.size))
            local += [range(0)] * (most - len(local))  # filler
            yield [self._pack([read(row) for row in part]) for part in local]

    def steps(self, consumed: int, take: Take) -> Iterator[StepBatch]:
        training = self._config.training
        while True:
            size = batch_size_at(training, consumed)
            local = self._local_rows(range(size), training.micro_batch_size)
            samples, state = take(consumed, size, [row for part in local for row in part])
            remaining = iter(samples)
            microbatches = [self._pack([next(remaining) for _ in part]) for part in local]
            consumed += size
            yield StepBatch(microbatches, size, size * training.seq_length, state)

    def _local_rows(self, rows: range, micro_batch_size: int) -> list[range]:
        return rows_for_rank(rows, micro_batch_size, self._dp.rank, self._dp.size)

    def _pack(self, samples: Sequence[Sample]) -> MicroBatch:
        return MicroBatch.pack(samples, self._config.token_multiple)


def _check_has_work(config: Config, can_train: bool, can_score: bool) -> None:
    if config.training.skip_train and not can_score:
        raise ConfigError(
            "--skip-train leaves nothing to do, as nothing is to be scored; hold data out with "
            "--split or --valid-data-path, and leave out --eval-iters 0."
        )
    if not config.training.skip_train and not can_train:
        raise ConfigError(
            "there is no training data; give --data-path with a --split whose first share is not "
            "0, or --train-data-path, or --mock-data."
        )


def _describe_split(name: SplitName, split: BlendedSplit, config: Config) -> str:
    parts = split.datasets
    tokens = sum(part.tokens for part in parts)
    samples = sum(part.samples_per_epoch(config.training.seq_length) for part in parts)
    where = parts[0].indexed.name if len(parts) == 1 else f"{len(parts)} datasets"
    return f"{name} data: {tokens:,} tokens, {samples:,} samples an epoch, from {where}"
