"""Exports a checkpoint as a folder that transformers loads, one tensor at a time."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from megatron_lite.checkpoint import durable_io
from megatron_lite.checkpoint.blocks import check_exportable
from megatron_lite.checkpoint.chunks import FusedTensor, StoredChunks, read_rows
from megatron_lite.checkpoint.durable_io import staged, write_json
from megatron_lite.checkpoint.hf.architectures import (
    ExportTarget,
    choose_target,
    config_json,
    export_notices,
)
from megatron_lite.checkpoint.hf.export_tokenizer import (
    NO_ORIGIN,
    check_auto_tokenizer,
    write_tokenizer,
)
from megatron_lite.checkpoint.hf.tensors import hf_tensors, mtp_copies
from megatron_lite.checkpoint.lora.base import merged_for_export
from megatron_lite.config import ModelConfig
from megatron_lite.formats.hf_families import MODEL_FAMILIES
from megatron_lite.formats.huggingface import WEIGHTS, WEIGHTS_INDEX
from megatron_lite.formats.lora_base import BaseSearch
from megatron_lite.formats.manifest import (
    Manifest,
    read_manifest,
    stored_tokenizer,
)
from megatron_lite.spec.attention import AttentionSpec
from megatron_lite.spec.model import model_spec
from megatron_lite.spec.rotary import has_rope
from megatron_lite.spec.tensors import ParamSpec

_Reader = Callable[[ParamSpec], Tensor]
RowConverter = Callable[[ParamSpec, Tensor], Tensor]


def export_huggingface(
    folder: Path,
    output: Path,
    say: Callable[[str], None],
    dtype: str | None = None,
    file_bytes: int = durable_io.EXPORT_FILE_BYTES,
    search: BaseSearch | None = None,
) -> ExportTarget:
    """Write `output` atomically, with any adapter merged. `dtype` defaults to that of training."""
    manifest = read_manifest(folder)
    check_exportable(manifest, folder)
    chunks = merged_for_export(folder, manifest, dtype, search, say)
    with staged(output) as staging:
        return write_model(staging, chunks, folder, manifest, say, dtype, file_bytes)


def write_model(
    output: Path,
    chunks: StoredChunks,
    folder: Path,
    manifest: Manifest,
    say: Callable[[str], None],
    dtype: str | None,
    file_bytes: int = durable_io.EXPORT_FILE_BYTES,
) -> ExportTarget:
    """Write these weights, with the settings and the tokenizer of the checkpoint in `folder`."""
    model, origin = manifest.settings.model, manifest.huggingface or NO_ORIGIN
    target = choose_target(model, origin.config.get("model_type"))
    for notice in export_notices(model, target):
        say(notice)
    dtype = dtype or manifest.settings.dtype
    read = _converting_reader(chunks, model, target.model)
    _write_weights(output, read, target, getattr(torch, dtype), file_bytes)
    tokens = write_tokenizer(output, folder, manifest, say)
    config = config_json(target, origin.config) | {"dtype": dtype, "torch_dtype": dtype}
    config |= tokens | {"eos_token_id": tokens["eos_token_id"][0]}
    write_json(output / "config.json", config)
    if manifest.tokenizer.tokenizer_type != "NullTokenizer":
        check_auto_tokenizer(output, stored_tokenizer(folder, manifest), target, say)
    return target


def _write_weights(
    folder: Path, read: _Reader, target: ExportTarget, dtype: torch.dtype, file_bytes: int
) -> None:
    def content(keys: list[str]) -> Iterator[Tensor]:
        for key in keys:
            for fused in tensors[key].slices.values():
                yield from fuse(fused, read, dtypes[key])

    family = MODEL_FAMILIES[target.model_type]
    tensors = hf_tensors(family, target.model)
    tensors |= {key: tensors[same] for key, same in mtp_copies(family, target.model).items()}
    # The expert bias moves in steps that 16 bits would round away.
    dtypes = {key: torch.float32 if tensor.is_buffer else dtype for key, tensor in tensors.items()}
    sizes = {key: math.prod(tensor.shape) * dtypes[key].itemsize for key, tensor in tensors.items()}
    groups: list[list[str]] = []  # the keys in each file
    room = 0
    for key, size in sizes.items():
        if size > room:
            groups.append([])
            room = file_bytes
        groups[-1].append(key)
        room -= size
    weight_map: dict[str, str] = {}
    for number, keys in enumerate(groups, 1):
        name = f"model-{number:05d}-of-{len(groups):05d}.safetensors" if groups[1:] else WEIGHTS
        layout = {key: (dtypes[key], tensors[key].shape) for key in keys}
        durable_io.write_safetensors(folder / name, layout, content(keys))
        weight_map |= dict.fromkeys(keys, name)
    if groups[1:]:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
        write_json(folder / WEIGHTS_INDEX, index)


def fuse(fused: FusedTensor, read: _Reader, dtype: torch.dtype) -> Iterator[Tensor]:
    """Pieces whose bytes, one after another, are those of the fused tensor."""
    parts = (read(param).to(dtype) for param in fused.parts)
    if fused.groups == 1 and not fused.transposed:
        yield from parts
        return
    whole = torch.cat([part.unflatten(0, (fused.groups, -1)) for part in parts], 1).flatten(0, 1)
    yield whole.T if fused.transposed else whole


def _converting_reader(chunks: StoredChunks, model: ModelConfig, target: ModelConfig) -> _Reader:
    """A function that gives each parameter of `target` the values that make it equal `model`."""
    parameters, convert = model_spec(model).parameters, row_converter(model, target)

    def read(wanted: ParamSpec) -> Tensor:
        if (param := parameters.get(wanted.name)) is None:
            return torch.zeros(wanted.shape)
        return convert(param, read_rows(chunks[param.name], param.shape))

    return read


def row_converter(model: ModelConfig, target: ModelConfig) -> RowConverter:
    """A function that turns a parameter's rows, or those of its adapter's B, into `target`'s."""
    spec, head = model_spec(model), model.kv_channels
    # De-interleave the channels. Permuting queries and keys alike leaves the scores unchanged.
    interleaved = has_rope(model) and model.rotary_interleaved and not target.rotary_interleaved
    attentions = [cast(AttentionSpec, layer.attention) for layer in spec.layers if interleaved]
    rotated = [module for a in attentions for module in (a.q, a.k, a.q_norm, a.k_norm) if module]
    rotated_params = {param for module in rotated for param in (module.weight, module.bias)}
    rotary_dim = int(head * model.rotary_percent)
    order = [*range(0, rotary_dim, 2), *range(1, rotary_dim, 2), *range(rotary_dim, head)]
    copies = target.num_query_groups // model.num_query_groups

    def convert(param: ParamSpec, values: Tensor) -> Tensor:
        if param.role == "gain":
            values += int(model.apply_layernorm_1p) - int(target.apply_layernorm_1p)
        if param in rotated_params:
            values = values.unflatten(0, (-1, head))[:, order].flatten(0, 1)
        if copies > 1 and param.replica_group == "kv":
            values = values.unflatten(0, (-1, head)).repeat_interleave(copies, 0).flatten(0, 1)
        return values

    return convert
