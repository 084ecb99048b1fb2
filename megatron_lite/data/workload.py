"""What a recipe hands to the training loop."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from megatron_lite.config import Config
from megatron_lite.data.batch import MicroBatch, StepBatch
from megatron_lite.data.objective import MEAN_CROSS_ENTROPY, Objective
from megatron_lite.data.pairs import ReferenceScores
from megatron_lite.data.tokenizers import Tokenizer

TrainBatches = Callable[[int, dict[str, Any] | None], Iterator[StepBatch]]
"""This rank's batches, from a count of consumed samples and the `data_state` saved with it.

The call itself refuses a state that the data no longer fits. The loop prefetches the iterator.
"""

EvalSet = Callable[[], Iterator[Sequence[MicroBatch]]]
"""One pass over this data-parallel rank's share of a set, in rounds that fill the pipeline.

Over all ranks each sample appears once. Every rank yields the same number of rounds, and the same
number of microbatches in each, so a forward pass may hold collectives across data-parallel ranks.
A rank that is short of samples yields `MicroBatch.pack([])`, which counts as no work.
"""


@dataclass(frozen=True)
class Reference:
    """For an objective that needs its pairs' scores under the run's starting weights."""

    scores: ReferenceScores  # filled before the first step
    # Like `TrainBatches`, but each step's microbatches, and only while they can hold new pairs.
    training_rounds: Callable[[int, dict[str, Any] | None], Iterator[Sequence[MicroBatch]]]


@dataclass(frozen=True)
class Workload:
    config: Config  # with the vocabulary and the length of the run filled in
    tokenizer: Tokenizer
    batches: TrainBatches
    valid: Mapping[str, EvalSet] = field(default_factory=dict)
    test: Mapping[str, EvalSet] = field(default_factory=dict)
    notes: Sequence[str] = ()  # printed once at start-up
    objective: Objective = MEAN_CROSS_ENTROPY
    reference: Reference | None = None
