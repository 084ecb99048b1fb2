"""The blocks of a GPT: the embedding and the transformer layer.

Shapes are in the names: T tokens, H hidden, F feed-forward, A heads, G key and value groups, D head
size. Lower case is this rank's share of a dimension.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from megatron_lite.config import ModelConfig
from megatron_lite.kernels.interface import Kernels, PackedSeqParams
from megatron_lite.model.seeds import Dropout
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.parallel.layers import (
    ColumnParallelLinear,
    ReplicatedNorm,
    RowParallelLinear,
    Rows,
    VocabParallelEmbedding,
    embedding_lookup,
    replicated,
)
from megatron_lite.parallel.mappings import (
    TPRegion,
    groups_for_context,
    heads_to_tokens,
    tokens_to_heads,
)
from megatron_lite.parallel.sharded_module import ShardedModule
from megatron_lite.spec.model import POSITION_EMBEDDING


@dataclass(frozen=True)
class LayerBuildContext:
    """What every block is built from."""

    model: ModelConfig
    parallel: ParallelContext
    region: TPRegion
    kernels: Kernels
    recompute_selectively: bool

    def norm(self, name: str) -> ReplicatedNorm:
        tp, sp_group = self.region.group, self.region.sp_group
        return ReplicatedNorm(name, self.model.hidden_size, tp, sp_group, self.kernels)


@dataclass(frozen=True)
class ForwardContext:
    """What a layer needs to know about a microbatch, besides its hidden states."""

    packed: PackedSeqParams
    rotary: tuple[Tensor, Tensor] | None
    dropout: Dropout


class LanguageModelEmbedding(ShardedModule):
    def __init__(self, words: VocabParallelEmbedding, build: LayerBuildContext) -> None:
        super().__init__()
        self.model, self.region = model, region = build.model, build.region
        self.words = words
        self.positions: nn.Parameter | None = None
        if model.position_embedding_type == "learned_absolute":
            shape = (model.max_position_embeddings, model.hidden_size)
            self.positions = nn.Parameter(words.weight.new_empty(shape))
            self.own_shard_specs = [
                replicated(self.positions, POSITION_EMBEDDING, region.group, region.sp_group)
            ]

    def forward(self, tokens_T: Tensor, positions_T: Tensor, dropout: Dropout) -> Tensor:
        x_tH = self.region.reduce_from_tp_region(self.words(tokens_T))
        if self.positions is not None:
            sp_group = self.region.sp_group
            positions_t = sp_group.local_chunk(positions_T) if sp_group else positions_T
            x_tH = x_tH + embedding_lookup(self.positions, positions_t)
        return dropout.hidden(x_tH, self.model.hidden_dropout, "embedding")


class TransformerLayer(ShardedModule):
    def __init__(self, number: int, build: LayerBuildContext) -> None:
        super().__init__()
        self.name, self.dropout = f"layers.{number}", build.model.hidden_dropout
        self.attention_norm = build.norm(f"{self.name}.attention_norm")
        self.attention = SelfAttention(f"{self.name}.attention", build)
        self.mlp_norm = build.norm(f"{self.name}.mlp_norm")
        self.mlp = MLP(f"{self.name}.mlp", build)

    def forward(self, x_tH: Tensor, ctx: ForwardContext) -> Tensor:
        update_tH = self.attention(self.attention_norm(x_tH), ctx)
        x_tH = x_tH + ctx.dropout.hidden(update_tH, self.dropout, f"{self.name}.attention.proj")
        update_tH = self.mlp(self.mlp_norm(x_tH))
        return x_tH + ctx.dropout.hidden(update_tH, self.dropout, f"{self.name}.mlp")


class SelfAttention(ShardedModule):
    def __init__(self, name: str, build: LayerBuildContext) -> None:
        super().__init__()
        model, region, kernels = build.model, build.region, build.kernels
        tp, cp, kv = build.parallel.tp, build.parallel.cp, build.parallel.kv
        self.name, self.build, self.cp = name, build, cp
        self.heads = model.num_attention_heads // tp.size
        self.groups = model.num_query_groups * kv.size // tp.size

        size = model.kv_channels
        queries, keys = model.num_attention_heads * size, model.num_query_groups * size
        matrices = [Rows(f"{name}.q", queries), *(Rows(f"{name}.{m}", keys, kv) for m in "kv")]
        self.qkv = ColumnParallelLinear(
            matrices, model.hidden_size, model.qkv_bias, region, kernels
        )
        self.q_norm, self.k_norm = (
            # Each rank sees only its own heads, and so only its share of these gradients.
            ReplicatedNorm(f"{name}.{m}_norm", size, tp, tp, kernels)
            if model.qk_layernorm
            else None
            for m in "qk"
        )
        self.repeats = groups_for_context(self.groups, cp.size) // self.groups
        self.core = kernels.attention(self.heads // cp.size, self.groups * self.repeats // cp.size)
        shape = (model.hidden_size, queries)
        self.proj = RowParallelLinear(f"{name}.proj", shape, model.projection_bias, region, kernels)

    def forward(self, x_tH: Tensor, ctx: ForwardContext) -> Tensor:
        q_TaD, k_TgD, v_TgD = self._project(x_tH, ctx)
        if self.cp.size > 1:
            if self.repeats > 1:
                k_TgD, v_TgD = (x.repeat_interleave(self.repeats, dim=1) for x in (k_TgD, v_TgD))
            q_TaD, k_TgD, v_TgD = (tokens_to_heads(x, self.cp) for x in (q_TaD, k_TgD, v_TgD))

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            if not self.build.model.attention_dropout:
                return self.core(q, k, v, ctx.packed)
            with ctx.dropout.seeded(q.device, self.name, differs_by_rank=True):
                return self.core(q, k, v, ctx.packed)

        if self.build.recompute_selectively and self.training:
            out_Tf = self.build.kernels.recompute(attend, q_TaD, k_TgD, v_TgD)
        else:
            out_Tf = attend(q_TaD, k_TgD, v_TgD)
        out_tH: Tensor = self.proj(heads_to_tokens(out_Tf, self.cp) if self.cp.size > 1 else out_Tf)
        return out_tH

    def _project(self, x_tH: Tensor, ctx: ForwardContext) -> tuple[Tensor, Tensor, Tensor]:
        qkv = self.qkv(x_tH).unflatten(1, (self.heads + 2 * self.groups, -1))
        q_TaD, k_TgD, v_TgD = qkv.split([self.heads, self.groups, self.groups], dim=1)
        if self.q_norm and self.k_norm:
            q_TaD, k_TgD = self.q_norm(q_TaD), self.k_norm(k_TgD)
        if ctx.rotary:
            q_TaD, k_TgD = (
                self.build.kernels.apply_rotary_emb(x, *ctx.rotary) for x in (q_TaD, k_TgD)
            )
            if not self.q_norm:
                v_TgD = v_TgD.contiguous()  # as a view, it would keep the unturned q and k alive
        return q_TaD, k_TgD, v_TgD


class MLP(ShardedModule):
    def __init__(self, name: str, build: LayerBuildContext) -> None:
        super().__init__()
        self.build = build
        model, region, kernels = build.model, build.region, build.kernels
        hidden, ffn = model.hidden_size, model.ffn_hidden_size
        names = ("gate", "up") if model.activation == "swiglu" else ("up",)
        matrices = [Rows(f"{name}.{matrix}", ffn) for matrix in names]
        self.up = ColumnParallelLinear(matrices, hidden, model.mlp_bias, region, kernels)
        self.down = RowParallelLinear(
            f"{name}.down", (hidden, ffn), model.mlp_bias, region, kernels
        )

    def forward(self, x_tH: Tensor) -> Tensor:
        up_Tf, activation = self.up(x_tH), self.build.kernels.activation
        if self.build.recompute_selectively and self.training:
            return recompute_activation(activation, up_Tf, self.down)
        out_tH: Tensor = self.down(activation(up_Tf))
        return out_tH


def recompute_activation(
    cheap: Callable[[Tensor], Tensor], x: Tensor, consumer: Callable[[Tensor], Tensor]
) -> Tensor:
    """`consumer(cheap(x))`, where backward computes `cheap(x)` again and the consumer does not."""
    between = cheap(x)
    dropped = weakref.ref(between)  # the hooks outlive this call, and must not hold on to it
    with torch.autograd.graph.saved_tensors_hooks(
        lambda saved: None if saved is dropped() else saved.detach(),
        lambda packed: cheap(x.detach()) if packed is None else packed,
    ):
        return consumer(between)
