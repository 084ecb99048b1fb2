"""Stored chunks of logical tensors, as in torch.distributed.checkpoint. All loaders yield them."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import groupby, product

import torch
from torch import Tensor

from megatron_lite.parallel.sharded_tensor import ShardedTensor
from megatron_lite.spec.tensors import ParamSpec, Shape

Slices = tuple[slice, ...]

READ_ELEMENTS = 2**22  # the most read at a time, so a load needs little extra memory


@dataclass(frozen=True)
class StoredChunk:
    """A rectangular block of a logical tensor, read from its file on demand."""

    offset: Shape  # where it begins in the logical tensor
    size: Shape
    read: Callable[[Slices], Tensor]  # reads a slice, indexed from the chunk's own offset


StoredChunks = Mapping[str, Sequence[StoredChunk]]  # by logical tensor name


@dataclass(frozen=True)
class FusedTensor:
    """A tensor of another format, which holds logical tensors concatenated along their rows."""

    parts: list[ParamSpec]
    groups: int = 1  # its rows hold the first 1/groups of every part, then the second, and so on
    transposed: bool = False

    @property
    def shape(self) -> Shape:
        joined = (sum(part.shape[0] for part in self.parts), *self.parts[0].shape[1:])
        return joined[::-1] if self.transposed else joined

    def split(self, chunks: Sequence[StoredChunk]) -> dict[str, list[StoredChunk]]:
        """Turn this tensor's chunks, given untransposed, into the chunks of its parts."""
        by_name: dict[str, list[StoredChunk]] = {part.name: [] for part in self.parts}
        start = 0
        for group, part in product(range(self.groups), self.parts):
            count = part.shape[0] // self.groups
            by_name[part.name] += narrow(chunks, 0, start, count, group * count)
            start += count
        return by_name


def load_shards(shards: Iterable[ShardedTensor], chunks: StoredChunks) -> None:
    """Fill each shard from the chunks that overlap it, reading only the overlap."""
    for shard in shards:
        for chunk in chunks[shard.name]:
            for block in _overlap_blocks(shard, chunk):
                values = chunk.read(_relative(block, chunk.offset))
                shard.tensor.detach()[_relative(block, shard.offset)].copy_(values)


def read_rows(chunks: Sequence[StoredChunk], shape: Shape, rows: range | None = None) -> Tensor:
    rows = range(shape[0]) if rows is None else rows
    values = torch.empty(len(rows), *shape[1:])
    load_shards([ShardedTensor("", shape, (rows.start, 0)[: len(shape)], values)], {"": chunks})
    return values


def narrow(
    chunks: Iterable[StoredChunk], axis: int, start: int, count: int, new_start: int = 0
) -> Iterator[StoredChunk]:
    """`torch.narrow` of a stored tensor, placed at `new_start` along that axis of another."""
    for chunk in chunks:
        first = max(start, chunk.offset[axis])
        stop = min(start + count, chunk.offset[axis] + chunk.size[axis])
        if first < stop:
            offset, size = list(chunk.offset), list(chunk.size)
            offset[axis], size[axis] = first - start + new_start, stop - first
            read = partial(_read_from, chunk, axis, first - chunk.offset[axis])
            yield replace(chunk, offset=tuple(offset), size=tuple(size), read=read)


def with_mean_rows(
    chunks: Sequence[StoredChunk], shape: Shape, new_rows: Iterable[range]
) -> list[StoredChunk]:
    """Fill `new_rows` with the mean of a matrix's first `shape[0]` rows.

    New tokens then barely change predictions. The new chunks come last, and so are loaded last.
    """

    @cache
    def mean() -> Tensor:
        # The blocks are the same in every layout, so the rounding is too.
        blocks = _row_blocks(range(shape[0]), shape)
        sums = (read_rows(chunks, shape, block).sum(0, dtype=torch.float64) for block in blocks)
        return sum(sums, torch.zeros(shape[1], dtype=torch.float64)) / shape[0]

    def filled(rows: range) -> StoredChunk:
        size = (len(rows), shape[1])
        return StoredChunk((rows.start, 0), size, lambda slices: mean().expand(size)[slices])

    return [*chunks, *map(filled, new_rows)]


def count_rows(chunks: Sequence[StoredChunk]) -> int:
    return max(chunk.offset[0] + chunk.size[0] for chunk in chunks)


def moved_rows(
    chunks: Sequence[StoredChunk], moves: Iterable[tuple[int, int]]
) -> Iterator[StoredChunk]:
    """Some rows of a stored matrix as rows of another. Each move is (old row, new row)."""
    for _, run in groupby(enumerate(moves), lambda m: (m[1][0] - m[0], m[1][1] - m[0])):
        (old, new), *rest = (move for _, move in run)
        yield from narrow(chunks, 0, old, 1 + len(rest), new)


def read_box(chunks: Sequence[StoredChunk], slices: Slices) -> Tensor:
    """A block of a stored matrix, in fp64."""
    values = torch.empty([axis.stop - axis.start for axis in slices], dtype=torch.float64)
    corner = tuple(axis.start for axis in slices)
    load_shards([ShardedTensor("", (), corner, values)], {"": chunks})
    return values


def select_rows(chunks: Sequence[StoredChunk], rows: Iterable[int]) -> list[StoredChunk]:
    """`matrix[rows]` of a stored matrix."""
    return list(moved_rows(chunks, ((old, new) for new, old in enumerate(rows))))


def zero_chunk(offset: Shape, size: Shape) -> StoredChunk:
    return StoredChunk(offset, size, torch.zeros(()).expand(size).__getitem__)


def covers_once(shape: Shape, boxes: Iterable[tuple[Shape, Shape]]) -> bool:
    """Whether boxes, given as (offset, size), hold every element of a tensor exactly once.

    By inclusion-exclusion, a box is a signed sum of the orthants at its corners. Orthants are
    linearly independent, so the boxes tile the tensor exactly when their corners cancel its own.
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
    """Describe the first missing, extra or misshapen tensor, or return None if all match."""
    if missing := sorted(expected.keys() - found.keys()):
        return f"it lacks the tensor {missing[0]}{_and_more(missing)}"
    if extra := sorted(found.keys() - expected.keys()):
        return f"it has the tensor {extra[0]}{_and_more(extra)}, which the model does not have"
    for name, shape in expected.items():
        if found[name] != shape:
            return f"its tensor {name} is {list(found[name])}, and the model's is {list(shape)}"
    return None


def _overlap_blocks(shard: ShardedTensor, chunk: StoredChunk) -> Iterator[list[range]]:
    edges = zip(shard.offset, shard.tensor.shape, chunk.offset, chunk.size, strict=True)
    overlap = [range(max(a, b), min(a + m, b + n)) for a, m, b, n in edges]
    if all(overlap):
        yield from ([rows, *overlap[1:]] for rows in _row_blocks(overlap[0], chunk.size))


def _row_blocks(rows: range, shape: Shape) -> list[range]:
    step = max(1, READ_ELEMENTS // math.prod(shape[1:]))
    return [rows[start : start + step] for start in range(0, len(rows), step)]


def _relative(block: Sequence[range], corner: Shape) -> Slices:
    return tuple(slice(r.start - at, r.stop - at) for r, at in zip(block, corner, strict=True))


def _read_from(chunk: StoredChunk, axis: int, start: int, slices: Slices) -> Tensor:
    moved = slice(slices[axis].start + start, slices[axis].stop + start)
    return chunk.read((*slices[:axis], moved, *slices[axis + 1 :]))


def _and_more(names: Sequence[str]) -> str:
    return f" (and {len(names) - 1} more)" if len(names) > 1 else ""
