"""Pieces: the stored boxes of a logical tensor. Every kind of load fills shards from them."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product

import torch
from torch import Tensor

from megatron_lite.parallel.sharded_tensor import ShardedTensor
from megatron_lite.spec.model import Shape

Region = tuple[slice, ...]

BAND_ELEMENTS = 2**22  # read at a time, so that a load needs little memory besides its shards


@dataclass(frozen=True)
class StoredChunk:
    offset: Shape  # where it begins in the logical tensor
    size: Shape
    read: Callable[[Region], Tensor]  # a region of the piece, counted from its own corner


StoredChunks = Mapping[str, Sequence[StoredChunk]]


def load_shards(shards: Iterable[ShardedTensor], pieces: StoredChunks) -> None:
    """Read into each shard what overlaps it, and nothing else."""
    for shard in shards:
        for piece in pieces[shard.name]:
            for band in _bands(shard, piece):
                values = piece.read(_relative(band, piece.offset))
                shard.tensor.detach()[_relative(band, shard.offset)].copy_(values)


def read_rows(pieces: Sequence[StoredChunk], shape: Shape, rows: range | None = None) -> Tensor:
    rows = range(shape[0]) if rows is None else rows
    values = torch.empty(len(rows), *shape[1:])
    load_shards([ShardedTensor("", shape, (rows.start, 0)[: len(shape)], values)], {"": pieces})
    return values


def move_rows(
    pieces: Iterable[StoredChunk], start: int, count: int, to: int = 0
) -> list[StoredChunk]:
    """`count` rows from `start` on, as the rows from `to` on of another tensor."""
    moved = []
    for piece in pieces:
        first = max(start, piece.offset[0])
        stop = min(start + count, piece.offset[0] + piece.size[0])
        if first < stop:
            offset, size = (first - start + to, *piece.offset[1:]), (stop - first, *piece.size[1:])
            moved.append(StoredChunk(offset, size, _skipping(piece, first - piece.offset[0])))
    return moved


def pad_with_mean_rows(pieces: Sequence[StoredChunk], shape: Shape, rows: int) -> list[StoredChunk]:
    """A matrix grown to `rows` rows. A new token that starts at the mean upsets no prediction."""

    @cache
    def mean() -> Tensor:
        # The bands do not depend on the layout, so neither does the rounding.
        bands = _split(range(shape[0]), shape)
        sums = (read_rows(pieces, shape, band).sum(0, dtype=torch.float64) for band in bands)
        return sum(sums, torch.zeros(shape[1], dtype=torch.float64)) / shape[0]

    size = (rows - shape[0], shape[1])
    return [*pieces, StoredChunk((shape[0], 0), size, lambda region: mean().expand(size)[region])]


def covers(shape: Shape, boxes: Iterable[tuple[Shape, Shape]]) -> bool:
    """Whether boxes, as (offset, size), hold every element of a tensor exactly once.

    A box is a signed sum of the orthants at its corners, and orthants are independent. So the boxes
    add up to the tensor if and only if their corners, less the tensor's own, all cancel.
    """
    corners: Counter[Shape] = Counter()
    signed = [*((1, *box) for box in boxes), (-1, (0,) * len(shape), shape)]
    for sign, offset, size in signed:
        if not len(offset) == len(size) == len(shape) or min(size, default=0) < 0:
            return False
        for far in product((0, 1), repeat=len(shape)):
            corner = tuple(o + s * f for o, s, f in zip(offset, size, far, strict=True))
            corners[corner] += sign * (-1) ** sum(far)
    return not any(corners.values())


def shape_difference(found: Mapping[str, Shape], expected: Mapping[str, Shape]) -> str | None:
    if missing := sorted(expected.keys() - found.keys()):
        return f"it lacks the tensor {missing[0]}{_and_more(missing)}"
    if extra := sorted(found.keys() - expected.keys()):
        return f"it has the tensor {extra[0]}{_and_more(extra)}, for which the model has no place"
    for name, shape in expected.items():
        if found[name] != shape:
            return f"its tensor {name} is {list(found[name])}, and the model's is {list(shape)}"
    return None


def _bands(shard: ShardedTensor, piece: StoredChunk) -> Iterator[list[range]]:
    edges = zip(shard.offset, shard.tensor.shape, piece.offset, piece.size, strict=True)
    overlap = [range(max(a, b), min(a + m, b + n)) for a, m, b, n in edges]
    if all(overlap):
        yield from ([rows, *overlap[1:]] for rows in _split(overlap[0], piece.size))


def _split(rows: range, shape: Shape) -> list[range]:
    step = max(1, BAND_ELEMENTS // math.prod(shape[1:]))
    return [rows[start : start + step] for start in range(0, len(rows), step)]


def _relative(band: Sequence[range], corner: Shape) -> Region:
    return tuple(slice(r.start - at, r.stop - at) for r, at in zip(band, corner, strict=True))


def _skipping(piece: StoredChunk, rows: int) -> Callable[[Region], Tensor]:
    return lambda at: piece.read((slice(at[0].start + rows, at[0].stop + rows), *at[1:]))


def _and_more(names: Sequence[str]) -> str:
    return f" (and {len(names) - 1} more)" if len(names) > 1 else ""
