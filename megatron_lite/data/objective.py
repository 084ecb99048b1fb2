"""The objective: how a recipe turns the cross-entropy of each target into its loss and metrics."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from megatron_lite.data.batch import MicroBatch
from megatron_lite.state import TokenCounts


class Objective:
    """The mean cross-entropy over the targets. A subclass can weight tokens and add metrics.

    The loss and each metric are summed over all microbatches and ranks, and divided once by the
    normaliser. Ranks hold different numbers of targets, so a mean of means would change with the
    layout.
    """

    metric_names: Sequence[str] = ()  # keys that the `train` record gains

    def normalizer(self, counts: TokenCounts) -> int:
        """The divisor for a whole global batch or evaluation set."""
        return counts.loss_tokens

    def token_weights(self, batch: MicroBatch) -> NDArray[np.float64] | None:
        """The factor on each position's cross-entropy, in line with `labels`. None is all ones."""
        return None

    def metric_sums(self, losses_N: Tensor, labels_N: Tensor) -> Mapping[str, Tensor]:
        """Each of `metric_names`, summed over some targets whose unweighted losses are given."""
        return {}


MEAN_CROSS_ENTROPY = Objective()
