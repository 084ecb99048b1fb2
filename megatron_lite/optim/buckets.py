"""Flat buffers for weights and gradients: the units in which data-parallel ranks communicate."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from megatron_lite.kernels.functions import wide
from megatron_lite.kernels.gradients import attach_main_grad
from megatron_lite.parallel.group import Group
from megatron_lite.parallel.sharded_module import Part, Sharded
from megatron_lite.parallel.sharded_tensor import Shard

ALIGNMENT = 64  # in elements; matrix kernels and NCCL are slower on misaligned addresses


@dataclass(frozen=True)
class Piece:
    """The stretch of one part that lies within some range of a bucket."""

    part: Part
    span: slice  # in the bucket
    skipped: int  # elements of the part that come before it


class Bucket:
    """Some parameters laid end to end. They become views of `weights`.

    `share` is this rank's equal slice among the ranks that hold the same weights. It is what the
    rank counts and saves, and under the distributed optimizer all that it updates (`owned`).
    """

    def __init__(self, parts: Sequence[Part], replicas: Group, sharded: bool) -> None:
        self.parts = parts
        self._starts: dict[nn.Parameter, int] = {}
        length = 0
        for parameter in dict.fromkeys(part.parameter for part in parts):
            self._starts[parameter] = length
            length += _round_up(parameter.numel(), ALIGNMENT)
        each = _round_up(math.ceil(length / replicas.size), ALIGNMENT)
        self.share = slice(replicas.rank * each, (replicas.rank + 1) * each)
        self.owned = self.share if sharded else slice(0, each * replicas.size)

        self.weights = parts[0].parameter.new_zeros(each * replicas.size)
        self.grads = torch.zeros_like(self.weights, dtype=wide(self.weights.dtype))
        for parameter, start in self._starts.items():
            span = slice(start, start + parameter.numel())
            parameter.data = self.weights[span].view_as(parameter)
            attach_main_grad(parameter, self.grads[span].view_as(parameter))

        self.has_master = self.weights.dtype != self.grads.dtype
        # What the optimizer keeps for the owned range. The weights are named by "".
        self.state = {"": self.owned_zeros() if self.has_master else self.weights[self.owned]}

    def owned_zeros(self) -> Tensor:
        return torch.zeros_like(self.grads[self.owned])

    def pieces(self, within: slice) -> Iterator[Piece]:
        for part in self.parts:
            width = math.prod(part.parameter.shape[1:])
            first = self._starts[part.parameter] + part.rows.start * width
            start, stop = max(first, within.start), min(first + len(part.rows) * width, within.stop)
            if start < stop:
                yield Piece(part, slice(start, stop), start - first)

    def unique_pieces(self) -> Iterator[Piece]:
        """Over all ranks, these hold each element of the model exactly once."""
        return (piece for piece in self.pieces(self.share) if piece.part.primary)

    def view(self, state: str, piece: Piece) -> Tensor:
        origin = self.owned.start
        return self.state[state][piece.span.start - origin : piece.span.stop - origin]

    def shards(self, state: str, unique: bool) -> Iterator[Shard]:
        for piece in self.unique_pieces() if unique else self.pieces(self.owned):
            yield from boxes(piece, self.view(state, piece), f"{state}." if state else "")


def boxes(piece: Piece, values: Tensor, prefix: str = "") -> Iterator[Shard]:
    """Describe one value for each element of a piece as boxes of the logical tensor."""
    part = piece.part
    rows = part.parameter.detach()[part.rows.start : part.rows.stop]
    return Shard(prefix + part.name, part.shape, part.offset, rows).flat_range(
        piece.skipped, values
    )


def fill_buckets(blocks: Sequence[Sharded], size: int, ends: Group) -> list[list[Part]]:
    """Group parts in the order in which backward completes them, about `size` elements each.

    An embedding that is tied across the pipeline's `ends` gets a bucket to itself, so that both
    ends cut it into the same shares.
    """
    buckets: list[list[Part]] = []
    room = 0
    for block in reversed(blocks):
        parts = block.parts()
        if tied := [part for part in parts if part.summed_over is ends and ends.size > 1]:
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
