"""Random batches that are awkward on purpose, for comparing one layout with another.

Samples differ in length, hold several segments, and have from none to all of their targets. A
global batch depends on the seed and the iteration alone, however it is then split over ranks.
"""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np

from megatron_lite.config import Config, TokenizerConfig
from megatron_lite.data.batch import NO_TARGET, MicroBatch, Sample, StepBatch
from megatron_lite.data.tokenizers import load_tokenizer
from megatron_lite.data.workload import Workload
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.recipes import dpo


def probe_recipe(config: Config, parallel: ParallelContext) -> Workload:
    training, dp = config.training, parallel.dp

    def own_microbatches(iteration: int) -> Sequence[MicroBatch]:
        samples, size = probe_samples(config, iteration), training.micro_batch_size
        starts = (first + dp.rank * size for first in range(0, len(samples), size * dp.size))
        return [MicroBatch.pack(samples[i : i + size], config.token_multiple) for i in starts]

    def batches(consumed: int, state: dict[str, Any] | None) -> Iterator[StepBatch]:
        size = training.global_batch_size
        for iteration in count(consumed // size + 1):
            yield StepBatch(own_microbatches(iteration), size, size * training.seq_length, {})

    tokenizer = load_tokenizer(TokenizerConfig("NullTokenizer", vocab_size=config.model.vocab_size))
    valid = {"valid": lambda: iter([own_microbatches(0)])}
    workload = Workload(config, tokenizer, batches, valid)
    return dpo.with_objective(workload) if _has_pairs(config) else workload


def probe_samples(config: Config, iteration: int) -> list[Sample]:
    """The global batch of an iteration. That of iteration 0 is the validation set."""
    random = np.random.default_rng([config.training.seed, iteration])
    samples = []
    if _has_pairs(config):
        return [_pair(config, random) for _ in range(config.training.global_batch_size)]
    for row in range(config.training.global_batch_size):
        length = int(random.integers(2, config.training.seq_length, endpoint=True))
        tokens, labels = random.integers(config.model.vocab_size, size=(2, length))
        labels[random.random(length) < (0.0, 1.0, 0.5, 0.2)[row % 4]] = NO_TARGET
        cut = int(random.integers(length))
        segments = (cut, length - cut) if cut else (length,)
        positions = np.concatenate([np.arange(n, dtype=np.int64) for n in segments])
        samples.append(Sample(tokens, labels, positions, segments))
    return samples


def _has_pairs(config: Config) -> bool:
    return config.recipe.sequences_per_sample == 2


def _pair(config: Config, random: np.random.Generator) -> Sample:
    """Two sides of unlike lengths, each with from one to all of its targets."""
    lengths = random.integers(1, config.training.seq_length, size=2, endpoint=True)
    positions = np.concatenate([np.arange(n, dtype=np.int64) for n in lengths])
    tokens, labels = random.integers(config.model.vocab_size, size=(2, len(positions)))
    labels[positions < np.repeat(random.integers(lengths), lengths)] = NO_TARGET
    return Sample(tokens, labels, positions, tuple(lengths.tolist()))
