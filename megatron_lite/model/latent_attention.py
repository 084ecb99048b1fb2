"""Multi-latent attention (MLA): the projections around the core attention kernel.

Shapes are in the names: T tokens, H hidden, A heads, D head size, L a latent, R the rotary channels
of a head. Lower case is this rank's shard of a dimension.
"""

import torch
from torch import Tensor

from megatron_lite.kernels.fused import with_bias
from megatron_lite.kernels.interface import LinearOutput
from megatron_lite.model.core_attention import CoreAttention
from megatron_lite.model.forward_context import ForwardContext
from megatron_lite.parallel.layers import ColumnParallelLinear, ReplicatedNorm, RowParallelLinear
from megatron_lite.parallel.sharded_module import LayerBuildContext, ShardedModule
from megatron_lite.spec.latent_attention import LatentAttentionSpec


class LatentAttention(ShardedModule):
    """The tensor-parallel region starts at the latents, so its collectives carry only those."""

    def __init__(self, spec: LatentAttentionSpec, build: LayerBuildContext) -> None:
        super().__init__(build)
        self.spec, self.kernels, self.tp_region = spec, build.kernels, build.tp_region
        self.heads = heads = spec.num_heads // build.parallel.tp.size
        ranks = [linear.weight.shape[1] for linear in spec.up]
        self.widths = [*ranks, spec.kv_down.weight.shape[0] - ranks[-1]]

        self.down = ColumnParallelLinear(spec.down, build)
        self.q_norm = ReplicatedNorm(spec.q_norm, build) if spec.q_norm else None
        self.kv_norm = ReplicatedNorm(spec.kv_norm, build) if spec.kv_norm else None
        self.q_up = ColumnParallelLinear([each for each in (spec.q, spec.q_up) if each], build)
        self.kv_up = ColumnParallelLinear([spec.kv_up], build)
        self.core = CoreAttention(spec.name, spec.core, spec.softmax_offset, heads, heads, build)
        self.proj = RowParallelLinear(spec.proj, build)
        # Core attention is recomputed with the up-projections, since it is what saves their output.
        self.recomputes = build.config.layout.recomputes("mla_up_proj")
        self.core.recomputes &= not self.recomputes

    def forward(self, x_tH: Tensor, ctx: ForwardContext) -> LinearOutput:
        def attend(q_tL: Tensor, kv_tL: Tensor, key_tR: Tensor) -> Tensor:
            qkv = self._query_key_value(q_tL, kv_tL, key_tR, ctx)
            out_Tf: Tensor = self.core(*qkv, ctx)
            return out_Tf

        latents = self._latents(x_tH, ctx)
        again = self.recomputes and torch.is_grad_enabled()
        out: LinearOutput = self.proj(
            self.kernels.recompute(attend, *latents) if again else attend(*latents), ctx.dropout
        )
        return out

    def _latents(self, x_tH: Tensor, ctx: ForwardContext) -> tuple[Tensor, Tensor, Tensor]:
        """The queries' latent (`x_tH` if they have none), that of keys and values, and the key."""
        *latents, key_tR = with_bias(self.down(x_tH, ctx.dropout)).split(self.widths, dim=1)
        q_tL, kv_tL = latents[0] if self.spec.q_down else x_tH, latents[-1]
        return (
            self.q_norm(q_tL) if self.q_norm else q_tL,
            self.kv_norm(kv_tL) if self.kv_norm else kv_tL,
            key_tR,
        )

    def _query_key_value(
        self, q_tL: Tensor, kv_tL: Tensor, key_tR: Tensor, ctx: ForwardContext
    ) -> tuple[Tensor, Tensor, Tensor]:
        q_TaD = self.q_up(q_tL, ctx.dropout).values.unflatten(1, (self.heads, -1))
        kv_TaD = self.kv_up(kv_tL, ctx.dropout).values.unflatten(1, (self.heads, -1))
        key_T1R = self.tp_region.copy_to_tp_region(key_tR.contiguous())[:, None]
        rotary = ctx.rotary.get(self.spec.rotary)
        return self.kernels.ops.join_latent_heads(q_TaD, kv_TaD, key_T1R, rotary)
