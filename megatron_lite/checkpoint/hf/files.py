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
from megatron_lite.errors import CheckpointError, ConfigError
from megatron_lite.formats.checked_json import decode_json, read_bytes
from megatron_lite.formats.hub import fetch_file
from megatron_lite.formats.huggingface import MAX_CONFIG_BYTES
from megatron_lite.formats.storage import with_retries
from megatron_lite.spec.tensors import Shape

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = f"{WEIGHTS}.index.json"


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    shape: Shape
    dtype: str  # as safetensors names it
    read: Callable[[Slices], Tensor]  # takes a slice for each axis, which lies within it


@dataclass(frozen=True)
class _WeightsIndex:
    weight_map: dict[str, str]


def list_tensors(source: ModelSource) -> dict[str, StoredTensor]:
    stored = {}
    for path in _weight_files(source):
        with _open_safetensors(path) as file:
            for key in file.offset_keys():
                tensor, read = file.get_slice(key), partial(_read, path, key)
                stored[key] = StoredTensor(
                    path, tuple(tensor.get_shape()), tensor.get_dtype(), read
                )
    return stored


def _read(path: Path, key: str, slices: Slices) -> Tensor:
    # Map the file again for each read, so that pages already read do not stay in memory.
    with _open_safetensors(path) as file:
        values: Tensor = file.get_slice(key)[slices]
    return values


def _weight_files(source: ModelSource) -> list[Path]:
    if whole := fetch_file(source, WEIGHTS):
        return [whole]
    if (path := fetch_file(source, WEIGHTS_INDEX)) is None:
        raise ConfigError(
            f"{source.location} has neither {WEIGHTS} nor {WEIGHTS_INDEX}. Pickled weights are "
            "not read: load the model in transformers and call save_pretrained."
        )
    index = decode_json(_WeightsIndex, read_bytes(path, MAX_CONFIG_BYTES), path)
    files = []
    for name in sorted(set(index.weight_map.values())):
        if (file := fetch_file(source, name)) is None:
            raise CheckpointError(f"{path} names a file that is not available: {name} is missing")
        files.append(file)
    return files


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
