"""The files of a `torch_dist` checkpoint, which are torch.distributed.checkpoint's.

Reading runs no code from the files, and writing holds one chunk at a time. torch's own reader
unpickles freely, and its writer keeps the tensors of a file until that file is complete.
"""

import io
import json
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from megatron_lite.checkpoint.chunks import covers_once
from megatron_lite.checkpoint.durable_io import write_file
from megatron_lite.errors import CheckpointError, ConfigError, StorageError
from megatron_lite.formats.checked_json import read_bytes
from megatron_lite.formats.manifest import inside
from megatron_lite.formats.storage import read_range
from megatron_lite.spec.tensors import Shape

INDEX = ".metadata"
_BACKENDS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}
_ALLOWED_GLOBALS = re.compile(
    r"torch\.distributed\.checkpoint\.(metadata|planner|filesystem)\.\w+"
    r"|torch\.serialization\._get_layout|torch\.(b?float\w+|u?int\d+|bool)"
    r"|megatron\.core\.dist_checkpointing\.strategies\.torch\.MCore(Metadata|SavePlan)"
    r"|pathlib\.(_local\.)?(Pure)?PosixPath"
)
_NOT_WEIGHTS = re.compile(r"^(chained_\d+\.)?optimizer\.|_extra_state")


@dataclass(frozen=True)
class SavedChunk:
    """Where one chunk of a tensor is stored: a `torch.save` archive inside a larger file."""

    offset: Shape
    size: Shape
    path: Path
    position: int
    length: int


_SavedTensor = tuple[Shape, list[SavedChunk]]


@dataclass(frozen=True)
class Entry:
    """What to write under a key: an object, or one chunk of a tensor."""

    key: str
    value: Any
    box: tuple[Shape, Shape] | None = None  # of a chunk: the whole tensor's shape, and its offset


def write_checkpoint(
    folder: Path, entries: Iterable[Entry], common: dict[str, Any], file_bytes: int
) -> None:
    """Write the entries in files of about `file_bytes`, and `common`, the unsharded state."""
    from torch.distributed.checkpoint import filesystem, metadata  # slow to import

    index, remaining = metadata.Metadata({}, storage_data={}, version="1.0.0"), iter(entries)

    def describe(entry: Entry) -> metadata.MetadataIndex:
        described = index.state_dict_metadata
        if entry.box is None:
            described[entry.key] = metadata.BytesStorageMetadata()
            return metadata.MetadataIndex(entry.key)
        shape, offset = map(torch.Size, entry.box)
        tensor = metadata.TensorStorageMetadata(
            metadata.TensorProperties(entry.value.dtype), shape, []
        )
        tensor = cast(metadata.TensorStorageMetadata, described.setdefault(entry.key, tensor))
        tensor.chunks.append(metadata.ChunkStorageMetadata(offset, entry.value.shape))
        return metadata.MetadataIndex(entry.key, offset)

    def content(name: str, first: Entry) -> Iterator[memoryview]:
        position = 0
        for entry in chain([first], remaining):
            saved = _saved(entry.value)
            yield saved
            index.storage_data[describe(entry)] = filesystem._StorageInfo(
                name, position, len(saved)
            )
            if (position := position + len(saved)) >= file_bytes:
                return

    for number, first in enumerate(remaining):
        write_file(folder / (name := f"__0_{number}.distcp"), content(name, first))
    write_file(folder / INDEX, [pickle.dumps(index)])
    write_file(folder / "common.pt", [_saved(common)])
    write_file(folder / "metadata.json", [json.dumps(_BACKENDS).encode()])


def _saved(value: object) -> memoryview:
    torch.save(value, buffer := io.BytesIO())
    return buffer.getbuffer()


def load_chunk(chunk: SavedChunk) -> Tensor:
    try:
        content = io.BytesIO(read_range(chunk.path, chunk.position, chunk.length))
        with zipfile.ZipFile(content) as archive:  # torch writes these checksums, and ignores them
            if any(entry.CRC for entry in archive.infolist()) and archive.testzip():
                raise ValueError("a checksum does not match")
        content.seek(0)
        tensor: Tensor = torch.load(content, map_location="cpu", weights_only=True)
        if not tensor.is_floating_point():
            raise ValueError(f"its type is {tensor.dtype}")
        return tensor.reshape(chunk.size)
    except StorageError:
        raise
    except Exception as error:  # bad bytes surface as almost any exception
        raise CheckpointError(
            f"cannot read the tensor at byte {chunk.position} of {chunk.path}, which is missing, "
            f"truncated or damaged: {str(error).partition(chr(10))[0]}"
        ) from error


def read_index(folder: Path) -> dict[str, _SavedTensor]:
    """The shape and the chunks of each weight."""
    if any(folder.glob("mp_rank_*")):
        raise ConfigError(
            f"{folder} is in Megatron's older `torch` format; have Megatron save it again with "
            "--ckpt-format torch_dist."
        )
    path = folder / INDEX
    content = read_bytes(path)
    try:
        return dict(_weight_entries(_RestrictedUnpickler(io.BytesIO(content)).load(), folder))
    except Exception as error:  # bad bytes surface as almost any exception
        raise CheckpointError(
            f"{path} is not the index of a torch_dist checkpoint: {error}"
        ) from error


def _weight_entries(metadata: Any, folder: Path) -> Iterator[tuple[str, _SavedTensor]]:
    storage = {(i.fqn, getattr(i, "offset", None)): v for i, v in metadata.storage_data.items()}
    for key, entry in metadata.state_dict_metadata.items():
        if _NOT_WEIGHTS.search(key) or not hasattr(entry, "chunks"):
            continue
        chunks = []
        for chunk in (chunk for chunk in entry.chunks if all(chunk.sizes)):
            info = storage[key, chunk.offsets]
            path = inside(folder, info.relative_path)
            chunks.append(SavedChunk(chunk.offsets, chunk.sizes, path, info.offset, info.length))
        if len(entry.size) > 4 or not covers_once(entry.size, ((c.offset, c.size) for c in chunks)):
            raise ValueError(f"the chunks of {key} do not cover it exactly once")
        yield key, (entry.size, chunks)


class _Placeholder:
    """Replaces every allowed class and function. It stores its state and does nothing else."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


class _RestrictedUnpickler(pickle.Unpickler):
    """An unpickler that imports nothing, so that the pickle cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch", "Size"):
            return lambda values: tuple(map(int, values))
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if _ALLOWED_GLOBALS.fullmatch(f"{module}.{name}"):
            return type(name, (_Placeholder,), {})
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not allowed")
