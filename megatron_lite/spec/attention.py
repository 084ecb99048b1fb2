"""The spec of multi-head and grouped-query attention."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from megatron_lite.spec.core_attention import CoreAttentionSpec, core_attention_spec
from megatron_lite.spec.rotary import RotarySpec, rotary_spec
from megatron_lite.spec.tensors import LinearSpec, NormSpec, ParamSpec, TensorBuilder


@dataclass(frozen=True)
class AttentionSpec:
    """Causal self-attention, multi-head or grouped-query (GQA)."""

    name: str
    num_heads: int
    num_query_groups: int
    head_dim: int
    core: CoreAttentionSpec
    rotary: RotarySpec | None
    q: LinearSpec
    k: LinearSpec
    v: LinearSpec
    gate: LinearSpec | None  # its sigmoid multiplies the heads' outputs
    q_norm: NormSpec | None
    k_norm: NormSpec | None
    softmax_offset: ParamSpec | None  # the sinks' logits, if they are learned
    proj: LinearSpec

    @property
    def inputs(self) -> tuple[LinearSpec, ...]:
        """The projections of the layer's input, which run as one product."""
        return (self.q, self.k, self.v, *([self.gate] if self.gate else []))

    @property
    def products(self) -> tuple[tuple[LinearSpec, ...], ...]:
        """The matrices before core attention, grouped by the product that they run in."""
        return (self.inputs,)

    @cached_property
    def core_has_backward(self) -> bool:
        """Whether core attention has a backward pass. The output gate's gradient bypasses it."""
        norms = (p for n in (self.q_norm, self.k_norm) if n for p in (n.weight, n.bias))
        linears = (p for linear in (self.q, self.k, self.v) for p in linear.parameters)
        tensors = (self.softmax_offset, *norms, *linears)
        return self.q.needs_dgrad or any(p.trains for p in tensors if p)


def self_attention(builder: TensorBuilder, name: str, number: int) -> AttentionSpec:
    model, dgrad = builder.model, builder.upstream_trains
    heads, groups, size = model.num_attention_heads, model.num_query_groups, model.kv_channels
    qkv: dict[str, Any] = {"fused_name": f"{name}.qkv", "in_qkv": True}
    kv = {"max_tp_shards": groups, "replica_group": "kv", **qkv}
    q = builder.column_linear(f"{name}.q", heads * size, model.qkv_bias, dgrad, **qkv)
    k = builder.column_linear(f"{name}.k", groups * size, model.qkv_bias, dgrad, **kv)
    v = builder.column_linear(f"{name}.v", groups * size, model.qkv_bias, dgrad, **kv)
    gate = None
    if model.attention_output_gate:
        gate = builder.column_linear(f"{name}.gate", heads * size, model.qkv_bias, dgrad, **qkv)
    q_norm = _qk_norm(builder, f"{name}.q_norm", q.weight) if model.qk_layernorm else None
    k_norm = _qk_norm(builder, f"{name}.k_norm", k.weight) if model.qk_layernorm else None
    sinks = softmax_offset(builder, name)
    proj = builder.row_linear(f"{name}.proj", heads * size, model.projection_bias)
    core, rotary = core_attention_spec(model, number), rotary_spec(model, number)
    return AttentionSpec(
        name, heads, groups, size, core, rotary, q, k, v, gate, q_norm, k_norm, sinks, proj
    )


def softmax_offset(builder: TensorBuilder, name: str) -> ParamSpec | None:
    if builder.model.softmax_type != "learnable":
        return None
    shape, std = (builder.model.num_attention_heads,), builder.model.init_method_std
    return builder.param(f"{name}.softmax_offset", shape, "bias", init_std=std, tp_axis=0)


def _qk_norm(builder: TensorBuilder, name: str, projection: ParamSpec) -> NormSpec:
    if not builder.model.qk_layernorm_across_heads:
        # Each TP rank normalises only its own heads, and so has only part of the gradients.
        return builder.norm(name, builder.model.kv_channels, "tp", in_qk_norm=True)
    split = {"tp_axis": 0, "max_tp_shards": projection.max_tp_shards, "in_qk_norm": True}
    return builder.norm(name, projection.shape[0], projection.replica_group, **split)
