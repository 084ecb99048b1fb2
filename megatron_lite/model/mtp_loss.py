"""The losses of multi-token prediction over one training step.

Depth j's loss is the recipe's objective on the batch shifted j places: a sum over the targets of
the whole global batch, divided by their count. Shapes: D depths, N one depth's targets.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from megatron_lite.data.batch import MicroBatch
from megatron_lite.data.objective import Objective
from megatron_lite.model.gpt import GPTModel
from megatron_lite.parallel.transfers import to_device
from megatron_lite.state import TokenCounts


class MtpStep:
    """What this rank adds up for each depth. Only the last pipeline stage has any terms."""

    def __init__(
        self, model: GPTModel, microbatches: Sequence[MicroBatch], objective: Objective
    ) -> None:
        parallel, self.depths = model.parallel, len(model.spec.mtp)
        # For each microbatch, depth 0 and the others.
        self.batches = [[b.shifted(j) for j in range(self.depths + 1)] for b in microbatches]
        # The summed loss, its normaliser, the targets that are predicted, and all the targets.
        self._sums_D4 = torch.zeros(self.depths, 4, dtype=torch.float64, device=parallel.device)
        if parallel.pp.rank < parallel.pp.size - 1:
            return
        works = [
            sum((shifted[j].work for shifted in self.batches), TokenCounts())
            for j in range(self.depths + 1)
        ]
        counts = np.array([(objective.normalizer(w), w.loss_tokens) for w in works], np.float64)
        own = to_device(counts, parallel.device)
        if parallel.tp.rank == parallel.cp.rank == 0:
            self._sums_D4[:, 1::2] = own[1:]
        # The step divides all gradients by the next token's normaliser, for which each depth puts
        # its own. The totals stay on the device, so that nothing waits for them.
        totals = (parallel.dp_cp.all_reduce_(own[:, 0].clone()) / parallel.cp.size).clamp(min=1)
        strength = model.config.training.mtp_loss_scaling_factor / self.depths
        self.factors_D = strength * totals[0] / totals[1:]

    def add(self, depth: int, loss: Tensor, is_top_N: Tensor) -> None:
        self._sums_D4[depth - 1, 0] += loss
        self._sums_D4[depth - 1, 2] += is_top_N.sum()

    def sums(self) -> Tensor:
        """This rank's terms of the sums that `report` needs."""
        return self._sums_D4

    def report(self, sums: Sequence[float]) -> dict[str, float]:
        """Each depth's loss without its factor, and its acceptance rate in percent."""
        metrics = {}
        for depth, row in enumerate(np.reshape(sums, (-1, 4)).tolist(), start=1):
            loss, normalizer, predicted, targets = row
            metrics[f"mtp_{depth}_loss"] = loss / max(normalizer, 1)
            metrics[f"mtp_{depth}_acceptance_rate"] = 100 * predicted / max(targets, 1)
        return metrics
