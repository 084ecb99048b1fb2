"""The FLOPs of a training step, counted from the model's spec.

The count is Megatron's: the matrix products of the forward and backward passes, with attention
halved for causality. Recomputation, norms, biases, embedding look-ups and padding tokens are not
counted; the vocabulary's padding rows are, as in Megatron. A token counts for its top k experts,
dropped or not, and routers count nothing. Three things differ from Megatron's count, because that
work is never done: the output layer runs at target positions only, a windowed layer reads only the
keys inside its window, and --freeze removes the frozen weights' gradients and all of backward
before the first trained tensor. So does LoRA, which adds its adapters' own products. A user's block
counts what it declares, or else its matrices and the attention that it replaces.
"""

import math
from dataclasses import replace
from functools import lru_cache
from itertools import chain

from megatron_lite.spec.blocks import BlockSpec
from megatron_lite.spec.latent_attention import LatentAttentionSpec
from megatron_lite.spec.model import LayerSpec, MlpSpec, ModelSpec, MoeSpec
from megatron_lite.spec.tensors import LinearSpec
from megatron_lite.state import TokenCounts


def layer_flops(layer: LayerSpec, counts: TokenCounts) -> int:
    return counts.tokens * _flops_per_token(layer) + core_attention_flops(layer, counts)


def core_attention_flops(layer: LayerSpec, counts: TokenCounts) -> int:
    attention, core = layer.attention, layer.attention.core
    per_pair = 2 * attention.num_heads * (core.head_dim + core.v_head_dim)
    has_backward, is_windowed = attention.core_has_backward, core.window is not None
    if block := layer.attention_block:
        per_pair = per_pair if block.config.flops_per_pair is None else block.config.flops_per_pair
        has_backward, is_windowed = block.needs_dgrad or block.trains, False
    passes = 3 if has_backward else 1  # backward is twice the forward pass
    return passes * per_pair * (counts.squared_lengths - is_windowed * counts.outside_window) // 2


def sample_counts(spec: ModelSpec, length: int) -> TokenCounts:
    """One sample of one segment, under the model's sliding window."""
    windows = (layer.attention.core.window for layer in spec.layers)
    return TokenCounts.of([length], next((w for w in windows if w is not None), None))


def output_flops(spec: ModelSpec, counts: TokenCounts) -> int:
    """As in Megatron, each MTP depth counts for as many targets as the next token has."""
    depths = (replace(spec.output, needs_dgrad=depth.output_needs_dgrad) for depth in spec.mtp)
    rows = spec.output_rows
    of_rows = 2 * math.prod(rows.shape) * (1 + len(spec.mtp)) if rows and rows.trains else 0
    return counts.loss_tokens * (sum(map(_linear_flops, (spec.output, *depths))) + of_rows)


def mtp_flops(spec: ModelSpec, counts: TokenCounts) -> int:
    """FLOPs of all MTP depths, without the output layer. Megatron counts the norms as products."""
    total = 0
    for depth in spec.mtp:
        norms = (depth.enorm, depth.hnorm, depth.final_norm)
        gains = (LinearSpec(norm.weight, None, depth.eh_proj.needs_dgrad) for norm in norms)
        per_token = sum(map(_linear_flops, (depth.eh_proj, *gains)))
        total += counts.tokens * per_token + layer_flops(depth.layer, counts)
    return total


def model_flops(spec: ModelSpec, counts: TokenCounts) -> int:
    layers = sum(layer_flops(layer, counts) for layer in spec.layers)
    return layers + mtp_flops(spec, counts) + output_flops(spec, counts)


@lru_cache(maxsize=4096)
def flops_per_expert_token(moe: MoeSpec) -> int:
    """FLOPs of one token in one expert, averaged over the experts if only some are frozen."""
    kinds = moe.expert_kinds.items()
    return sum(len(numbers) * _mlp_flops(expert) for expert, numbers in kinds) // moe.num_experts


def mlp_flops_per_token(mlp: MlpSpec | MoeSpec) -> int:
    if isinstance(mlp, MoeSpec):
        return mlp.topk * flops_per_expert_token(mlp) + _mlp_flops(mlp.shared_expert)
    return _mlp_flops(mlp)


@lru_cache(maxsize=4096)
def _flops_per_token(layer: LayerSpec) -> int:
    attention, mlp = layer.attention_block, layer.mlp_block
    of_attention = _block_flops(attention) if attention else _projection_flops(layer)
    return of_attention + (_block_flops(mlp) if mlp else mlp_flops_per_token(layer.mlp))


def _block_flops(block: BlockSpec) -> int:
    """For one token. Weight gradients count for the share of its matrices that trains."""
    matrices = [tensor for tensor in block.tensors if tensor.role == "matrix"]
    size = sum(math.prod(matrix.shape) for matrix in matrices)
    trained = sum(math.prod(matrix.shape) for matrix in matrices if matrix.trains)
    forward = 2 * size if block.config.flops_per_token is None else block.config.flops_per_token
    wgrad = forward * trained // size if size else forward * block.trains
    return forward * (1 + block.needs_dgrad) + wgrad


def _projection_flops(layer: LayerSpec) -> int:
    attention = layer.attention
    flops = sum(map(_linear_flops, chain(*attention.products, [attention.proj])))
    if isinstance(attention, LatentAttentionSpec):
        # Megatron counts each latent's norm as one more row of the matrix after it.
        flops += sum(
            _linear_flops(replace(up, lora=None)) // up.weight.shape[0] for up in attention.up
        )
    return flops


def _mlp_flops(mlp: MlpSpec | None) -> int:
    return sum(map(_linear_flops, (*mlp.fc1, mlp.down))) if mlp else 0


def _linear_flops(linear: LinearSpec) -> int:
    """For one token: the forward product, the input gradient and the weight gradient."""
    matrices, dgrad = [(linear.weight, linear.needs_dgrad)], linear.needs_dgrad
    if lora := linear.lora:
        matrices += [(lora.a, dgrad), (lora.b, dgrad or lora.a.trains)]
    return sum(2 * (1 + d + p.trains) * math.prod(p.local_shape(tp=1)) for p, d in matrices)
