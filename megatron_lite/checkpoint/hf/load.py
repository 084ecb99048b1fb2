"""Reads a Hugging Face model's weights from its safetensors files, a slice at a time."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megatron_lite.checkpoint.chunks import Slices, StoredChunk, StoredChunks, shape_difference
from megatron_lite.checkpoint.durable_io import DTYPES
from megatron_lite.checkpoint.hf.tensors import LM_HEAD, hf_tensors
from megatron_lite.config import ModelConfig, ModelSource
from megatron_lite.errors import CheckpointError, ConfigError
from megatron_lite.formats.checked_json import decode_json, read_bytes
from megatron_lite.formats.hf_families import MODEL_FAMILIES
from megatron_lite.formats.hub import fetch_file
from megatron_lite.formats.huggingface import MAX_CONFIG_BYTES
from megatron_lite.formats.storage import with_retries
from megatron_lite.spec.tensors import Shape

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = f"{WEIGHTS}.index.json"
_BUFFERS = re.compile(r"\.attn\.(masked_)?bias$|\.rotary_emb\.inv_freq$")


@dataclass(frozen=True)
class _WeightsIndex:
    weight_map: dict[str, str]


@dataclass(frozen=True)
class _StoredTensor:
    path: Path
    key: str
    shape: Shape

    def read(self, slices: Slices, index: tuple[int, ...] = (), transposed: bool = False) -> Tensor:
        # Map the file again for each read, so that pages already read do not stay in memory.
        with _open_safetensors(self.path) as file:
            values: Tensor = file.get_slice(self.key)[*index, *slices[:: -1 if transposed else 1]]
        return values.T if transposed else values


def open_huggingface(source: ModelSource, model_type: str, model: ModelConfig) -> StoredChunks:
    """Return the logical tensors' chunks. `model` is what the config.json describes."""
    family = MODEL_FAMILIES[model_type]
    location, stored = source.location, _list_tensors(source, family.prefix)
    spellings = (family, replace(family, tensors=family.tensors | family.other_spelling))
    candidates = (hf_tensors(spelling, model) for spelling in spellings)
    expected = max(candidates, key=lambda tensors: len(tensors.keys() & stored.keys()))
    if model.tied_embeddings and (head := stored.pop(LM_HEAD, None)):
        _check_tied(stored.setdefault(next(iter(expected)), head), head, location)
    if difference := shape_difference(
        {key: tensor.shape for key, tensor in stored.items()},
        {key: tensor.shape for key, tensor in expected.items()},
    ):
        raise CheckpointError(f"{location} does not match its own config.json: {difference}")
    chunks: dict[str, list[StoredChunk]] = {}
    for key, tensor in expected.items():
        for index, fused in tensor.slices.items():
            size = fused.shape[::-1] if fused.transposed else fused.shape
            read = partial(stored[key].read, index=index, transposed=fused.transposed)
            chunks |= fused.split([StoredChunk((0,) * len(size), size, read)])
    return chunks


def _list_tensors(source: ModelSource, prefix: str) -> dict[str, _StoredTensor]:
    stored = {}
    for path in _weight_files(source):
        with _open_safetensors(path) as file:
            for key in [key for key in file.offset_keys() if not _BUFFERS.search(key)]:
                tensor = file.get_slice(key)
                if tensor.get_dtype() not in DTYPES:
                    raise ConfigError(
                        f"{path}: {key} has the type {tensor.get_dtype()}; give a model that is "
                        "not quantized."
                    )
                # A model that was saved without its head has no prefix.
                name = key if key == LM_HEAD or key.startswith(prefix) else prefix + key
                stored[name] = _StoredTensor(path, key, tuple(tensor.get_shape()))
    return stored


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


def _check_tied(embedding: _StoredTensor, head: _StoredTensor, location: str) -> None:
    """Refuse a head that is not the embedding. An untied one differs in any few rows."""
    rows = (slice(0, 64),)
    if not torch.equal(embedding.read(rows).float(), head.read(rows).float()):
        raise ConfigError(
            f"config.json of {location} has tie_word_embeddings = true, but {LM_HEAD} differs "
            "from the embeddings; set it to false."
        )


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
