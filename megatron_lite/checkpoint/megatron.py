"""Reads the weights of Megatron's `torch_dist` checkpoints, without Megatron or running code."""

import io
import math
import pickle
import re
import zipfile
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import chain, product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_lite.arguments.moe import MAX_EXPERTS_IN_ALL_LAYERS
from megatron_lite.checkpoint.chunks import (
    FusedTensor,
    Slices,
    StoredChunk,
    StoredChunks,
    covers_once,
    shape_difference,
)
from megatron_lite.config import ModelConfig
from megatron_lite.errors import CheckpointError, ConfigError, StorageError
from megatron_lite.formats.checked_json import read_bytes
from megatron_lite.formats.hf_keys import MAX_LAYERS
from megatron_lite.formats.manifest import inside
from megatron_lite.formats.storage import read_range
from megatron_lite.spec.model import ModelSpec, Shape, model_spec

_ALLOWED_GLOBALS = re.compile(
    r"torch\.distributed\.checkpoint\.(metadata|planner|filesystem)\.\w+"
    r"|torch\.serialization\._get_layout|torch\.(b?float\w+|u?int\d+|bool)"
    r"|megatron\.core\.dist_checkpointing\.strategies\.torch\.MCore(Metadata|SavePlan)"
    r"|pathlib\.(_local\.)?PosixPath"
)
_NOT_WEIGHTS = re.compile(r"^(chained_\d+\.)?optimizer\.|_extra_state")
# Where a key lacks the number of its layer or expert, as those are stacked along leading axes.
_STACKED = re.compile(r"(?:(?<=^decoder\.layers\.)|(?<=\.experts\.experts\.))(?=\D)")
# Transformer Engine's name for the norm before experts, and the one that all other layers use.
_NORM_NAMES = (".pre_mlp_layernorm.", ".mlp.linear_fc1.layer_norm_")
_PREFIXES = {
    "embedding.word.": "embedding.word_embeddings.",
    "embedding.position.": "embedding.position_embeddings.",
    "final_norm.": "decoder.final_layernorm.",
    "output.": "output_layer.",
    "attention_norm.": "self_attention.linear_qkv.layer_norm_",
    **{f"attention.{name}.": "self_attention.linear_qkv." for name in "qkv"},
    "attention.q_norm.": "self_attention.q_layernorm.",
    "attention.k_norm.": "self_attention.k_layernorm.",
    "attention.proj.": "self_attention.linear_proj.",
    "mlp_norm.": "mlp.linear_fc1.layer_norm_",
    "mlp.router.": "mlp.router.",
    "mlp.shared_gate.": "mlp.shared_experts.gate_",
    **{
        f"{ours}.{matrix}.": f"{theirs}.linear_{fc}."
        for ours, theirs in (
            ("mlp", "mlp"),
            ("mlp.experts.{}", "mlp.experts.experts.{}"),
            ("mlp.shared_expert", "mlp.shared_experts"),
        )
        for matrix, fc in (("gate", "fc1"), ("up", "fc1"), ("down", "fc2"))
    },
}


@dataclass(frozen=True)
class _SavedChunk:
    """Where one chunk of a tensor is stored: a `torch.save` archive inside a larger file."""

    offset: Shape
    size: Shape
    path: Path
    position: int
    length: int


_SavedTensor = tuple[Shape, list[_SavedChunk]]


def open_megatron(folder: Path, model: ModelConfig) -> tuple[StoredChunks, int]:
    """Return the logical tensors' chunks, and the number of rows in the stored embeddings."""
    shapes, stored = _unstack(_read_metadata(folder))
    rows = shapes.get("embedding.word_embeddings.weight", (model.vocab_size,))[0]
    fused = _megatron_tensors(model_spec(replace(model, vocab_size=rows)))
    expected = {key: tensor.shape for key, tensor in fused.items()}
    if difference := shape_difference(shapes, expected):
        raise ConfigError(
            f"{folder} is not the model that the flags describe: {difference}. Give the "
            "architecture flags that it was trained with."
        )
    parts = (tensor.split(stored[key]).items() for key, tensor in fused.items())
    return dict(chain.from_iterable(parts)), rows


def _megatron_tensors(spec: ModelSpec) -> dict[str, FusedTensor]:
    # Megatron orders QKV rows by query group: its query heads, its key head, its value head.
    attentions = [layer.attention for layer in spec.layers]
    groups = {param: a.num_query_groups for a in attentions for param in (a.q.weight, a.q.bias)}
    fused: dict[str, FusedTensor] = {}
    for name, param in spec.parameters.items():
        layer, module, kind = re.split(r"^(layers\.\d+\.)?(.*\.)", name)[1:]
        prefix = _PREFIXES[re.sub(r"\d+", "{}", module)].format(*re.findall(r"\d+", module))
        key = (f"decoder.{layer}" if layer else "") + prefix + kind
        fused.setdefault(key, FusedTensor([], groups.get(param, 1))).parts.append(param)
    return fused


def _unstack(stored: dict[str, _SavedTensor]) -> tuple[dict[str, Shape], StoredChunks]:
    """Split tensors that Megatron stacks over layers or experts into one key for each."""
    load = lru_cache(maxsize=1)(_load_chunk)

    def read(chunk: _SavedChunk, index: Shape, slices: Slices) -> Tensor:
        return load(chunk)[index][slices]

    shapes, by_key = {}, defaultdict(list)
    for key, (shape, chunks) in stored.items():
        *stems, rest = _STACKED.split(key.replace(*_NORM_NAMES))
        axes = len(stems)
        for chunk in chunks:
            for index in product(*map(range, chunk.size[:axes])):
                numbered = zip(stems, chunk.offset, index, strict=False)
                name = "".join(f"{stem}{first + n}." for stem, first, n in numbered) + rest
                reader = partial(read, chunk, index)
                shapes[name] = shape[axes:]
                by_key[name].append(StoredChunk(chunk.offset[axes:], chunk.size[axes:], reader))
    return shapes, by_key


def _load_chunk(chunk: _SavedChunk) -> Tensor:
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


def _read_metadata(folder: Path) -> dict[str, _SavedTensor]:
    if any(folder.glob("mp_rank_*")):
        raise ConfigError(
            f"{folder} is in Megatron's older `torch` format; have Megatron save it again with "
            "--ckpt-format torch_dist."
        )
    path = folder / ".metadata"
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
            chunks.append(_SavedChunk(chunk.offsets, chunk.sizes, path, info.offset, info.length))
        if len(entry.size) > 4 or not covers_once(entry.size, ((c.offset, c.size) for c in chunks)):
            raise ValueError(f"the chunks of {key} do not cover it exactly once")
        axes = len(_STACKED.findall(key))
        limit = MAX_EXPERTS_IN_ALL_LAYERS if ".experts." in key else MAX_LAYERS
        if not 0 < math.prod(entry.size[:axes]) <= limit:
            raise ValueError(f"{key} must stack from 1 to {limit} layers or experts")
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
