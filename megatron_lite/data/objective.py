"""The objective: how a recipe turns the cross-entropy of each target into its loss and metrics."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megatron_lite.data.batch import MicroBatch
from megatron_lite.state import TokenCounts

FunctionOfLogits = Callable[[Tensor, Tensor, bool], tuple[Tensor, Tensor | None]]
"""From whole logits and labels: each row's loss and, if asked for, the logits' gradient."""


class Objective:
    """The mean cross-entropy over the targets. A subclass can weight tokens and add metrics.

    The loss and each metric are summed over all microbatches and ranks, and divided once by the
    normaliser. Ranks hold different numbers of targets, so a mean of means would change with the
    layout.
    """

    metric_names: Sequence[str] = ()  # keys that the `train` and `eval` records gain
    function_of_logits: FunctionOfLogits | None = None  # None: the fused cross-entropy

    def normalizer(self, counts: TokenCounts) -> int:
        """The divisor for a whole global batch or evaluation set."""
        return counts.loss_tokens

    def token_weights(self, batch: MicroBatch) -> NDArray[np.float64] | None:
        """The factor on each position's cross-entropy, in line with `labels`. None is all ones."""
        return None

    def metric_sums(self, losses_N: Tensor, labels_N: Tensor) -> Mapping[str, Tensor]:
        """Each of `metric_names`, summed over some targets whose cross-entropies are given."""
        return {}


class PairObjective(Objective):
    """The mean over pairs of a function of their sides' scores. This base class only scores.

    A pair is a sample of two segments, and a side's score is the summed log-probability of its
    targets. Shapes: P pairs, 2 sides, K constants.
    """

    def normalizer(self, counts: TokenCounts) -> int:
        return counts.samples

    def pair_constants(self, batch: MicroBatch) -> NDArray[np.float64]:
        """What the other methods need to know of each pair, as [P, K]."""
        return np.zeros((batch.work.samples, 0))

    def pair_losses(self, scores_P2: Tensor, constants_PK: Tensor) -> tuple[Tensor, Tensor]:
        """Each pair's loss, and its derivative by each side's score."""
        return scores_P2.new_zeros(len(scores_P2)), torch.zeros_like(scores_P2)

    def pair_metrics(self, scores_P2: Tensor, constants_PK: Tensor) -> Mapping[str, Tensor]:
        """Each of `metric_names`, summed over these pairs."""
        return {}


MEAN_CROSS_ENTROPY = Objective()
