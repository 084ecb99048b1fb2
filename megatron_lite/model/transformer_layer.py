"""The transformer layer: self-attention and an MLP, each with a norm before it and a residual add.

Shapes are in the names: t this rank's tokens, H hidden.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from megatron_lite.kernels.fused import Residual
from megatron_lite.kernels.interface import Kernels
from megatron_lite.model.attention import SelfAttention
from megatron_lite.model.forward_context import ForwardContext
from megatron_lite.model.latent_attention import LatentAttention
from megatron_lite.model.mlp import MLP
from megatron_lite.model.moe.layer import MoELayer
from megatron_lite.parallel.layers import (
    ReplicatedNorm,
)
from megatron_lite.parallel.sharded_module import LayerBuildContext, ShardedModule
from megatron_lite.spec.latent_attention import LatentAttentionSpec
from megatron_lite.spec.model import LayerSpec, MoeSpec


class TransformerLayer(ShardedModule):
    """Each residual add is fused with the next norm, so the layer returns its last one undone."""

    def __init__(self, spec: LayerSpec, build: LayerBuildContext) -> None:
        super().__init__(build)
        self.spec = spec
        self.attention_norm = ReplicatedNorm(spec.attention_norm, build)
        self.attention = (
            LatentAttention(spec.attention, build)
            if isinstance(spec.attention, LatentAttentionSpec)
            else SelfAttention(spec.attention, build)
        )
        self.mlp_norm = ReplicatedNorm(spec.mlp_norm, build)
        mlp = spec.mlp
        self.mlp = MoELayer(mlp, build) if isinstance(mlp, MoeSpec) else MLP(mlp, build)

    def forward(self, x: Residual, ctx: ForwardContext) -> Residual:
        name, dropout = self.spec.name, self.spec.hidden_dropout
        x_tH, normed_tH = self.attention_norm.after_add(x)
        x_tH, normed_tH = self.mlp_norm.after_add(
            ctx.dropout.add(x_tH, self.attention(normed_tH, ctx), dropout, f"{name}.attention.proj")
        )
        return ctx.dropout.add(x_tH, self.mlp(normed_tH, ctx), dropout, f"{name}.mlp")


@dataclass(frozen=True)
class RecomputeBlock:
    """Consecutive layers that are recomputed together, or one that keeps its activations."""

    layers: Sequence[TransformerLayer]
    recomputed: bool

    def __call__(self, x: Residual, ctx: ForwardContext, kernels: Kernels) -> Residual:
        def run(x: Residual) -> Residual:
            for layer in self.layers:
                x = layer(x, ctx)
            return x

        if not (self.recomputed and torch.is_grad_enabled()):
            return run(x)
        x_tH = kernels.ops.add(x)  # so that the checkpoint saves one tensor
        if not (x_tH.requires_grad or any(layer.spec.trains for layer in self.layers)):
            return run(Residual(x_tH))
        # Behind frozen layers the input needs no gradient, and a reentrant checkpoint (such as
        # Transformer Engine's) would then skip backward for these layers' weights too.
        x_tH = x_tH if x_tH.requires_grad else x_tH.detach().requires_grad_()
        return Residual(kernels.recompute(lambda x: kernels.ops.add(run(Residual(x))), x_tH))
