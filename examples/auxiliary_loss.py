"""A loss from inside a layer: an L1 penalty on an MLP's activations.

It takes pretraining's flags.
"""

import sys
from typing import Any

from torch import Tensor, nn

import megatron_lite
from megatron_lite import Block, ColumnParallelLinear, RowParallelLinear


class SparseMLP(Block):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.up = ColumnParallelLinear(config.hidden_size, config.ffn_hidden_size)
        self.down = RowParallelLinear(config.ffn_hidden_size, config.hidden_size)
        self.auxiliary_losses = {"activation_l1": 0.01}  # its name in the log, and its coefficient

    def forward(self, x: Tensor) -> Tensor:
        h = self.up(x).relu()
        self.add_loss("activation_l1", self.all_reduce(h.sum(dim=-1)))  # a value for each token
        return self.down(h)


def spec(config: Any, layer: int) -> dict[str, nn.Module]:
    return {"mlp": SparseMLP(config)}


if __name__ == "__main__":
    megatron_lite.pretrain(sys.argv[1:], spec=spec)
