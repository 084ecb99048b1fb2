"""Sizes past which a GPU kernel is not used, which the memory planner must know as well."""

from megatron_lite.config import ModelConfig


def max_add_norm_width(model: ModelConfig, itemsize: int) -> int:
    """The largest hidden size of the fused residual add, dropout and norm.

    Its backward holds a whole row in registers, and a sum over rows for each gain and bias.
    """
    has_bias = model.normalization == "LayerNorm" or model.mlp_bias or model.projection_bias
    return (16384 if has_bias or model.hidden_dropout else 32768) // itemsize
