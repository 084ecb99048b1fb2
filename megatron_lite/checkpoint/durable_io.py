"""File writes that are synced to the disk or atomic, and streamed writing of safetensors files."""

import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_lite.data.cache import fsync_path
from megatron_lite.errors import StorageError
from megatron_lite.spec.tensors import Shape

EXPORT_FILE_BYTES = 5 * 10**9  # an export starts a new file at about this size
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


def replace_file(path: Path, chunks: Iterable[bytes | memoryview]) -> None:
    """Write a file atomically: a reader finds the old contents or the new."""
    write_file(staging_path(path), chunks)
    with wrap_os_errors("write", path):
        staging_path(path).replace(path)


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


def write_safetensors(
    path: Path, layout: Mapping[str, tuple[torch.dtype, Shape]], pieces: Iterable[Tensor]
) -> None:
    """Stream a safetensors file. The bytes of `pieces`, in order, are those of its tensors."""
    write_file(path, chain([safetensors_header(layout)], map(bytes_of, pieces)))


def bytes_of(tensor: Tensor) -> memoryview:
    """A tensor's bytes: a view if it is contiguous and on the host, and otherwise a copy."""
    return tensor.detach().reshape(-1).cpu().view(torch.uint8).numpy().data


def staging_path(path: Path) -> Path:
    """The hidden name that a file or folder has while it is written."""
    return path.with_name(f".{path.name}.partial")


@contextmanager
def staged(output: Path) -> Iterator[Path]:
    """A hidden folder for an export, which becomes `output` once the block has filled it."""
    staging = staging_path(output)
    shutil.rmtree(staging, ignore_errors=True)
    try:
        yield staging
        with wrap_os_errors("publish", output):
            for path in (*staging.rglob("*"), staging):
                fsync_path(path)
            staging.replace(output)
        sync_folder(output.parent)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def write_json(path: Path, value: dict[str, Any]) -> None:
    write_file(path, [json.dumps(value, indent=2, sort_keys=True).encode(), b"\n"])
