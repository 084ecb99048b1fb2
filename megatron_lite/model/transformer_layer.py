"""The transformer layer: self-attention and an MLP, each with its norms and a residual add.

Shapes are in the names: t this rank's tokens, H hidden.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_lite.kernels.fused import Residual, with_bias
from megatron_lite.kernels.interface import Kernels, LinearOutput
from megatron_lite.model.attention import SelfAttention
from megatron_lite.model.blocks.host import user_blocks
from megatron_lite.model.forward_context import ForwardContext
from megatron_lite.model.latent_attention import LatentAttention
from megatron_lite.model.mlp import MLP
from megatron_lite.model.moe.layer import MoELayer
from megatron_lite.model.recompute import discarding
from megatron_lite.parallel.layers import ReplicatedNorm
from megatron_lite.parallel.sharded_module import LayerBuildContext, ShardedModule
from megatron_lite.spec.latent_attention import LatentAttentionSpec
from megatron_lite.spec.model import LayerSpec, MoeSpec
from megatron_lite.spec.tensors import NormSpec


class TransformerLayer(ShardedModule):
    """Each residual add is fused with the next norm, so the layer returns its last one undone."""

    def __init__(self, spec: LayerSpec, build: LayerBuildContext) -> None:
        super().__init__(build)
        self.spec, self.recomputes_norms = spec, build.config.layout.recomputes("layernorm")

        def norm(spec: NormSpec | None) -> ReplicatedNorm | None:
            return ReplicatedNorm(spec, build) if spec else None

        blocks = user_blocks(spec, build)
        self.attention_norm = norm(spec.attention_norm)
        self.attention = blocks.get("attention") or (
            LatentAttention(spec.attention, build)
            if isinstance(spec.attention, LatentAttentionSpec)
            else SelfAttention(spec.attention, build)
        )
        self.attention_post_norm = norm(spec.attention_post_norm)
        self.mlp_norm = norm(spec.mlp_norm)
        mlp = spec.mlp
        self.mlp = blocks.get("mlp") or (
            MoELayer(mlp, build) if isinstance(mlp, MoeSpec) else MLP(mlp, build)
        )
        self.mlp_post_norm = norm(spec.mlp_post_norm)

    def forward(self, x: Residual, ctx: ForwardContext) -> Residual:
        name, dropout = self.spec.name, self.spec.hidden_dropout
        x_tH, input_tH = self._add_and_norm(x, self.attention_norm)
        with self._recomputing(input_tH, self.attention_norm, x_tH):
            update = self.attention(input_tH, ctx)
        update = self._norm_and_scale(update, self.attention_post_norm)
        x = ctx.dropout.add(x_tH, update, dropout, f"{name}.attention.proj")
        if self.spec.parallel_residual:
            input_tH = self.mlp_norm(x_tH) if self.mlp_norm else input_tH
            recomputing = self._recomputing(input_tH, self.mlp_norm or self.attention_norm, x_tH)
            x_tH = self.build.kernels.ops.add(x)
        else:
            x_tH, input_tH = self._add_and_norm(x, self.mlp_norm)
            recomputing = self._recomputing(input_tH, self.mlp_norm, x_tH)
        del x, update  # so that attention's output is freed before the MLP runs
        with recomputing:
            update = self.mlp(input_tH, ctx)
        update = self._norm_and_scale(update, self.mlp_post_norm)
        return ctx.dropout.add(x_tH, update, dropout, f"{name}.mlp")

    def _add_and_norm(self, x: Residual, norm: ReplicatedNorm | None) -> tuple[Tensor, Tensor]:
        """The hidden states, and the input of the next branch."""
        if norm:
            return norm.after_add(x)
        x_tH = self.build.kernels.ops.add(x)
        return x_tH, x_tH

    def _recomputing(
        self, normed_tH: Tensor, norm: ReplicatedNorm | None, x_tH: Tensor
    ) -> AbstractContextManager[None]:
        """Under `--recompute-modules layernorm`, a block that does not keep `norm(x_tH)`."""
        if not (norm and self.recomputes_norms and self.training):
            return nullcontext()
        return discarding(normed_tH, lambda: norm.after_add(Residual(x_tH.detach()))[1])

    def _norm_and_scale(self, update: LinearOutput, norm: ReplicatedNorm | None) -> LinearOutput:
        """What a branch adds to the hidden states, before dropout."""
        if norm:
            update = LinearOutput(norm.after_add(Residual(with_bias(update)))[1])
        if (multiplier := self.spec.residual_multiplier) != 1:
            update = LinearOutput(with_bias(update) * multiplier)
        return update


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
