"""What a layer knows about a microbatch besides its hidden states, and how it adds a loss."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron_lite.kernels.fused import Rotary
from megatron_lite.kernels.interface import PackedSeqParams
from megatron_lite.model.blocks.losses import BlockLossBatch
from megatron_lite.model.kv_cache import KVCache
from megatron_lite.model.moe.balancing import RoutingBatch
from megatron_lite.model.seeds import Dropout, derive_seed, hashed_uniform
from megatron_lite.spec.rotary import RotarySpec


@dataclass(frozen=True)
class ForwardContext:
    packed: PackedSeqParams
    rotary: Mapping[RotarySpec | None, Rotary]  # by a layer's kind of RoPE; None has no entry
    dropout: Dropout
    # The tokens of this rank's hidden states, without the padding that may follow them.
    own_ids: Tensor
    own_positions: Tensor
    routing: RoutingBatch | None = None  # only in the training step of a sparse model
    kv_cache: KVCache | None = None  # only in generation
    block_losses: BlockLossBatch | None = None  # only in training, where users' blocks have any

    def token_noise(self, site: str, width: int) -> Tensor:
        """Uniform in (-1, 1), as [own tokens, width], and the same in every layout.

        It depends on the run's seed, the iteration, the site, and each token's id and position.
        """
        seed = derive_seed(self.routing and self.routing.step.seed, site)
        return hashed_uniform(seed, self.own_ids, self.own_positions, width)


def add_auxiliary_loss(x: Tensor, loss: Tensor | None) -> Tensor:
    """`x`, whose backward pass also runs that of `loss`: Megatron's `MoEAuxLossAutoScaler`.

    So a layer on any pipeline stage can add to the objective, also when it is recomputed.
    """
    if loss is None or not loss.requires_grad:
        return x
    out: Tensor = _AuxiliaryLoss.apply(x, loss)
    return out


class _AuxiliaryLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor) -> Tensor:
        ctx.dtype = loss.dtype
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.new_ones((), dtype=ctx.dtype)
