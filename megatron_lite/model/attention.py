"""Self-attention: the projections around core attention.

Shapes are in the names: T tokens, H hidden, A heads, G query groups (KV heads), D head size, F the
heads side by side. Lower case is this rank's shard of a dimension.
"""

from torch import Tensor

from megatron_lite.kernels.fused import with_bias
from megatron_lite.kernels.interface import LinearOutput
from megatron_lite.model.core_attention import CoreAttention
from megatron_lite.model.forward_context import ForwardContext
from megatron_lite.parallel.layers import (
    AcrossHeadsNorm,
    ColumnParallelLinear,
    ReplicatedNorm,
    RowParallelLinear,
)
from megatron_lite.parallel.sharded_module import LayerBuildContext, ShardedModule
from megatron_lite.spec.attention import AttentionSpec


class SelfAttention(ShardedModule):
    """Causal multi-head or grouped-query attention (GQA)."""

    def __init__(self, spec: AttentionSpec, build: LayerBuildContext) -> None:
        super().__init__(build)
        tp = build.parallel.tp.size
        self.spec, self.kernels = spec, build.kernels
        self.heads = spec.num_heads // tp
        self.groups = spec.num_query_groups // spec.k.weight.tp_shards(tp)

        self.qkv = ColumnParallelLinear(spec.inputs, build)
        norm = AcrossHeadsNorm if build.config.model.qk_layernorm_across_heads else ReplicatedNorm
        self.q_norm = norm(spec.q_norm, build) if spec.q_norm else None
        self.k_norm = norm(spec.k_norm, build) if spec.k_norm else None
        self.core = CoreAttention(
            spec.name, spec.core, spec.softmax_offset, self.heads, self.groups, build
        )
        self.proj = RowParallelLinear(spec.proj, build)

    def forward(self, x_tH: Tensor, ctx: ForwardContext) -> LinearOutput:
        if self.spec.gate:
            qkv, gate_Tf = self._split_gate(self.qkv(x_tH, ctx.dropout))
            out_Tf = self.core(*self._query_key_value(qkv, ctx), ctx) * gate_Tf
        else:
            out_Tf = self.core(*self._query_key_value(self.qkv(x_tH, ctx.dropout), ctx), ctx)
        out: LinearOutput = self.proj(out_Tf, ctx.dropout)
        return out

    def _split_gate(self, projected: LinearOutput) -> tuple[LinearOutput, Tensor]:
        """Split the fused projection into QKV and the output gate, and take the gate's sigmoid."""
        heads = (self.heads + 2 * self.groups, self.heads)
        qkv, gate = with_bias(projected).split([n * self.spec.head_dim for n in heads], dim=1)
        return LinearOutput(qkv.contiguous()), gate.sigmoid()

    def _query_key_value(
        self, qkv: LinearOutput, ctx: ForwardContext
    ) -> tuple[Tensor, Tensor, Tensor]:
        ops, heads = self.kernels.ops, (self.heads, self.groups, self.groups)
        rotary = ctx.rotary.get(self.spec.rotary)
        if not (self.q_norm and self.k_norm):
            return ops.split_qkv(qkv, heads, rotary)
        q_TaD, k_TgD, v_TgD = ops.split_qkv(qkv, heads, None)
        q_TaD, k_TgD = self.q_norm(q_TaD), self.k_norm(k_TgD)
        if rotary:
            q_TaD, k_TgD = ops.apply_rotary_emb(q_TaD, k_TgD, rotary)
        return q_TaD, k_TgD, v_TgD
