"""Your own MLP, from the parallel linear layers, in every second layer.

It takes pretraining's flags. Any command takes the same blocks as
`--spec examples/own_mlp.py:spec`.
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn

import megatron_lite
from megatron_lite import Block, ColumnParallelLinear, RowParallelLinear


class NormedMLP(Block):
    """A gated MLP with a learned slope in its gate, and an RMSNorm before its last projection."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        hidden, self.width = config.hidden_size, config.ffn_hidden_size
        self.gate = ColumnParallelLinear(hidden, self.width, bias=False)
        self.up = ColumnParallelLinear(hidden, self.width, bias=False)
        self.down = RowParallelLinear(self.width, hidden, bias=False)
        self.slope = nn.Parameter(torch.tensor(1.0))
        self.gain = nn.Parameter(torch.ones(self.width))

    def forward(self, x: Tensor) -> Tensor:  # [tokens, hidden]
        gate = self.gate(x)
        h = gate * torch.sigmoid(self.slope * gate) * self.up(x)  # this rank's part of the width
        squares = self.all_reduce(h.square().sum(dim=-1, keepdim=True))
        h = h * torch.rsqrt(squares / self.width + 1e-6) * self.local_shard(self.gain)
        return self.down(h)


def spec(config: Any, layer: int) -> dict[str, nn.Module] | None:
    return {"mlp": NormedMLP(config)} if layer % 2 else None


if __name__ == "__main__":
    megatron_lite.pretrain(sys.argv[1:], spec=spec)
