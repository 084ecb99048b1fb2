"""Core attention, between the projections: the kernel, its sinks, and context parallelism.

Shapes are in the names: T tokens, A heads, G query groups (KV heads), D head size, F the heads side
by side. Lower case is this rank's shard of a dimension.
"""

import torch
from torch import Tensor

from megatron_lite.model.forward_context import ForwardContext
from megatron_lite.parallel.mappings import groups_for_context, heads_to_tokens, tokens_to_heads
from megatron_lite.parallel.sharded_module import LayerBuildContext, ShardedModule
from megatron_lite.spec.core_attention import CoreAttentionSpec
from megatron_lite.spec.tensors import ParamSpec


class CoreAttention(ShardedModule):
    """Causal attention over this TP rank's heads and groups. Context parallelism is Ulysses'.

    `softmax_offset` holds the sinks' logits if they are learned; otherwise any sinks' are 0.
    """

    def __init__(
        self,
        name: str,
        spec: CoreAttentionSpec,
        softmax_offset: ParamSpec | None,
        heads: int,
        groups: int,
        build: LayerBuildContext,
    ) -> None:
        super().__init__(build)
        self.name, self.spec, self.kernels, self.cp = name, spec, build.kernels, build.parallel.cp
        self.recomputes = build.config.layout.recomputes("core_attn")
        self.kv_repeats = groups_for_context(groups, self.cp.size) // groups
        self.softmax_offset = build.new_parameter(softmax_offset) if softmax_offset else None
        self.register_shard(softmax_offset, self.softmax_offset)

        # A window that no sample of the run outgrows leaves the kernels of full attention in use.
        sizes = heads // self.cp.size, groups * self.kv_repeats // self.cp.size
        self.usual = spec.up_to(build.config.training.seq_length)
        self.kernel = self.kernels.attention(self.usual, *sizes)
        self.long_kernel = None if self.usual == spec else self.kernels.attention(spec, *sizes)

    def forward(self, q_TaD: Tensor, k_TgD: Tensor, v_TgD: Tensor, ctx: ForwardContext) -> Tensor:
        """Returns [T, f]. A value's head size may differ from a key's."""
        if self.cp.size > 1:
            if self.kv_repeats > 1:
                k_TgD, v_TgD = (x.repeat_interleave(self.kv_repeats, dim=1) for x in (k_TgD, v_TgD))
            q_TaD, k_TgD, v_TgD = (tokens_to_heads(x, self.cp) for x in (q_TaD, k_TgD, v_TgD))
        inputs = [q_TaD, k_TgD, v_TgD]
        if self.softmax_offset is not None:
            inputs.append(self.softmax_offset.chunk(self.cp.size)[self.cp.rank])
        elif self.spec.has_sinks:
            inputs.append(torch.zeros_like(q_TaD[0, :, 0]))
        kernel = self.kernel
        if self.long_kernel and self.spec.up_to(ctx.packed.max_seqlen) != self.usual:
            kernel = self.long_kernel

        def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
            if not self.spec.dropout:
                return kernel(q, k, v, ctx.packed, sinks)
            with ctx.dropout.in_attention(q.device, self.name):
                return kernel(q, k, v, ctx.packed, sinks)

        if ctx.kv_cache and ctx.kv_cache.is_prefill:
            ctx.kv_cache.fill(self.name, self.spec, k_TgD, v_TgD)
        if ctx.kv_cache and not ctx.kv_cache.is_prefill:
            out_Tf = ctx.kv_cache.attend(self.name, self.spec, *inputs)
        elif self.recomputes and any(x.requires_grad for x in inputs):
            out_Tf = self.kernels.recompute(attend, *inputs)
        else:
            out_Tf = attend(*inputs)
        return heads_to_tokens(out_Tf, self.cp) if self.cp.size > 1 else out_Tf
