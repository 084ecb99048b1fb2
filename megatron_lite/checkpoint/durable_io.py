"""File writes that are synced to the disk, and streamed writing of safetensors files."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from megatron_lite.data.cache import fsync_path
from megatron_lite.errors import StorageError
from megatron_lite.spec.tensors import Shape

DTYPES = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@contextmanager
def wrap_os_errors(action: str, path: Path) -> Iterator[None]:
    """Raise an OSError as a StorageError with the path, which a failed write does not name."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot {action} {path}: {error.strerror or error}") from error


def write_file(path: Path, chunks: Iterable[bytes | memoryview]) -> None:
    with wrap_os_errors("write", path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Make the names in a folder durable, as `fsync` on a file does its bytes."""
    with wrap_os_errors("sync", folder):
        fsync_path(folder)


def safetensors_header(tensors: Mapping[str, tuple[torch.dtype, Shape]]) -> bytes:
    """The header for these tensors. The library's writer would need them all in memory at once."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, (dtype, shape) in tensors.items():
        stop = start + math.prod(shape) * dtype.itemsize
        entries[name] = {"dtype": DTYPE_NAMES[dtype], "shape": shape, "data_offsets": [start, stop]}
        start = stop
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def bytes_of(tensor: Tensor) -> memoryview:
    """A tensor's bytes: a view if it is contiguous and on the host, and otherwise a copy."""
    return tensor.detach().reshape(-1).cpu().view(torch.uint8).numpy().data
