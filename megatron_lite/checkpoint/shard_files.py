"""The tensors of our format: a safetensors file for each rank, and an index of their boxes."""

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
    Region,
    StoredChunk,
    StoredChunks,
    covers,
    shape_difference,
)
from megatron_lite.errors import CheckpointError
from megatron_lite.formats.checked_json import decode_json
from megatron_lite.formats.manifest import Manifest, inside, read_verified
from megatron_lite.parallel.sharded_tensor import ShardedTensor
from megatron_lite.spec.model import Shape

INDEX = "index.json"
BLOCK_BYTES = 2**18  # the unit of verification: a rank reads at most this much beside a slice
_DIGITS = 8  # of one block's checksum


@dataclass(frozen=True)
class Box:
    name: str  # of the logical tensor
    offset: Shape
    size: Shape
    dtype: str
    position: int  # of its first byte in the file
    crc32: str  # of each of its blocks, joined


@dataclass(frozen=True)
class RankFile:
    name: str
    size: int
    header_size: int
    header_crc32: str
    boxes: tuple[Box, ...]


@dataclass(frozen=True)
class Index:
    block_bytes: int
    shapes: dict[str, Shape]
    files: tuple[RankFile, ...]


def write_rank_file(folder: Path, rank: int, shards: Sequence[ShardedTensor]) -> RankFile:
    shards = [shard for shard in shards if shard.tensor.numel()]
    header = durable_io.safetensors_header(
        {_key(shard): (shard.tensor.dtype, tuple(shard.tensor.shape)) for shard in shards}
    )
    boxes = []

    def chunks() -> Iterator[bytes | memoryview]:
        yield header
        position = len(header)
        for shard in shards:
            checksums = []
            # Few and long calls, so that a background save seldom competes for the interpreter.
            for part in shard.tensor.reshape(-1).split(32 * BLOCK_BYTES):
                yield (content := durable_io.bytes_of(part))
                checksums.append(_checksums(content, BLOCK_BYTES))
            size, dtype = tuple(shard.tensor.shape), durable_io.DTYPE_NAMES[shard.tensor.dtype]
            boxes.append(Box(shard.name, shard.offset, size, dtype, position, "".join(checksums)))
            position += shard.tensor.nbytes

    name = f"rank_{rank:05d}.safetensors"
    durable_io.write_file(folder / name, chunks())
    size = len(header) + sum(shard.tensor.nbytes for shard in shards)
    return RankFile(name, size, len(header), _checksums(header, len(header)), tuple(boxes))


def encode_index(folder: Path, shapes: dict[str, Shape], written: Sequence[RankFile]) -> bytes:
    """The index of what the ranks wrote, once it is known to be all there."""
    index = Index(BLOCK_BYTES, shapes, tuple(written))
    _check_index(index, folder / INDEX)
    for file in written:
        if not (folder / file.name).exists():
            raise CheckpointError(
                f"rank 0 cannot see {folder / file.name}; give --save a folder that all nodes share"
            )
    return json.dumps(index, default=vars, separators=(",", ":")).encode()


def parse_index(text: bytes, path: Path) -> Index:
    index = decode_json(Index, text, path)
    _check_index(index, path)
    return index


def open_chunks(folder: Path, manifest: Manifest, expected: Mapping[str, Shape]) -> StoredChunks:
    """The pieces of a checkpoint. Each is verified when, and as far as, it is read."""
    index = parse_index(read_verified(folder, INDEX, manifest.index_sha256), folder / INDEX)
    if difference := shape_difference(index.shapes, expected):
        raise CheckpointError(f"{folder} does not fit its own settings: {difference}")

    @cache
    def checked_path(number: int) -> Path:
        return _check_file(folder, index.files[number])

    def read(number: int, box: Box, region: Region) -> Tensor:
        return _read_box(checked_path(number), box, index.block_bytes, region)

    pieces = defaultdict(list)
    for number, file in enumerate(index.files):
        for box in file.boxes:
            pieces[box.name].append(StoredChunk(box.offset, box.size, partial(read, number, box)))
    return dict(pieces)


def _check_index(index: Index, path: Path) -> None:
    if index.block_bytes <= 0 or index.block_bytes % 8:
        raise CheckpointError(f"{path}: block_bytes must be a positive multiple of 8")
    boxes: dict[str, list[tuple[Shape, Shape]]] = {name: [] for name in index.shapes}
    for file in index.files:
        if not 0 < file.header_size <= file.size:
            raise CheckpointError(f"{path}: the header of {file.name} does not fit in it")
        for box in file.boxes:
            if box.name not in boxes or not _fits(box, file, index.block_bytes):
                raise CheckpointError(f"{path}: a box of {box.name} in {file.name} is malformed")
            boxes[box.name].append((box.offset, box.size))
    for name, shape in index.shapes.items():
        if len(shape) not in (1, 2) or not covers(shape, boxes[name]):
            raise CheckpointError(f"{path}: the boxes of {name} do not cover it exactly once")


def _fits(box: Box, file: RankFile, block_bytes: int) -> bool:
    if box.dtype not in durable_io.DTYPES or len(box.size) not in (1, 2):
        return False
    length = math.prod(box.size) * durable_io.DTYPES[box.dtype].itemsize
    blocks = -(-length // block_bytes)
    return (
        file.header_size <= box.position <= file.size - length
        and len(box.crc32) == _DIGITS * blocks
    )


def _check_file(folder: Path, file: RankFile) -> Path:
    path = inside(folder, file.name)
    with durable_io.wrap_os_errors("read", path):
        if (size := path.stat().st_size) != file.size:
            cause = "truncated" if size < file.size else "damaged"
            raise CheckpointError(f"{path} is {cause}: it has {size} bytes, not {file.size}")
    if _checksums(_read(path, 0, file.header_size), file.header_size) != file.header_crc32:
        raise CheckpointError(f"{path} is damaged: the checksum of its header does not match")
    return path


def _read_box(path: Path, box: Box, block_bytes: int, region: Region) -> Tensor:
    """Read the blocks from a region's first element to its last, and verify them."""
    dtype, strides = durable_io.DTYPES[box.dtype], (*box.size[1:], 1)
    first = sum(edge.start * stride for edge, stride in zip(region, strides, strict=True))
    last = sum((edge.stop - 1) * stride for edge, stride in zip(region, strides, strict=True))
    per_block = block_bytes // dtype.itemsize
    blocks = range(first // per_block, last // per_block + 1)
    start, stop = blocks.start * per_block, min(blocks.stop * per_block, math.prod(box.size))
    content = _read(path, box.position + start * dtype.itemsize, (stop - start) * dtype.itemsize)
    expected = box.crc32[_DIGITS * blocks.start : _DIGITS * blocks.stop]
    if _checksums(content, block_bytes) != expected:
        raise CheckpointError(f"{path} is damaged: a checksum of {box.name} does not match")
    size = [edge.stop - edge.start for edge in region]
    return torch.frombuffer(content, dtype=dtype).as_strided(size, strides, first - start)


def _read(path: Path, position: int, length: int) -> bytearray:
    content = bytearray(length)
    with durable_io.wrap_os_errors("read", path), path.open("rb") as file:
        file.seek(position)
        file.readinto(content)
    return content


def _checksums(content: bytes | bytearray | memoryview, block_bytes: int) -> str:
    view = memoryview(content)
    starts = range(0, len(view), block_bytes)
    return "".join(f"{zlib.crc32(view[start : start + block_bytes]):08x}" for start in starts)


def _key(shard: ShardedTensor) -> str:
    return f"{shard.name}@{','.join(map(str, shard.offset))}"
