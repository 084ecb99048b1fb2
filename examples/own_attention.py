"""Your own attention, in plain torch, in all layers. It takes pretraining's flags.

The same `spec` goes with any command as `--spec examples/own_attention.py:spec`.
"""

import sys
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

import megatron_lite


class ConvolvedAttention(megatron_lite.Block):
    """Causal attention whose queries, keys and values first pass through a short convolution."""

    def __init__(self, config: Any, taps: int = 3) -> None:
        super().__init__()
        self.taps, self.head_size = taps, config.kv_channels
        hidden, width = config.hidden_size, config.num_attention_heads * config.kv_channels
        self.qkv = nn.Linear(hidden, 3 * width, bias=False)
        self.conv = nn.Conv1d(3 * width, 3 * width, taps, groups=3 * width)
        self.proj = nn.Linear(width, hidden, bias=False)
        nn.init.zeros_(self.proj.weight)
        # The forward FLOPs. These happen to be what would be counted if they were left out.
        self.flops_per_token = 2 * (4 * hidden * width + 3 * width * taps)
        self.flops_per_pair = 4 * width

    def forward(self, x: Tensor) -> Tensor:  # [batch, sequence, hidden]
        qkv = self.conv(F.pad(self.qkv(x).mT, (self.taps - 1, 0))).mT
        q, k, v = qkv.unflatten(-1, (3, -1, self.head_size)).unbind(dim=2)
        q, k = self.apply_rotary_emb(q, k)
        heads = F.scaled_dot_product_attention(
            q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=True
        )
        return self.proj(heads.transpose(1, 2).flatten(2))


def spec(config: Any, layer: int) -> dict[str, nn.Module]:
    return {"attention": ConvolvedAttention(config)}


if __name__ == "__main__":
    megatron_lite.pretrain(sys.argv[1:], spec=spec)
