"""The work in a batch, and what it costs in FLOPs.

The count is Megatron's: the matrix products of the forward and backward passes, with attention
halved for causality. Recomputation, norms, biases, embedding look-ups and padding tokens are not
work; the vocabulary's padding rows, which TP can add to, are multiplied and count as in Megatron.
The output layer counts at target positions only, since it runs nowhere else.
"""

from __future__ import annotations

from megatron_lite.config import ModelConfig
from megatron_lite.state import TokenCounts


def layer_flops(model: ModelConfig, work: TokenCounts) -> int:
    """One transformer layer, forward and backward."""
    query = model.num_attention_heads * model.kv_channels
    key = model.num_query_groups * model.kv_channels
    mlp = (3 if model.activation == "swiglu" else 2) * model.ffn_hidden_size
    weights = model.hidden_size * (2 * query + 2 * key + mlp)
    return 6 * (work.tokens * weights + query * work.squared_lengths)


def output_flops(model: ModelConfig, work: TokenCounts) -> int:
    return 6 * work.loss_tokens * model.hidden_size * model.padded_vocab_size


def model_flops(model: ModelConfig, work: TokenCounts) -> int:
    return model.num_layers * layer_flops(model, work) + output_flops(model, work)
