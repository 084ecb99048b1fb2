"""The auxiliary losses of users' blocks over one training step.

Each is a mean over the real tokens of the whole global batch, and so is the same in every layout.
Every block's mean is added to the loss. The log has the mean over the blocks, as for MoE.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from megatron_lite.config import BlockConfig, ModelConfig
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.parallel.transfers import to_device
from megatron_lite.state import TokenCounts


class BlockLossStep:
    """`work` and `normalizer` are this replica's, and `scale` is the factor on the loss."""

    def __init__(
        self,
        model: ModelConfig,
        parallel: ParallelContext,
        work: TokenCounts,
        normalizer: int,
        scale: float,
    ) -> None:
        self.blocks = Counter(name for block in model.blocks for name in block.loss_names)
        self.totals = {
            name: torch.zeros((), dtype=torch.float64, device=parallel.device)
            for name in self.blocks
        }
        # The step divides all gradients by the objective's normaliser, in place of the tokens.
        own = to_device(np.array([normalizer, work.tokens], np.float64), parallel.device)
        job = parallel.dp_cp.all_reduce_(own).clamp(min=1)
        self.factor = scale * job[0] / job[1]

    def sums(self) -> Tensor:
        """This rank's terms of the sums that `report` needs."""
        return torch.stack(list(self.totals.values()))

    def report(self, sums: Sequence[float], work: TokenCounts) -> dict[str, float]:
        means = zip(self.blocks.items(), sums, strict=True)
        return {name: total / count / max(work.tokens, 1) for (name, count), total in means}


@dataclass
class BlockLossBatch:
    """One microbatch's part of the step."""

    step: BlockLossStep
    tokens: int  # without its padding
    _counted: set[str] = field(default_factory=set)  # recomputation runs a block twice

    def add(self, block: BlockConfig, sums: Mapping[str, Tensor], repeats: int) -> Tensor:
        """Returns the term to differentiate. `repeats` ranks give these same sums."""
        if block.place not in self._counted:
            self._counted.add(block.place)
            for name, total in sums.items():
                self.step.totals[name] += total.detach() / repeats
        terms = zip(block.loss_names, block.loss_coefficients, strict=True)
        total = torch.stack([coefficient * sums[name] for name, coefficient in terms]).sum()
        return total * self.step.factor.to(total.dtype)
