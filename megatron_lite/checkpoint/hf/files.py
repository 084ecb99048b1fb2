"""Lists the tensors in a Hugging Face model's safetensors files, to be read a slice at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from megatron_lite.checkpoint.chunks import Slices
from megatron_lite.config import ModelSource
from megatron_lite.errors import CheckpointError
from megatron_lite.formats.huggingface import weight_files
from megatron_lite.formats.storage import with_retries
from megatron_lite.spec.tensors import Shape


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    shape: Shape
    dtype: str  # as safetensors names it
    read: Callable[[Slices], Tensor]  # takes a slice for each axis, which lies within it


def list_tensors(source: ModelSource) -> dict[str, StoredTensor]:
    return {key: each for path in weight_files(source) for key, each in tensors_in(path).items()}


def tensors_in(path: Path) -> dict[str, StoredTensor]:
    stored = {}
    with _open_safetensors(path) as file:
        for key in file.offset_keys():
            tensor, read = file.get_slice(key), partial(_read, path, key)
            stored[key] = StoredTensor(path, tuple(tensor.get_shape()), tensor.get_dtype(), read)
    return stored


def _read(path: Path, key: str, slices: Slices) -> Tensor:
    # Map the file again for each read, so that pages already read do not stay in memory.
    with _open_safetensors(path) as file:
        values: Tensor = file.get_slice(key)[slices]
    return values


@contextmanager
def _open_safetensors(path: Path) -> Iterator[Any]:
    def open_file() -> Any:
        with path.open("rb"):  # safetensors reports any failure to open as a missing file
            return safe_open(path, "pt")

    try:
        with with_retries(open_file, path) as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"{path} is unreadable, truncated or damaged: {error}") from error
