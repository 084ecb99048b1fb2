"""Finds our logical tensors among a Hugging Face model's weights."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from megatron_lite.checkpoint.chunks import (
    FusedTensor,
    Slices,
    StoredChunk,
    StoredChunks,
    shape_difference,
)
from megatron_lite.checkpoint.durable_io import DTYPES
from megatron_lite.checkpoint.hf.dequantize import dequantized
from megatron_lite.checkpoint.hf.files import StoredTensor, list_tensors
from megatron_lite.checkpoint.hf.tensors import hf_tensors, layer_prefix, mtp_copies
from megatron_lite.config import ModelConfig, ModelSource
from megatron_lite.errors import CheckpointError, ConfigError
from megatron_lite.formats.hf_families import LM_HEAD
from megatron_lite.formats.huggingface import HfModel

_BUFFERS = re.compile(r"\.(attn|attention)\.(masked_)?bias$|\.rotary_emb\.inv_freq$")
# In a multimodal model. transformers has had two places for the language model.
_VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")
_LANGUAGE_MODEL = re.compile(r"^(model\.)?language_model\.(model\.)?")


def open_huggingface(
    source: ModelSource, described: HfModel, mtp_modules: int, say: Callable[[str], None]
) -> StoredChunks:
    """Return the logical tensors' chunks, with those of at most `mtp_modules` MTP modules."""
    location, family = source.location, described.family
    stored = _language_model_tensors(source, described, say)
    model = _with_mtp(described, stored, mtp_modules, say)
    spellings = (family, replace(family, tensors=family.tensors | family.other_spelling))
    candidates = (hf_tensors(spelling, model) for spelling in spellings)
    expected = max(candidates, key=lambda tensors: len(tensors.keys() & stored.keys()))
    head = stored.pop(family.lm_head, None) if model.tied_embeddings else None
    if head and not _is_copy(stored.setdefault(next(iter(expected)), head), head):
        raise ConfigError(
            f"config.json of {location} has tie_word_embeddings = true, but {family.lm_head} "
            "differs from the embeddings; set it to false."
        )
    copies = {key: stored.pop(key) for key in mtp_copies(family, model) if key in stored}
    if difference := shape_difference(
        {key: tensor.shape for key, tensor in stored.items()},
        {key: tensor.shape for key, tensor in expected.items()},
    ):
        raise CheckpointError(f"{location} does not match its own config.json: {difference}")
    for key, original in mtp_copies(family, model).items():
        if key in copies and not _is_copy(copies[key], stored[original]):
            say(f"WARNING: {key} differs from {original}, which multi-token prediction uses here")
    chunks: dict[str, list[StoredChunk]] = {}
    for key, tensor in expected.items():
        for index, fused in tensor.slices.items():
            chunks |= split_fused(fused, partial(_read_slice, stored[key], index, fused.transposed))
    return chunks


def _language_model_tensors(
    source: ModelSource, described: HfModel, say: Callable[[str], None]
) -> dict[str, StoredTensor]:
    """The weights, dequantized, under the keys of the family's table."""
    family, stored = described.family, list_tensors(source)
    if described.is_multimodal:
        text = {_LANGUAGE_MODEL.sub("", k): v for k, v in stored.items() if not _VISION.match(k)}
        say(
            f"{source.location} is multimodal; its language model is taken, and its vision tower "
            f"and projector ({len(stored) - len(text)} tensors) are left out, of an export too"
        )
        stored = text
    if quantization := described.quantization:
        stored = dequantized(stored, quantization)
        say(f"the {quantization.method} weights are dequantized; an export will not be quantized")
    weights = {}
    for key, tensor in stored.items():
        if _BUFFERS.search(key) or 0 in tensor.shape:  # DeepSeek's, if it has no shared experts
            continue
        if tensor.dtype not in DTYPES:
            raise ConfigError(
                f"{tensor.path}: {key} has the type {tensor.dtype}, which config.json's "
                "quantization_config does not explain; give a model that is not quantized."
            )
        if key in (LM_HEAD, family.lm_head):
            weights[family.lm_head] = tensor
        else:  # a model that was saved without its head has no prefix
            weights[family.prefix + key.removeprefix(family.prefix)] = tensor
    return weights


def _with_mtp(
    described: HfModel, stored: dict[str, StoredTensor], wanted: int, say: Callable[[str], None]
) -> ModelConfig:
    """The model with the MTP modules that are both stored and wanted. Others leave `stored`."""
    first, count = described.model.num_layers, 0
    while count < described.mtp_layers:
        prefix = layer_prefix(described.family, first + count)
        if not (keys := [key for key in stored if key.startswith(prefix)]):
            break
        count += 1
        for key in keys if count > wanted else ():
            del stored[key]
    if count > wanted:
        say(
            f"{count - wanted} of {count} multi-token prediction modules are left out, of an "
            f"export too; --mtp-num-layers {count} takes all"
        )
    elif described.mtp_layers and not count and not wanted:
        say("multi-token prediction is left out: config.json names it, but it has no weights")
    return replace(described.model, mtp_num_layers=min(count, wanted))


def split_fused(
    fused: FusedTensor, read: Callable[[Slices], Tensor]
) -> dict[str, list[StoredChunk]]:
    size = fused.shape[::-1] if fused.transposed else fused.shape
    if fused.groups == 1:
        return fused.split([StoredChunk((0,) * len(size), size, read)])
    # A chunk for each group would be a read for each row of gpt-oss's experts.
    origin, count = (0,) * len(size), len(fused.parts)
    read_part = partial(_read_interleaved, read, count, size[0] // count // fused.groups)
    return {
        part.name: [StoredChunk(origin, part.shape, partial(read_part, number))]
        for number, part in enumerate(fused.parts)
    }


def _read_slice(
    stored: StoredTensor, index: tuple[int, ...], transposed: bool, slices: Slices
) -> Tensor:
    expert = (slice(number, number + 1) for number in index)
    values = stored.read((*expert, *slices[:: -1 if transposed else 1]))[(0,) * len(index)]
    return values.T if transposed else values


def _read_interleaved(
    read: Callable[[Slices], Tensor], parts: int, turn: int, part: int, slices: Slices
) -> Tensor:
    """Read a slice of one of several equal parts that are interleaved `turn` rows at a time."""
    rows, period = slices[0], parts * turn
    covering = slice(rows.start // turn * period, -(-rows.stop // turn) * period)
    values = read((covering, *slices[1:])).unflatten(0, (-1, parts, turn))[:, part].flatten(0, 1)
    return values.narrow(0, rows.start % turn, rows.stop - rows.start)


def _is_copy(first: StoredTensor, second: StoredTensor) -> bool:
    """Whether one is a copy of the other. Tensors that trained apart differ in any few rows."""
    if first.shape != second.shape or len(first.shape) != 2:
        return False
    rows = (slice(0, min(64, first.shape[0])), slice(0, first.shape[1]))
    return torch.equal(first.read(rows).float(), second.read(rows).float())
