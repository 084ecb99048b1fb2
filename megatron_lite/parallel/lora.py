"""LoRA adapters beside the parallel layers: `W x + scale * B A dropout(x)`, with W frozen.

TP splits the factor on the side on which it splits W, and every rank holds the other one whole. A
column-parallel layer then communicates only `A x`, which is as narrow as the rank. A row-parallel
layer adds its adapter's partial output to its own, before the sum over ranks.
Shapes: T tokens, I inputs, O outputs, R the ranks of a layer's adapters side by side.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, groupby, pairwise
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.kernels.grouped_linear import LocalGroupedLinear
from megatron_lite.kernels.interface import LinearOutput, TokensPerExpert
from megatron_lite.kernels.lora import DropoutMask, UpProjection, lora_down, lora_up
from megatron_lite.parallel.sharded_module import LayerBuildContext, ShardedModule
from megatron_lite.spec.tensors import LinearSpec, LoraSpec, ParamSpec

GROUPED_MM_ALIGNMENT = 8  # of a row of bf16 numbers


class DropoutSeeds(Protocol):
    def seed(self, site: str, is_sharded: bool) -> int | None:
        """None outside training. `is_sharded`: the TP ranks hold different parts of the tensor."""


class Adapters(ShardedModule):
    """The adapters of matrices that run as one product, as QKV does. Some may have none."""

    def __init__(self, specs: Sequence[LinearSpec], build: LayerBuildContext) -> None:
        super().__init__(build)
        tp, tp_axis = build.parallel.tp.size, specs[0].weight.tp_axis
        self.enters_tp_region, self.is_input_sharded = tp_axis == 0, tp_axis == 1
        adapters = [spec.lora for spec in specs if spec.lora]
        outputs = _columns([spec.weight.local_shape(tp)[0] for spec in specs])

        # The As run as one product too, unless each has its own mask, or --freeze parts them.
        self.downs: list[tuple[nn.Parameter, LoraSpec]] = []
        for _, alike in groupby(adapters, lambda each: each.a if each.dropout else each.a.trains):
            fused = list(alike)
            rows = _columns([each.rank for each in fused])
            a = build.new_parameter(fused[0].a)
            a.data = a.new_empty(rows[-1].stop, a.shape[1])
            self.downs.append((a, fused[0]))
            for each, own in zip(fused, rows, strict=True):
                self.register_shard(each.a, a, own.start)

        self.ups: list[UpProjection] = []
        adapted = (own for spec, own in zip(specs, outputs, strict=True) if spec.lora)
        inputs = _columns([each.rank for each in adapters])
        for each, reads, writes in zip(adapters, inputs, adapted, strict=True):
            b = build.new_parameter(each.b)
            self.register_shard(each.b, b)
            self.ups.append(UpProjection(b, each.scale, reads, writes))
        self.registered = nn.ParameterList(each[0] for each in (*self.downs, *self.ups))

    def around(
        self, frozen: Callable[[Tensor], LinearOutput], x_TI: Tensor, dropout: DropoutSeeds | None
    ) -> LinearOutput:
        """`frozen(x)`, with the adapters' outputs added."""
        lows = []
        for a, spec in self.downs:
            x_TI, low = lora_down(x_TI, a, _mask(spec, dropout, self.is_input_sharded))
            lows.append(low)
        low_TR = lows[0] if len(lows) == 1 else torch.cat(lows, dim=1)
        if self.enters_tp_region:
            low_TR = self.build.tp_region.copy_to_tp_region(low_TR)
        out = frozen(x_TI)
        return out._replace(values=lora_up(out.values, low_TR, self.ups))


class ReplicatedAdapter(ShardedModule):
    """The adapter of a router or a gate, which computes in its input's precision."""

    def __init__(self, spec: LoraSpec, build: LayerBuildContext) -> None:
        super().__init__(build)
        self.spec, self.a, self.b = spec, build.new_parameter(spec.a), build.new_parameter(spec.b)
        self.register_shard(spec.a, self.a)
        self.register_shard(spec.b, self.b)

    def forward(self, x_TI: Tensor, dropout: DropoutSeeds | None) -> Tensor:
        mask, dtype = _mask(self.spec, dropout, is_sharded=False), x_TI.dtype
        low_TR = F.linear(mask.apply(x_TI) if mask else x_TI, self.a.to(dtype))
        return F.linear(low_TR * self.spec.scale, self.b.to(dtype))


class ExpertAdapters(ShardedModule):
    """The adapters of this rank's experts. `experts` lists each one's fused matrices."""

    def __init__(self, experts: Sequence[Sequence[LinearSpec]], build: LayerBuildContext) -> None:
        super().__init__(build)
        etp = build.config.layout.expert_tp
        self.widths = [spec.weight.local_shape(etp)[0] for spec in experts[0]]
        self.specs = {index: spec.lora for index, spec in enumerate(experts[0]) if spec.lora}
        self.downs, self.ups = nn.ModuleList(), nn.ModuleList()
        for index, first in self.specs.items():
            adapters = [lora for specs in experts if (lora := specs[index].lora)]
            self.downs.append(self._grouped([each.a for each in adapters], first.rank))
            self.ups.append(self._grouped([each.b for each in adapters], first.rank))

    def added_to(
        self, out_TO: Tensor, x_TI: Tensor, tokens: TokensPerExpert, dropout: DropoutSeeds | None
    ) -> Tensor:
        parts = list(out_TO.split(self.widths, dim=1)) if self.widths[1:] else [out_TO]
        for (index, spec), down, up in zip(self.specs.items(), self.downs, self.ups, strict=True):
            mask = _mask(spec, dropout, is_sharded=True)
            low_TR = down(mask.apply(x_TI) if mask else x_TI, tokens)
            parts[index] = parts[index] + up(low_TR * spec.scale, tokens)
        return torch.cat(parts, dim=1) if parts[1:] else parts[0]

    def _grouped(self, specs: Sequence[ParamSpec], rank: int) -> Any:
        rows, inputs = specs[0].local_shape(self.build.config.layout.expert_tp)
        linear = self.build.kernels.without_fp8().grouped_linear(len(specs), inputs, rows, False)
        for spec, weight in zip(specs, linear.weights, strict=True):
            self.register_shard(spec, weight)
        return LocalGroupedLinear(linear.weights, []) if rank % GROUPED_MM_ALIGNMENT else linear


def _mask(spec: LoraSpec, dropout: DropoutSeeds | None, is_sharded: bool) -> DropoutMask | None:
    seed = dropout.seed(spec.a.name, is_sharded) if dropout and spec.dropout else None
    return None if seed is None else DropoutMask(spec.dropout, seed)


def _columns(widths: Sequence[int]) -> list[slice]:
    return [slice(*edges) for edges in pairwise(accumulate(widths, initial=0))]
