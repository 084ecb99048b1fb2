"""Self-attention: the projections around the core attention kernel.

Shapes are in the names: T tokens, H hidden, A heads, G query groups (KV heads), D head size, F the
heads side by side. Lower case is this rank's shard of a dimension.
"""

from torch import Tensor

from megatron_lite.kernels.interface import LinearOutput
from megatron_lite.model.forward_context import ForwardContext
from megatron_lite.parallel.layers import (
    AcrossHeadsNorm,
    ColumnParallelLinear,
    ReplicatedNorm,
    RowParallelLinear,
)
from megatron_lite.parallel.mappings import groups_for_context, heads_to_tokens, tokens_to_heads
from megatron_lite.parallel.sharded_module import LayerBuildContext, ShardedModule
from megatron_lite.spec.model import AttentionSpec


class SelfAttention(ShardedModule):
    """Causal multi-head or grouped-query attention (GQA). Context parallelism is Ulysses'."""

    def __init__(self, spec: AttentionSpec, build: LayerBuildContext) -> None:
        super().__init__(build)
        tp, cp = build.parallel.tp.size, build.parallel.cp.size
        self.spec, self.kernels, self.cp = spec, build.kernels, build.parallel.cp
        self.recomputes = build.config.layout.recompute_granularity == "selective"
        self.heads = spec.num_heads // tp
        self.groups = spec.num_query_groups // spec.k.weight.tp_shards(tp)
        self.kv_repeats = groups_for_context(self.groups, cp) // self.groups

        self.qkv = ColumnParallelLinear([spec.q, spec.k, spec.v], build)
        norm = AcrossHeadsNorm if build.config.model.qk_layernorm_across_heads else ReplicatedNorm
        self.q_norm = norm(spec.q_norm, build) if spec.q_norm else None
        self.k_norm = norm(spec.k_norm, build) if spec.k_norm else None
        self.core = self.kernels.attention(self.heads // cp, self.groups * self.kv_repeats // cp)
        self.proj = RowParallelLinear(spec.proj, build)

    def forward(self, x_tH: Tensor, ctx: ForwardContext) -> LinearOutput:
        q_TaD, k_TgD, v_TgD = self._query_key_value(x_tH, ctx)
        if self.cp.size > 1:
            if self.kv_repeats > 1:
                k_TgD, v_TgD = (x.repeat_interleave(self.kv_repeats, dim=1) for x in (k_TgD, v_TgD))
            q_TaD, k_TgD, v_TgD = (tokens_to_heads(x, self.cp) for x in (q_TaD, k_TgD, v_TgD))

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            if not self.spec.dropout:
                return self.core(q, k, v, ctx.packed)
            with ctx.dropout.in_attention(q.device, self.spec.name):
                return self.core(q, k, v, ctx.packed)

        if self.recomputes and any(x.requires_grad for x in (q_TaD, k_TgD, v_TgD)):
            out_Tf = self.kernels.recompute(attend, q_TaD, k_TgD, v_TgD)
        else:
            out_Tf = attend(q_TaD, k_TgD, v_TgD)
        out: LinearOutput = self.proj(
            heads_to_tokens(out_Tf, self.cp) if self.cp.size > 1 else out_Tf
        )
        return out

    def _query_key_value(self, x_tH: Tensor, ctx: ForwardContext) -> tuple[Tensor, Tensor, Tensor]:
        ops, heads = self.kernels.ops, (self.heads, self.groups, self.groups)
        if not (self.q_norm and self.k_norm):
            return ops.split_qkv(self.qkv(x_tH), heads, ctx.rotary)
        q_TaD, k_TgD, v_TgD = ops.split_qkv(self.qkv(x_tH), heads, None)
        q_TaD, k_TgD = self.q_norm(q_TaD), self.k_norm(k_TgD)
        if ctx.rotary:
            q_TaD, k_TgD = ops.apply_rotary_emb(q_TaD, k_TgD, ctx.rotary)
        return q_TaD, k_TgD, v_TgD
