"""The dense MLP. Shapes: T tokens, H hidden, F feed-forward; lower case is this rank's shard."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from megatron_lite.kernels.interface import LinearOutput
from megatron_lite.model.forward_context import ForwardContext
from megatron_lite.parallel.layers import ColumnParallelLinear, RowParallelLinear
from megatron_lite.parallel.sharded_module import LayerBuildContext, ShardedModule
from megatron_lite.spec.model import MlpSpec


class MLP(ShardedModule):
    def __init__(self, spec: MlpSpec, build: LayerBuildContext) -> None:
        super().__init__(build)
        self.recomputes = build.config.layout.recompute_granularity == "selective"
        self.fc1 = ColumnParallelLinear(spec.fc1, build)
        self.fc2 = RowParallelLinear(spec.down, build)

    def forward(self, x_tH: Tensor, ctx: ForwardContext) -> LinearOutput:
        x_Tf, activation = self.fc1(x_tH), self.build.kernels.ops.activation
        if self.recomputes and self.training:
            return recompute_activation(activation, x_Tf, self.fc2)
        out: LinearOutput = self.fc2(activation(x_Tf))
        return out


def recompute_activation(
    activation: Callable[[LinearOutput], Tensor],
    x: LinearOutput,
    linear: Callable[[Tensor], LinearOutput],
) -> LinearOutput:
    """`linear(activation(x))`, whose backward recomputes the activation and not the product."""
    activated = activation(x)
    dropped = weakref.ref(activated)  # the hooks outlive this call, and must not keep it alive
    with torch.autograd.graph.saved_tensors_hooks(
        lambda saved: None if saved is dropped() else saved.detach(),
        lambda packed: activation(LinearOutput(x.values.detach())) if packed is None else packed,
    ):
        return linear(activated)
