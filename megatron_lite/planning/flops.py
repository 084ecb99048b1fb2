"""The work in a batch, and what it costs in FLOPs.

The count is Megatron's: the matrix products of the forward and backward passes, with attention
halved for causality. Recomputation, norms, biases, embedding look-ups and padding tokens are not
work; the vocabulary's padding rows, which TP can add to, are multiplied and count as in Megatron.
The output layer counts at target positions only, since it runs nowhere else.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from megatron_lite.config import ModelConfig


@dataclass(frozen=True)
class Work:
    samples: int = 0
    tokens: int = 0
    loss_tokens: int = 0
    squared_lengths: int = 0  # summed over the segments that attention stays within

    @classmethod
    def of(cls, lengths: Sequence[int]) -> Work:
        """Samples of one segment each, in which every token has a target."""
        return cls(len(lengths), sum(lengths), sum(lengths), sum(n * n for n in lengths))

    def __add__(self, other: Work) -> Work:
        return Work(
            self.samples + other.samples,
            self.tokens + other.tokens,
            self.loss_tokens + other.loss_tokens,
            self.squared_lengths + other.squared_lengths,
        )


def layer_flops(model: ModelConfig, work: Work) -> int:
    """One transformer layer, forward and backward."""
    query = model.num_attention_heads * model.kv_channels
    key = model.num_query_groups * model.kv_channels
    mlp = (3 if model.activation == "swiglu" else 2) * model.ffn_hidden_size
    weights = model.hidden_size * (2 * query + 2 * key + mlp)
    return 6 * (work.tokens * weights + query * work.squared_lengths)


def output_flops(model: ModelConfig, work: Work) -> int:
    return 6 * work.loss_tokens * model.hidden_size * model.padded_vocab_size


def model_flops(model: ModelConfig, work: Work) -> int:
    return model.num_layers * layer_flops(model, work) + output_flops(model, work)
