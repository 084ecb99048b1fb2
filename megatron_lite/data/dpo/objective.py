"""Direct preference optimization (DPO): the sigmoid, IPO and hinge losses, as TRL defines them.

Shapes: P pairs, and 2 for the chosen and the rejected side.
"""

from collections.abc import Mapping

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from megatron_lite.config import DpoConfig
from megatron_lite.data.batch import MicroBatch
from megatron_lite.data.objective import PairObjective
from megatron_lite.data.pairs import ReferenceScores, targets_per_side

# Two passes over the same weights can differ by this many epsilons for each target. A margin within
# that is a tie, so that the accuracy of the first step is 0 and not a count of rounding errors.
_ROUNDING = 128


class DpoObjective(PairObjective):
    metric_names = DpoConfig.metric_names

    def __init__(self, settings: DpoConfig, dtype: str, reference: ReferenceScores) -> None:
        self._settings, self._reference = settings, reference
        self._epsilon = float(np.finfo(np.float64 if dtype == "float64" else np.float32).eps)

    def pair_constants(self, batch: MicroBatch) -> NDArray[np.float64]:
        return np.hstack([self._reference.of(batch), targets_per_side(batch)])

    def pair_losses(self, scores_P2: Tensor, constants_PK: Tensor) -> tuple[Tensor, Tensor]:
        reference_P2, targets_P2 = constants_PK.chunk(2, dim=1)
        settings, beta = self._settings, self._settings.dpo_beta
        # IPO compares the sides by their means over the targets, and the others by their sums.
        divisors_P2 = targets_P2 if settings.dpo_loss == "ipo" else torch.ones_like(targets_P2)
        delta_P = _chosen_minus_rejected((scores_P2 - reference_P2) / divisors_P2)
        match settings.dpo_loss:
            case "sigmoid":
                losses_P, slope_P = (
                    -F.logsigmoid(beta * delta_P),
                    -beta * (-beta * delta_P).sigmoid(),
                )
            case "hinge":
                losses_P = (1 - beta * delta_P).relu()
                slope_P = -beta * losses_P.sign()
            case "ipo":
                excess_P = delta_P - 1 / (2 * beta)
                losses_P, slope_P = excess_P.square(), 2 * excess_P
        slopes_P2 = torch.stack([slope_P, -slope_P], dim=1) / divisors_P2
        if weight := settings.dpo_sft_weight:
            losses_P = losses_P - weight * scores_P2[:, 0] / targets_P2[:, 0]
            slopes_P2[:, 0] -= weight / targets_P2[:, 0]
        return losses_P, slopes_P2

    def pair_metrics(self, scores_P2: Tensor, constants_PK: Tensor) -> Mapping[str, Tensor]:
        reference_P2, targets_P2 = constants_PK.chunk(2, dim=1)
        delta_P = _chosen_minus_rejected(scores_P2 - reference_P2)
        tie_P = _ROUNDING * self._epsilon * targets_P2.sum(dim=1).sqrt()
        return {
            "reward_margin": self._settings.dpo_beta * delta_P.sum(),
            "reward_accuracy": (delta_P > tie_P).sum(),
        }


def _chosen_minus_rejected(values_P2: Tensor) -> Tensor:
    return values_P2[:, 0] - values_P2[:, 1]
