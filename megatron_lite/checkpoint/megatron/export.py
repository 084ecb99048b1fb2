"""Exports a checkpoint's weights as a `torch_dist` release, with the flags to load it by."""

import json
import math
import os
import re
import shlex
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import torch

from megatron_lite.checkpoint import durable_io
from megatron_lite.checkpoint.blocks import check_exportable
from megatron_lite.checkpoint.chunks import (
    FusedTensor,
    StoredChunk,
    StoredChunks,
    narrow,
    read_rows,
    with_mean_rows,
    zero_chunk,
)
from megatron_lite.checkpoint.durable_io import staged
from megatron_lite.checkpoint.lora.base import merged_for_export
from megatron_lite.checkpoint.megatron.flags import (
    export_notices,
    model_flags,
    tokenizer_flags,
    with_megatron_biases,
)
from megatron_lite.checkpoint.megatron.tensors import megatron_tensors, stacked
from megatron_lite.checkpoint.megatron.torch_dist import Entry, write_checkpoint
from megatron_lite.config import ModelConfig, TokenizerConfig
from megatron_lite.data.tokenizers import HUGGING_FACE_TYPES, load_tokenizer
from megatron_lite.formats.folders import TRACKER, VOCABULARY
from megatron_lite.formats.lora_base import BaseSearch
from megatron_lite.formats.manifest import TOKENIZER_FOLDER, read_manifest, stored_tokenizer
from megatron_lite.spec.model import model_spec
from megatron_lite.spec.tensors import Shape

FLAGS_FILE = "flags.txt"
CHUNK_ELEMENTS = 2**23  # the most in a chunk, which is also the least that a loader can read

_PRECISION = {"bfloat16": ["--bf16"], "float16": ["--fp16"]}
# Transformer Engine's norms and attention look for FP8 state, which Megatron then lets them lack.
_STRICTNESS = ["--dist-ckpt-strictness", "log_unexpected"]


def export_megatron(
    folder: Path,
    output: Path,
    say: Callable[[str], None],
    dtype: str | None = None,
    file_bytes: int = durable_io.EXPORT_FILE_BYTES,
    search: BaseSearch | None = None,
) -> str:
    """Write `output` atomically, and return its flags, quoted for a shell.

    Any adapter is merged. `dtype` defaults to the one that the model was trained in.
    """
    manifest = read_manifest(folder)
    check_exportable(manifest, folder)
    saved, dtype = manifest.settings.model, dtype or manifest.settings.dtype
    model = with_megatron_biases(saved)
    words = model_flags(model) + _PRECISION.get(dtype, [])
    for notice in export_notices(saved):
        say(notice)
    tokenizer = stored_tokenizer(folder, manifest)
    multiple = tokenizer.make_vocab_size_divisible_by
    rows = tokenizer.padded_vocab_size or math.ceil(model.vocab_size / multiple) * multiple
    chunks = _padded(merged_for_export(folder, manifest, dtype, search, say), saved, rows)
    with staged(output) as staging:
        entries = _entries(chunks, replace(model, vocab_size=rows), getattr(torch, dtype))
        # Without its version, Megatron would take the QKV rows to be in an older order.
        common = {"iteration": 0, "checkpoint_version": 3.0}
        write_checkpoint(staging / "release", entries, common, file_bytes)
        vocabulary = json.dumps({"vocab_size": model.vocab_size})
        durable_io.write_file(staging / "release" / VOCABULARY, [vocabulary.encode()])
        durable_io.write_file(staging / TRACKER, [b"release"])
        tokenizer = _write_tokenizer(tokenizer, staging, output)
        words += tokenizer_flags(replace(tokenizer, padded_vocab_size=rows))
        flags = shlex.join([*words, *_STRICTNESS, "--pretrained-checkpoint", str(output)])
        durable_io.write_file(staging / FLAGS_FILE, [os.fsencode(flags), b"\n"])
    return flags


def _padded(chunks: StoredChunks, model: ModelConfig, rows: int) -> StoredChunks:
    """Pad the vocabulary with its mean row. Megatron's softmax counts the padding.

    The mean logit adds next to nothing to a softmax, whereas 0 can be far above all real logits.
    """
    padding = [range(model.vocab_size, rows)]
    vocabularies = (p for p in model_spec(model).parameters.values() if p.role == "vocabulary")
    padded = {p.name: with_mean_rows(chunks[p.name], p.shape, padding) for p in vocabularies}
    return {**chunks, **padded}


def _entries(chunks: StoredChunks, model: ModelConfig, dtype: torch.dtype) -> Iterator[Entry]:
    for tensor in megatron_tensors(model):
        shape, joined = tensor.fused.shape, _joined(tensor.fused, chunks)
        step = max(1, CHUNK_ELEMENTS // math.prod(shape[1:]))
        stored_type = torch.float32 if tensor.fused.parts[0].role == "buffer" else dtype
        for key, index, counts in (stacked(key, model) for key in tensor.keys):
            for start in range(0, shape[0], step):
                rows = range(start, min(start + step, shape[0]))
                values = read_rows(joined, shape, rows).to(stored_type)[(None,) * len(index)]
                offset = (*index, start, *[0] * len(shape[1:]))
                yield Entry(key, values, ((*counts, *shape), offset))
            if re.search(r"\.(linear_\w+|eh_proj)\.weight$", key):
                yield Entry(_extra_state_key(key, index, counts), [None])


def _joined(fused: FusedTensor, chunks: StoredChunks) -> list[StoredChunk]:
    """The inverse of `FusedTensor.split`. A part that the checkpoint lacks is zeros."""
    joined: list[StoredChunk] = []
    start = 0
    for group, part in product(range(fused.groups), fused.parts):
        zeros = zero_chunk((0,), part.shape)
        count = part.shape[0] // fused.groups
        joined += narrow(chunks.get(part.name, [zeros]), 0, group * count, count, start)
        start += count
    return joined


def _extra_state_key(weight: str, index: Shape, counts: Shape) -> str:
    """Megatron's loader asks for each linear layer's FP8 state, which is None without FP8."""
    place = "_".join(".".join(map(str, axes)) for axes in (index or (0,), counts or (1,)))
    return f"{weight.removesuffix('weight')}_extra_state/shard_{place}"


def _write_tokenizer(config: TokenizerConfig, staging: Path, output: Path) -> TokenizerConfig:
    """Save the tokenizer in `staging`, and return the settings that load it from `output`."""
    tokenizer, folder = load_tokenizer(config), staging / TOKENIZER_FOLDER
    if config.tokenizer_type == "NullTokenizer":
        return config
    with durable_io.wrap_os_errors("write the tokenizer in", folder):
        # Only transformers' files can carry added tokens and a chat template with no more flags.
        if (
            config.add_special_tokens
            or config.chat_template
            or config.tokenizer_type in HUGGING_FACE_TYPES
        ):
            folder.mkdir()
            tokenizer.save_huggingface(folder)
            config = TokenizerConfig("HuggingFaceTokenizer", tokenizer_model=".")
        else:
            config = tokenizer.save(folder)
    names = {key: getattr(config, key) for key in ("vocab_file", "merge_file", "tokenizer_model")}
    paths: dict[str, Any] = {
        key: str(output / TOKENIZER_FOLDER / name) for key, name in names.items() if name
    }
    return replace(config, **paths)
