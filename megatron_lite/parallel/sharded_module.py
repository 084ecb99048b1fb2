"""Modules that know which shard of which logical tensor each of their parameters holds.

This is all that the parameter store, the optimizer and checkpoints know about the model.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import nn

from megatron_lite.config import Config
from megatron_lite.kernels.functions import accumulation_dtype
from megatron_lite.kernels.interface import Kernels
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.parallel.group import Group
from megatron_lite.parallel.mappings import TPRegion
from megatron_lite.spec.tensors import ParamSpec, Shape


@dataclass(frozen=True)
class LayerBuildContext:
    """What every module is built from, besides its own spec."""

    config: Config
    parallel: ParallelContext
    kernels: Kernels
    deferred: frozenset[str] = frozenset()  # weights whose gradients the schedule computes later

    @property
    def tp_region(self) -> TPRegion:
        return TPRegion(self.parallel.tp, self.config.layout.sequence_parallel)

    def for_layer(self, number: int) -> "LayerBuildContext":
        """The context for one decoder layer, which --first-last-layers-bf16 may keep out of FP8."""
        settings, layers = self.config.kernels, self.config.model.num_layers
        first, last = settings.num_layers_at_start_in_bf16, settings.num_layers_at_end_in_bf16
        if settings.fp8 and settings.first_last_layers_bf16 and not first <= number < layers - last:
            return replace(self, kernels=self.kernels.without_fp8())
        return self

    def defers(self, spec: ParamSpec) -> bool:
        return spec.name in self.deferred

    def new_parameter(self, spec: ParamSpec) -> nn.Parameter:
        """This rank's shard of a logical tensor, not yet initialised."""
        shape = spec.local_shape(self.parallel.tp.size)
        dtype = getattr(torch, self.config.kernels.dtype)
        dtype = accumulation_dtype(dtype) if spec.role == "buffer" else dtype
        return nn.Parameter(torch.empty(shape, dtype=dtype, device=self.parallel.device))


@dataclass(frozen=True, eq=False)
class ParamShardSpec:
    """The rows of a parameter that hold this rank's shard of one logical tensor.

    A fused matrix such as QKV has several. A vocabulary's padding rows are in none, and so are
    never initialised, updated, counted or saved.
    """

    parameter: nn.Parameter
    rows: range
    spec: ParamSpec
    offset: Shape  # of the shard in the logical tensor
    is_main_replica: bool  # False where another rank of this model replica counts and saves it
    grad_reduce_group: Group | None  # ranks that each compute only a part of its gradient
    is_deferred: bool = False  # its gradient is computed after the backward pass, in a `WgradTask`

    @property
    def is_matrix(self) -> bool:
        """ZeRO-2 and 3 shard only these. Vectors are small, and the next layer uses some."""
        return self.parameter.ndim > 1


class ShardedModule(nn.Module):
    is_lookup = False  # an embedding: its input has no gradient, and its backward reads no weights

    def __init__(self, build: LayerBuildContext) -> None:
        super().__init__()
        self.build = build
        self._shard_specs: list[ParamShardSpec] = []

    def register_shard(
        self, spec: ParamSpec | None, parameter: nn.Parameter | None, first_row: int = 0
    ) -> None:
        """Declare that `parameter` holds this rank's shard of `spec`, from `first_row` on."""
        if spec is None or parameter is None:
            return
        parallel, tp = self.build.parallel, self.build.parallel.tp
        size = self.build.config.layout.expert_tp if spec.is_expert else tp.size
        rank = parallel.ep.rank % size if spec.is_expert else tp.rank
        shape = spec.local_shape(size)
        shard, copy = divmod(rank, size // spec.tp_shards(size))
        offset = tuple(shard * n if axis == spec.tp_axis else 0 for axis, n in enumerate(shape))
        rows = range(first_row, first_row + min(shape[0], max(spec.shape[0] - offset[0], 0)))
        groups = {"tp": tp, "etp": parallel.etp, "kv": parallel.kv, "embedding": parallel.embedding}
        group = (
            self.build.tp_region.sp_group
            if spec.replica_group == "sp"
            else groups.get(spec.replica_group or "")
        )
        is_main = copy == 0 and (group is None or group.rank == 0)
        parameter.requires_grad_(spec.trains)
        is_deferred = spec.trains and self.build.defers(spec)
        self._shard_specs.append(
            ParamShardSpec(parameter, rows, spec, offset, is_main, group, is_deferred)
        )
        if self.build.config.layout.shards_params and self._shard_specs[-1].is_matrix:
            parameter.untyped_storage().resize_(0)  # or building would allocate the whole model

    def shard_specs(self) -> list[ParamShardSpec]:
        """Those of this module and of all its submodules."""
        modules = (module for module in self.modules() if isinstance(module, ShardedModule))
        return [shard for module in modules for shard in module._shard_specs]


Segment = tuple[ShardedModule, ...]
"""Modules that run between two calls of the pre-forward hook, such as one layer."""


class Route(NamedTuple):
    """The segments of a forward pass through one model chunk, in order."""

    segments: tuple[Segment, ...]
    output: ShardedModule | None = None  # the output layer, on the last stage
