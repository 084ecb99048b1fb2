"""The one kind of batch: a stream of tokens cut into segments, with positions and labels.

Everything that steers a kernel is worked out here on the host, so that a step never has to read
from the device to learn a shape.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from megatron_lite.state import TokenCounts

Ids = NDArray[np.int64]

NO_TARGET = -100


@dataclass(frozen=True)
class Sample:
    """One row of training data. `labels[i]` is the token that follows `tokens[i]`."""

    tokens: Ids
    labels: Ids
    positions: Ids
    segments: tuple[int, ...]  # lengths; attention stays within a segment

    @classmethod
    def whole(cls, tokens: Ids, labels: Ids) -> Self:
        """A sample that is a single segment."""
        return cls(tokens, labels, np.arange(len(tokens), dtype=np.int64), (len(tokens),))


@dataclass(frozen=True)
class MicroBatch:
    """Samples laid end to end. Padding is a last segment with no targets, and is not in `work`."""

    tokens: Ids
    labels: Ids
    positions: Ids
    segments: tuple[int, ...]
    work: TokenCounts
    sample_lengths: tuple[int, ...]

    @classmethod
    def pack(cls, samples: Sequence[Sample], multiple: int = 1) -> Self:
        """Join samples and pad to a multiple. No samples at all give a filler."""
        segments = [length for sample in samples for length in sample.segments]
        length = sum(segments)
        padding = -length % multiple if length else multiple
        zeros = np.zeros(padding, dtype=np.int64)
        labels = np.concatenate([*(sample.labels for sample in samples), zeros + NO_TARGET])
        targets = int(np.count_nonzero(labels != NO_TARGET))
        return cls(
            tokens=np.concatenate([*(sample.tokens for sample in samples), zeros]),
            labels=labels,
            positions=np.concatenate([*(sample.positions for sample in samples), zeros]),
            segments=(*segments, padding) if padding else tuple(segments),
            work=TokenCounts(len(samples), length, targets, sum(n * n for n in segments)),
            sample_lengths=tuple(len(sample.tokens) for sample in samples),
        )

    def shifted(self, places: int) -> Self:
        """Shift each segment's tokens and labels left, for multi-token prediction.

        The places at a segment's end get token 0, as in Megatron, and no target.
        """
        ends = np.repeat(np.cumsum(self.segments), self.segments)
        sources = np.arange(len(ends)) + places
        inside, sources = sources < ends, np.minimum(sources, ends - 1)
        labels = np.where(inside, self.labels[sources], NO_TARGET)
        work = replace(self.work, loss_tokens=int(np.count_nonzero(labels != NO_TARGET)))
        return replace(self, tokens=self.tokens[sources] * inside, labels=labels, work=work)


def total_work(microbatches: Sequence[MicroBatch], window: int | None) -> TokenCounts:
    """The sum of their `work`, with what a model's sliding window hides in their segments."""
    work = sum((microbatch.work for microbatch in microbatches), TokenCounts())
    if window is None:
        return work
    real = (m.segments[:-1] if m.work.tokens < len(m.tokens) else m.segments for m in microbatches)
    hidden = sum(TokenCounts.of(segments, window).outside_window for segments in real)
    return replace(work, outside_window=hidden)


@dataclass(frozen=True)
class StepBatch:
    """One data-parallel rank's part of a global batch."""

    microbatches: Sequence[MicroBatch]  # as many on every rank
    global_batch_size: int
    # The global target count as far as every rank knows it without asking the others. It keeps
    # the gradients in range; the step then corrects them by the count that it observed.
    expected_targets: int
    # Where the data stands after this batch, as JSON. A checkpoint keeps that of the last batch
    # that was trained on, so whatever has been prefetched does not count as consumed.
    data_state: dict[str, Any]
    epoch: float | None = None
