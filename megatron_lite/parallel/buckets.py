"""Flat buffers for weights and gradients: the units in which data-parallel ranks communicate."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from megatron_lite.kernels.functions import accumulation_dtype
from megatron_lite.kernels.gradients import attach_main_grad
from megatron_lite.parallel.group import Group
from megatron_lite.parallel.sharded_module import ParamShardSpec, ShardedModule
from megatron_lite.parallel.sharded_tensor import ShardedTensor

ALIGNMENT = 64  # in elements; matrix kernels and NCCL are slower on misaligned addresses


@dataclass(frozen=True)
class BucketSlice:
    """The stretch of one part that lies within some range of a bucket."""

    part: ParamShardSpec
    span: slice  # in the bucket
    skipped: int  # elements of the part that come before it


class Bucket:
    """Some parameters laid end to end. They become views of `weights`.

    `dp_shard` is this rank's equal slice among the ranks that hold the same weights. It is what the
    rank counts and saves, and under the distributed optimizer all that it updates
    (`optimizer_range`).
    """

    def __init__(self, parts: Sequence[ParamShardSpec], replicas: Group, sharded: bool) -> None:
        self.parts = parts
        self._starts: dict[nn.Parameter, int] = {}
        length = 0
        for parameter in dict.fromkeys(part.parameter for part in parts):
            self._starts[parameter] = length
            length += _round_up(parameter.numel(), ALIGNMENT)
        each = _round_up(math.ceil(length / replicas.size), ALIGNMENT)
        self.dp_shard = slice(replicas.rank * each, (replicas.rank + 1) * each)
        self.optimizer_range = self.dp_shard if sharded else slice(0, each * replicas.size)

        self.weights = parts[0].parameter.new_zeros(each * replicas.size)
        self.grads = torch.zeros_like(self.weights, dtype=accumulation_dtype(self.weights.dtype))
        for parameter, start in self._starts.items():
            span = slice(start, start + parameter.numel())
            parameter.data = self.weights[span].view_as(parameter)
            attach_main_grad(parameter, self.grads[span].view_as(parameter))

        self.has_master = self.weights.dtype != self.grads.dtype
        # What the optimizer keeps for the owned range. The weights are named by "".
        self.state = {
            "": self.owned_zeros() if self.has_master else self.weights[self.optimizer_range]
        }

    def owned_zeros(self) -> Tensor:
        return torch.zeros_like(self.grads[self.optimizer_range])

    def pieces(self, within: slice) -> Iterator[BucketSlice]:
        for part in self.parts:
            width = math.prod(part.parameter.shape[1:])
            first = self._starts[part.parameter] + part.rows.start * width
            start, stop = max(first, within.start), min(first + len(part.rows) * width, within.stop)
            if start < stop:
                yield BucketSlice(part, slice(start, stop), start - first)

    def unique_pieces(self) -> Iterator[BucketSlice]:
        """Over all ranks, these hold each element of the model exactly once."""
        return (piece for piece in self.pieces(self.dp_shard) if piece.part.is_main_replica)

    def view(self, state: str, piece: BucketSlice) -> Tensor:
        origin = self.optimizer_range.start
        return self.state[state][piece.span.start - origin : piece.span.stop - origin]

    def shards(self, state: str, unique: bool) -> Iterator[ShardedTensor]:
        for piece in self.unique_pieces() if unique else self.pieces(self.optimizer_range):
            yield from boxes(piece, self.view(state, piece), f"{state}." if state else "")


def boxes(piece: BucketSlice, values: Tensor, prefix: str = "") -> Iterator[ShardedTensor]:
    """Describe one value for each element of a piece as boxes of the logical tensor."""
    part = piece.part
    rows = part.parameter.detach()[part.rows.start : part.rows.stop]
    return ShardedTensor(prefix + part.name, part.shape, part.offset, rows).flat_range(
        piece.skipped, values
    )


def fill_buckets(
    blocks: Sequence[ShardedModule], size: int, ends: Group
) -> list[list[ParamShardSpec]]:
    """Group parts in the order in which backward completes them, about `size` elements each.

    An embedding that is tied across the pipeline's `ends` gets a bucket to itself, so that both
    ends cut it into the same shares.
    """
    buckets: list[list[ParamShardSpec]] = []
    room = 0
    for block in reversed(blocks):
        parts = block.shard_specs()
        if tied := [part for part in parts if part.grad_reduce_group is ends and ends.size > 1]:
            buckets.append(tied)
            parts, room = [part for part in parts if part not in tied], 0
        if parts and room <= 0:
            buckets.append([])
            room = size
        buckets[-1] += parts
        room -= sum(parameter.numel() for parameter in {part.parameter for part in parts})
    return buckets


def _round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple
