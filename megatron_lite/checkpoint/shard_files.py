"""Tensor files of our checkpoint format: a safetensors file per rank, and an index of chunks.

The dataclasses' fields are the keys of `index.json`, which calls a chunk a box. Never rename them.
"""

import json
import math
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

from megatron_lite.checkpoint import durable_io
from megatron_lite.checkpoint.chunks import (
    Slices,
    StoredChunk,
    StoredChunks,
    covers_once,
    shape_difference,
)
from megatron_lite.errors import CheckpointError
from megatron_lite.formats.checked_json import decode_json
from megatron_lite.formats.manifest import Manifest, inside, read_verified
from megatron_lite.formats.storage import is_file, read_range, read_stored
from megatron_lite.parallel.sharded_tensor import ShardedTensor
from megatron_lite.spec.tensors import Shape

INDEX = "index.json"
BLOCK_BYTES = 2**18  # each block has a checksum, so a read is rounded out to whole blocks
_CRC_DIGITS = 8  # hexadecimal digits in one block's checksum


@dataclass(frozen=True)
class ChunkEntry:
    """One chunk's place in its logical tensor and in its rank's file."""

    name: str  # of the logical tensor
    offset: Shape
    size: Shape
    dtype: str
    position: int  # of its first byte in the file
    crc32: str  # its blocks' checksums, concatenated


@dataclass(frozen=True)
class RankFile:
    name: str
    size: int
    header_size: int
    header_crc32: str
    boxes: tuple[ChunkEntry, ...]


@dataclass(frozen=True)
class ChunkIndex:
    """The contents of `index.json`: every logical tensor's shape, and every rank's chunks."""

    block_bytes: int
    shapes: dict[str, Shape]
    files: tuple[RankFile, ...]


def write_rank_file(folder: Path, rank: int, shards: Sequence[ShardedTensor]) -> RankFile:
    shards = [shard for shard in shards if shard.tensor.numel()]
    header = durable_io.safetensors_header(
        {_tensor_key(s): (s.tensor.dtype, tuple(s.tensor.shape)) for s in shards}
    )
    boxes = []

    def contents() -> Iterator[bytes | memoryview]:
        yield header
        position = len(header)
        for shard in shards:
            crc32 = ""
            # Write in few, large calls, so that a background save rarely competes for the GIL.
            for part in shard.tensor.reshape(-1).split(32 * BLOCK_BYTES):
                yield (content := durable_io.bytes_of(part))
                crc32 += _checksums(content, BLOCK_BYTES)
            size, dtype = tuple(shard.tensor.shape), durable_io.DTYPE_NAMES[shard.tensor.dtype]
            boxes.append(ChunkEntry(shard.name, shard.offset, size, dtype, position, crc32))
            position += shard.tensor.nbytes

    name = f"rank_{rank:05d}.safetensors"
    durable_io.write_file(folder / name, contents())
    size = len(header) + sum(shard.tensor.nbytes for shard in shards)
    return RankFile(name, size, len(header), _checksums(header, len(header)), tuple(boxes))


def encode_index(folder: Path, shapes: dict[str, Shape], written: Sequence[RankFile]) -> bytes:
    """Serialize the index, after checking that the ranks' files exist and cover every tensor."""
    index = ChunkIndex(BLOCK_BYTES, shapes, tuple(written))
    _check_index(index, folder / INDEX)
    for file in written:
        if not is_file(folder / file.name):
            raise CheckpointError(
                f"rank 0 cannot see {folder / file.name}; give --save a folder that all nodes share"
            )
    return json.dumps(index, default=vars, separators=(",", ":")).encode()


def parse_index(text: bytes, path: Path) -> ChunkIndex:
    index = decode_json(ChunkIndex, text, path)
    _check_index(index, path)
    return index


def open_chunks(folder: Path, manifest: Manifest, expected: Mapping[str, Shape]) -> StoredChunks:
    """Return a checkpoint's chunks. Checksums are verified on reading, for the blocks read."""
    index = parse_index(read_verified(folder, INDEX, manifest.index_sha256), folder / INDEX)
    if difference := shape_difference(index.shapes, expected):
        raise CheckpointError(f"{folder} does not match its own settings: {difference}")

    @cache
    def checked_path(number: int) -> Path:
        return _check_file(folder, index.files[number])

    def read(number: int, chunk: ChunkEntry, slices: Slices) -> Tensor:
        return _read_chunk(checked_path(number), chunk, index.block_bytes, slices)

    chunks = defaultdict(list)
    for number, file in enumerate(index.files):
        for chunk in file.boxes:
            reader = partial(read, number, chunk)
            chunks[chunk.name].append(StoredChunk(chunk.offset, chunk.size, reader))
    return dict(chunks)


def _check_index(index: ChunkIndex, path: Path) -> None:
    if index.block_bytes <= 0 or index.block_bytes % 8:
        raise CheckpointError(f"{path}: block_bytes must be a positive multiple of 8")
    boxes: dict[str, list[tuple[Shape, Shape]]] = {name: [] for name in index.shapes}
    for file in index.files:
        if not 0 < file.header_size <= file.size:
            raise CheckpointError(f"{path}: the header of {file.name} does not fit in it")
        for chunk in file.boxes:
            if chunk.name not in boxes or not _lies_in_file(chunk, file, index.block_bytes):
                raise CheckpointError(f"{path}: a box of {chunk.name} in {file.name} is malformed")
            boxes[chunk.name].append((chunk.offset, chunk.size))
    for name, shape in index.shapes.items():
        if len(shape) not in (1, 2) or not covers_once(shape, boxes[name]):
            raise CheckpointError(f"{path}: the boxes of {name} do not cover it exactly once")


def _lies_in_file(chunk: ChunkEntry, file: RankFile, block_bytes: int) -> bool:
    if chunk.dtype not in durable_io.DTYPES or len(chunk.size) not in (1, 2):
        return False
    length = math.prod(chunk.size) * durable_io.DTYPES[chunk.dtype].itemsize
    blocks = -(-length // block_bytes)
    return (
        file.header_size <= chunk.position <= file.size - length
        and len(chunk.crc32) == _CRC_DIGITS * blocks
    )


def _check_file(folder: Path, file: RankFile) -> Path:
    path = inside(folder, file.name)
    if (size := read_stored(path.stat, path).st_size) != file.size:
        cause = "truncated" if size < file.size else "damaged"
        raise CheckpointError(f"{path} is {cause}: it has {size} bytes, not {file.size}")
    if _checksums(read_range(path, 0, file.header_size), file.header_size) != file.header_crc32:
        raise CheckpointError(f"{path} is damaged: the checksum of its header does not match")
    return path


def _read_chunk(path: Path, chunk: ChunkEntry, block_bytes: int, slices: Slices) -> Tensor:
    """Read and verify the blocks from a slice's first element to its last."""
    dtype, strides = durable_io.DTYPES[chunk.dtype], (*chunk.size[1:], 1)
    first = sum(axis.start * stride for axis, stride in zip(slices, strides, strict=True))
    last = sum((axis.stop - 1) * stride for axis, stride in zip(slices, strides, strict=True))
    width, per_block = dtype.itemsize, block_bytes // dtype.itemsize
    blocks = range(first // per_block, last // per_block + 1)
    start, stop = blocks.start * per_block, min(blocks.stop * per_block, math.prod(chunk.size))
    content = read_range(path, chunk.position + start * width, (stop - start) * width)
    expected = chunk.crc32[_CRC_DIGITS * blocks.start : _CRC_DIGITS * blocks.stop]
    if _checksums(content, block_bytes) != expected:
        raise CheckpointError(f"{path} is damaged: a checksum of {chunk.name} does not match")
    size = [axis.stop - axis.start for axis in slices]
    return torch.frombuffer(content, dtype=dtype).as_strided(size, strides, first - start)


def _checksums(content: bytes | bytearray | memoryview, block_bytes: int) -> str:
    view = memoryview(content)
    starts = range(0, len(view), block_bytes)
    return "".join(f"{zlib.crc32(view[start : start + block_bytes]):08x}" for start in starts)


def _tensor_key(shard: ShardedTensor) -> str:
    return f"{shard.name}@{','.join(map(str, shard.offset))}"
