"""Multi-token prediction (MTP), as in DeepSeek-V3: https://arxiv.org/abs/2412.19437.

Depth j joins the hidden states of depth j - 1 at each position to the embedding of the token j
places on, and predicts the token after that one. Depth 0 is the model itself, after its final norm.
Shapes: T the tokens of this CP rank, t those outside a TP region, H hidden, h a TP rank's part.
"""

import torch
from torch import Tensor

from megatron_lite.kernels.fused import Residual, with_bias
from megatron_lite.model.forward_context import ForwardContext
from megatron_lite.model.transformer_layer import RecomputeBlock, TransformerLayer
from megatron_lite.parallel.layers import ColumnParallelLinear, ReplicatedNorm
from megatron_lite.parallel.mappings import gather_from_group, heads_to_tokens
from megatron_lite.parallel.sharded_module import LayerBuildContext, ShardedModule
from megatron_lite.spec.model import MtpSpec
from megatron_lite.spec.stages import recomputes_mtp


class MultiTokenPredictionLayer(ShardedModule):
    def __init__(self, spec: MtpSpec, build: LayerBuildContext) -> None:
        super().__init__(build)
        self.enorm = ReplicatedNorm(spec.enorm, build)
        self.hnorm = ReplicatedNorm(spec.hnorm, build)
        self.eh_proj = ColumnParallelLinear([spec.eh_proj], build)
        self.layer = TransformerLayer(spec.layer, build)
        self.final_norm = ReplicatedNorm(spec.final_norm, build)
        self.run_layer = RecomputeBlock([self.layer], recomputes_mtp(build.config.layout))

    def forward(self, hidden_tH: Tensor, embedded: Residual, ctx: ForwardContext) -> Tensor:
        x = Residual(self._project(hidden_tH, embedded))
        return self.final_norm.after_add(self.run_layer(x, ctx, self.build.kernels))[1]

    def _project(self, hidden_tH: Tensor, embedded: Residual) -> Tensor:
        both = torch.cat([self.enorm.after_add(embedded)[1], self.hnorm(hidden_tH)], dim=-1)
        x_Th, tp = with_bias(self.eh_proj(both)), self.build.parallel.tp
        if tp.size == 1:
            return x_Th
        if self.build.tp_region.sequence_parallel:
            return heads_to_tokens(x_Th, tp)
        return gather_from_group(x_Th.T.contiguous(), tp).T.contiguous()
