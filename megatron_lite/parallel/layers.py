"""Layers that hold plain local shards of their weights, split over tensor-parallel ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from megatron_lite.kernels.gradients import accumulate_embedding_grad_, main_grad
from megatron_lite.kernels.interface import Kernels
from megatron_lite.parallel.group import Group
from megatron_lite.parallel.mappings import TPRegion
from megatron_lite.parallel.sharded_module import ParamShardSpec, ShardedModule


@dataclass(frozen=True)
class Rows:
    """One of the logical matrices that a column-parallel layer stacks into one product."""

    name: str
    count: int
    kv_replica_group: Group | None = None  # neighbouring ranks that hold the same slice of it


class ColumnParallelLinear(ShardedModule):
    """Splits the outputs. Its input enters the tensor-parallel region."""

    def __init__(
        self,
        matrices: Sequence[Rows],
        inputs: int,
        bias: bool,
        region: TPRegion,
        kernels: Kernels,
    ) -> None:
        super().__init__()
        tp = region.group
        replica_groups = [rows.kv_replica_group or Group("alone") for rows in matrices]
        sizes = [
            rows.count * g.size // tp.size for rows, g in zip(matrices, replica_groups, strict=True)
        ]
        self.tp_comm = region if tp.size > 1 else None
        self.linear = kernels.linear(inputs, sum(sizes), bias)

        parameters = {"weight": self.linear.weight, "bias": self.linear.bias if bias else None}
        self.own_shard_specs, start = [], 0
        for rows, group, size in zip(matrices, replica_groups, sizes, strict=True):
            self.own_shard_specs += [
                ParamShardSpec(
                    parameter,
                    range(start, start + size),
                    f"{rows.name}.{kind}",
                    shape=(rows.count, inputs)[: parameter.ndim],
                    offset=(tp.rank // group.size * size, 0)[: parameter.ndim],
                    is_main_replica=group.rank == 0,
                    grad_reduce_group=group,
                )
                for kind, parameter in parameters.items()
                if parameter is not None
            ]
            start += size

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(x, self.tp_comm)


class RowParallelLinear(ShardedModule):
    """Splits the inputs. Its output leaves the tensor-parallel region."""

    def __init__(
        self, name: str, shape: tuple[int, int], bias: bool, region: TPRegion, kernels: Kernels
    ) -> None:
        super().__init__()
        tp, (outputs, inputs) = region.group, shape
        self.region = region
        self.linear = kernels.linear(inputs // tp.size, outputs, bias and tp.size == 1)
        weight, offset = self.linear.weight, (0, tp.rank * inputs // tp.size)
        self.own_shard_specs = [
            ParamShardSpec(weight, range(outputs), f"{name}.weight", shape, offset)
        ]
        # Inside the sum over ranks, the bias would be added once for each of them.
        self.late_bias = nn.Parameter(weight.new_empty(outputs)) if bias and tp.size > 1 else None
        if bias:
            parameter = self.linear.bias if self.late_bias is None else self.late_bias
            assert parameter is not None
            self.own_shard_specs += [replicated(parameter, f"{name}.bias", tp, region.sp_group)]

    def forward(self, x: Tensor) -> Tensor:
        out = self.region.reduce_from_tp_region(self.linear(x))
        return out if self.late_bias is None else out + self.late_bias


class ReplicatedNorm(ShardedModule):
    def __init__(
        self, name: str, size: int, tp: Group, grad_reduce_group: Group | None, kernels: Kernels
    ) -> None:
        super().__init__()
        self.norm = kernels.norm(size)
        self.own_shard_specs = [
            replicated(parameter, f"{name}.{kind}", tp, grad_reduce_group)
            for kind, parameter in (("weight", self.norm.weight), ("bias", self.norm.bias))
            if parameter is not None
        ]

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x)


class VocabParallelEmbedding(ShardedModule):
    """This rank's rows of an embedding or output matrix. `weight` includes any padding rows."""

    def __init__(self, name: str, weight: Tensor, vocab_size: int, tp: Group, ends: Group) -> None:
        super().__init__()
        self.tp = tp
        self.weight = nn.Parameter(weight)
        self.first_id = tp.rank * len(weight)
        self.real_rows = min(max(vocab_size - self.first_id, 0), len(weight))
        shape, offset = (vocab_size, weight.shape[1]), (self.first_id, 0)
        self.own_shard_specs = [
            ParamShardSpec(
                self.weight, range(self.real_rows), name, shape, offset, ends.rank == 0, ends
            )
        ]

    def find(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The local row of each id (any row, for another rank's), and whether it is this rank's."""
        rows = ids - self.first_id
        # Spread over all rows: a GPU adds the gradients of one row one after the other.
        wrapped = rows % len(self.weight)
        return wrapped, wrapped == rows

    def forward(self, ids: Tensor) -> Tensor:
        """This rank's share of the embeddings: zero for the ids that others hold."""
        if self.tp.size == 1:
            return embedding_lookup(self.weight, ids)
        rows, here = self.find(ids)
        return embedding_lookup(self.weight, rows) * here[:, None]


def replicated(
    parameter: nn.Parameter, name: str, tp: Group, grad_reduce_group: Group | None
) -> ParamShardSpec:
    """The part for a parameter that every tensor-parallel rank holds whole."""
    shape, offset = tuple(parameter.shape), (0,) * parameter.ndim
    return ParamShardSpec(
        parameter, range(len(parameter)), name, shape, offset, tp.rank == 0, grad_reduce_group
    )


def embedding_lookup(table: nn.Parameter, rows: Tensor) -> Tensor:
    found: Tensor = _EmbeddingLookup.apply(table, rows)
    return found


class _EmbeddingLookup(torch.autograd.Function):
    """`F.embedding`, without a dense gradient the size of the table for every microbatch."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor) -> Tensor:
        ctx.table, ctx.rows = table, rows
        return table.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        accumulate_embedding_grad_(main_grad(ctx.table), ctx.rows, grad)
        return None, None
