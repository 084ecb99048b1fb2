"""Which rank orthogonalises each of Muon's matrices and when, and where its pieces lie.

These are pure functions of the layout, so all ranks reach the same plan without talking.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from megatron_lite.spec.muon import ROUND_ELEMENTS, Matrix
from megatron_lite.spec.tensors import ParamSpec


class Place(NamedTuple):
    """Where a tensor's TP shard lies in a bucket that the replicas cut into equal slices."""

    start: int
    slice_length: int
    holders: Sequence[int]  # the replica that holds each slice


class Piece(NamedTuple):
    """A run of elements of one tensor that one rank holds."""

    tensor: ParamSpec
    replica: int
    tp_rank: int
    is_copy: bool  # a lower TP rank holds the same elements
    in_bucket: slice
    in_matrix: slice  # of the matrix's TP shards, each flattened, laid end to end


def assign_rounds(
    matrices: Sequence[Matrix], ranks: int, budget: int = ROUND_ELEMENTS
) -> list[list[tuple[int, Matrix]]]:
    """Give each matrix an owner, and a round in which that owner works on it.

    The costliest go first, each to the rank with the least work so far. So ranks' totals differ by
    at most one matrix after every round, and matrices of one shape come together. In a round a rank
    has at most `budget` elements, or as many as the largest matrix has.
    """
    budget = max([budget, *(matrix.size for matrix in matrices)])
    loads = [(0, rank) for rank in range(ranks)]
    rounds: list[list[tuple[int, Matrix]]] = []
    room = [0] * ranks
    for matrix in sorted(matrices, key=lambda matrix: (-matrix.cost, matrix.shape)):
        load, owner = loads[0]
        heapq.heapreplace(loads, (load + matrix.cost, owner))
        if matrix.size > room[owner]:
            rounds.append([])
            room = [budget] * ranks
        room[owner] -= matrix.size
        rounds[-1].append((owner, matrix))
    return rounds


def pieces_of(matrix: Matrix, tp: int, places: Sequence[Place]) -> Iterator[Piece]:
    """`places` are those of the matrix's parts. The pieces that are no copies cover it once."""
    origin = 0
    for part, (start, length, holders) in zip(matrix.parts, places, strict=True):
        size, shards = math.prod(part.local_shape(tp)), part.tp_shards(tp)
        copies, in_block = tp // shards, shards // matrix.blocks
        for shard in range(matrix.block * in_block, (matrix.block + 1) * in_block):
            for index in range(start // length, (start + size - 1) // length + 1):
                low, high = max(start, index * length), min(start + size, (index + 1) * length)
                spans = slice(low, high), slice(origin + low - start, origin + high - start)
                for copy in range(copies):
                    yield Piece(part, holders[index], shard * copies + copy, copy > 0, *spans)
            origin += size
