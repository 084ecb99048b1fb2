"""The dense MLP. Shapes: T tokens, H hidden, F feed-forward; lower case is this rank's shard."""

from collections.abc import Callable

from torch import Tensor

from megatron_lite.kernels.fused import with_bias
from megatron_lite.kernels.interface import LinearOutput
from megatron_lite.model.forward_context import ForwardContext
from megatron_lite.model.recompute import discarding
from megatron_lite.parallel.layers import ColumnParallelLinear, RowParallelLinear
from megatron_lite.parallel.sharded_module import LayerBuildContext, ShardedModule
from megatron_lite.spec.model import MlpSpec


class MLP(ShardedModule):
    def __init__(self, spec: MlpSpec, build: LayerBuildContext, module: str = "mlp") -> None:
        """`module` is its name in --recompute-modules."""
        super().__init__(build)
        self.recomputes = build.config.layout.recomputes(module)
        self.recomputes_activation = build.config.layout.recomputes(f"{module}_act")
        self.fc1 = ColumnParallelLinear(spec.fc1, build)
        self.fc2 = RowParallelLinear(spec.down, build)

    def forward(self, x_tH: Tensor, ctx: ForwardContext) -> LinearOutput:
        if self.recomputes and x_tH.requires_grad:
            recompute = self.build.kernels.recompute
            return LinearOutput(recompute(lambda x: with_bias(self._forward(x, ctx)), x_tH))
        return self._forward(x_tH, ctx)

    def _forward(self, x_tH: Tensor, ctx: ForwardContext) -> LinearOutput:
        x_Tf, activation = self.fc1(x_tH, ctx.dropout), self.build.kernels.ops.activation
        if self.recomputes_activation and self.training:
            return recompute_activation(activation, x_Tf, lambda x: self.fc2(x, ctx.dropout))
        out: LinearOutput = self.fc2(activation(x_Tf), ctx.dropout)
        return out


def recompute_activation(
    activation: Callable[[LinearOutput], Tensor],
    x: LinearOutput,
    linear: Callable[[Tensor], LinearOutput],
) -> LinearOutput:
    """`linear(activation(x))`, whose backward recomputes the activation and not the product."""
    activated = activation(x)
    with discarding(activated, lambda: activation(LinearOutput(x.values.detach()))):
        return linear(activated)
