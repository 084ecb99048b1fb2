"""The transformer layer: self-attention and an MLP, each with a norm before it and a residual add.

Shapes are in the names: T tokens, H hidden, F feed-forward, A heads, G query groups (KV heads),
D head size. Lower case is this rank's shard of a dimension.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from megatron_lite.kernels.interface import Kernels, PackedSeqParams
from megatron_lite.model.seeds import Dropout
from megatron_lite.parallel.layers import ColumnParallelLinear, ReplicatedNorm, RowParallelLinear
from megatron_lite.parallel.mappings import groups_for_context, heads_to_tokens, tokens_to_heads
from megatron_lite.parallel.sharded_module import LayerBuildContext, ShardedModule
from megatron_lite.spec.model import AttentionSpec, LayerSpec, MlpSpec


@dataclass(frozen=True)
class ForwardContext:
    """What a layer needs to know about a microbatch, besides its hidden states."""

    packed: PackedSeqParams
    rotary: tuple[Tensor, Tensor] | None  # cosines and sines
    dropout: Dropout


class TransformerLayer(ShardedModule):
    def __init__(self, spec: LayerSpec, build: LayerBuildContext) -> None:
        super().__init__(build)
        self.spec = spec
        self.attention_norm = ReplicatedNorm(spec.attention_norm, build)
        self.attention = SelfAttention(spec.attention, build)
        self.mlp_norm = ReplicatedNorm(spec.mlp_norm, build)
        self.mlp = MLP(spec.mlp, build)

    def forward(self, x_tH: Tensor, ctx: ForwardContext) -> Tensor:
        name, dropout = self.spec.name, self.spec.hidden_dropout
        update_tH = self.attention(self.attention_norm(x_tH), ctx)
        x_tH = x_tH + ctx.dropout.hidden(update_tH, dropout, f"{name}.attention.proj")
        update_tH = self.mlp(self.mlp_norm(x_tH))
        return x_tH + ctx.dropout.hidden(update_tH, dropout, f"{name}.mlp")


@dataclass(frozen=True)
class RecomputeBlock:
    """Consecutive layers that are recomputed together, or one that keeps its activations."""

    layers: Sequence[TransformerLayer]
    recomputed: bool

    def __call__(self, x_tH: Tensor, ctx: ForwardContext, kernels: Kernels) -> Tensor:
        trains = x_tH.requires_grad or any(layer.spec.trains for layer in self.layers)
        if not (self.recomputed and trains and torch.is_grad_enabled()):
            return self._run(x_tH, ctx)
        # Behind frozen layers the input needs no gradient, and a reentrant checkpoint (such as
        # Transformer Engine's) would then skip backward for these layers' weights too.
        x_tH = x_tH if x_tH.requires_grad else x_tH.detach().requires_grad_()
        return kernels.recompute(partial(self._run, ctx=ctx), x_tH)

    def _run(self, x_tH: Tensor, ctx: ForwardContext) -> Tensor:
        for layer in self.layers:
            x_tH = layer(x_tH, ctx)
        return x_tH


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
        self.q_norm = ReplicatedNorm(spec.q_norm, build) if spec.q_norm else None
        self.k_norm = ReplicatedNorm(spec.k_norm, build) if spec.k_norm else None
        self.core = self.kernels.attention(self.heads // cp, self.groups * self.kv_repeats // cp)
        self.proj = RowParallelLinear(spec.proj, build)

    def forward(self, x_tH: Tensor, ctx: ForwardContext) -> Tensor:
        q_TaD, k_TgD, v_TgD = self._query_key_value(x_tH, ctx)
        if self.cp.size > 1:
            if self.kv_repeats > 1:
                k_TgD, v_TgD = (x.repeat_interleave(self.kv_repeats, dim=1) for x in (k_TgD, v_TgD))
            q_TaD, k_TgD, v_TgD = (tokens_to_heads(x, self.cp) for x in (q_TaD, k_TgD, v_TgD))

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            if not self.spec.dropout:
                return self.core(q, k, v, ctx.packed)
            with ctx.dropout.seeded(q.device, self.spec.name, differs_by_rank=True):
                return self.core(q, k, v, ctx.packed)

        if self.recomputes and any(x.requires_grad for x in (q_TaD, k_TgD, v_TgD)):
            out_Tf = self.kernels.recompute(attend, q_TaD, k_TgD, v_TgD)
        else:
            out_Tf = attend(q_TaD, k_TgD, v_TgD)
        out_tH: Tensor = self.proj(heads_to_tokens(out_Tf, self.cp) if self.cp.size > 1 else out_Tf)
        return out_tH

    def _query_key_value(self, x_tH: Tensor, ctx: ForwardContext) -> tuple[Tensor, Tensor, Tensor]:
        qkv = self.qkv(x_tH).unflatten(1, (self.heads + 2 * self.groups, -1))
        q_TaD, k_TgD, v_TgD = qkv.split([self.heads, self.groups, self.groups], dim=1)
        if self.q_norm and self.k_norm:
            q_TaD, k_TgD = self.q_norm(q_TaD), self.k_norm(k_TgD)
        if ctx.rotary:
            q_TaD, k_TgD = (self.kernels.apply_rotary_emb(x, *ctx.rotary) for x in (q_TaD, k_TgD))
            if not self.q_norm:
                v_TgD = v_TgD.contiguous()  # as a view, it would keep the unrotated q and k alive
        return q_TaD, k_TgD, v_TgD


class MLP(ShardedModule):
    def __init__(self, spec: MlpSpec, build: LayerBuildContext) -> None:
        super().__init__(build)
        self.recomputes = build.config.layout.recompute_granularity == "selective"
        self.fc1 = ColumnParallelLinear(spec.fc1, build)
        self.fc2 = RowParallelLinear(spec.down, build)

    def forward(self, x_tH: Tensor) -> Tensor:
        x_Tf, activation = self.fc1(x_tH), self.build.kernels.activation
        if self.recomputes and self.training:
            return recompute_activation(activation, x_Tf, self.fc2)
        out_tH: Tensor = self.fc2(activation(x_Tf))
        return out_tH


def recompute_activation(
    activation: Callable[[Tensor], Tensor], x: Tensor, linear: Callable[[Tensor], Tensor]
) -> Tensor:
    """`linear(activation(x))`, whose backward recomputes the activation and not the product."""
    activated = activation(x)
    dropped = weakref.ref(activated)  # the hooks outlive this call, and must not keep it alive
    with torch.autograd.graph.saved_tensors_hooks(
        lambda saved: None if saved is dropped() else saved.detach(),
        lambda packed: activation(x.detach()) if packed is None else packed,
    ):
        return linear(activated)
