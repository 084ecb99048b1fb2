"""Finds our adapters' tensors in a PEFT adapter.

Where transformers fuses matrices, as in GPT-2's `c_attn`, PEFT has one adapter for them all. Each
matrix then takes a copy of its A and its own rows of its B, which computes the same.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from megatron_lite.checkpoint.chunks import (
    READ_ELEMENTS,
    Slices,
    StoredChunk,
    count_rows,
    moved_rows,
    narrow,
    read_box,
    select_rows,
)
from megatron_lite.checkpoint.durable_io import DTYPES
from megatron_lite.checkpoint.hf.files import StoredTensor, tensors_in
from megatron_lite.checkpoint.hf.load import split_fused
from megatron_lite.checkpoint.hf.tensors import HfTensor, hf_tensors
from megatron_lite.checkpoint.lora.weights import Adapter, StoredModel, with_grown_vocabulary
from megatron_lite.errors import ConfigError
from megatron_lite.formats import peft
from megatron_lite.spec.model import ModelSpec, model_spec

_Named = Iterator[tuple[str, list[StoredChunk]]]


def open_peft(found: peft.PeftAdapter, base: StoredModel, say: Callable[[str], None]) -> Adapter:
    stored, spec = tensors_in(found.path), model_spec(found.model, (), found.lora)
    if odd := [key for key, tensor in stored.items() if tensor.dtype not in DTYPES]:
        raise ConfigError(f"{found.path}: {odd[0]} has the type {stored[odd[0]].dtype}.")
    family = found.described.family
    weights = {k: t for f in peft.spellings(family) for k, t in hf_tensors(f, found.model).items()}
    chunks = dict(_token_rows(found, stored, spec, base, say))
    for key, stem in found.factors.items():
        a, b = stored[stem + peft.FACTOR_A], stored[stem + peft.FACTOR_B]
        rows, columns = replace(next(iter(weights[key].slices.values())), transposed=False).shape
        if (a.shape[1], b.shape) != (columns, (rows, a.shape[0])) or a.shape[0] % len(
            weights[key].slices
        ):
            raise ConfigError(
                f"{found.path} does not fit {found.base.location}: the factors of {stem} are "
                f"{list(b.shape)} and {list(a.shape)}, and its matrix is {[rows, columns]}. Name "
                "its base with --lora-base."
            )
        chunks |= _factors(a, b, weights[key], spec)
    return Adapter(found.model, found.lora, chunks, base)


def _factors(a: StoredTensor, b: StoredTensor, weight: HfTensor, spec: ModelSpec) -> _Named:
    """Our A and B chunks. For stacked experts, A's rows are by expert, B's columns interleaved."""
    experts = len(weight.slices)
    rank = a.shape[0] // experts
    for expert, fused in enumerate(weight.slices.values()):
        adapters = [spec.adapted[part.name] for part in fused.parts]
        for each in adapters:
            yield each.a.name, list(narrow([_whole(a)], 0, expert * rank, rank))
        ups = replace(fused, parts=[each.b for each in adapters], transposed=False)
        yield from split_fused(ups, partial(_read_columns, b, expert, experts)).items()


def _read_columns(b: StoredTensor, first: int, step: int, slices: Slices) -> Tensor:
    rows, columns = slices
    return b.read((rows, slice(columns.start * step, columns.stop * step)))[:, first::step]


def _token_rows(
    found: peft.PeftAdapter,
    stored: dict[str, StoredTensor],
    spec: ModelSpec,
    base: StoredModel,
    say: Callable[[str], None],
) -> _Named:
    tables = {
        name: list(chunks)
        for name, chunks in with_grown_vocabulary(base.chunks, found.model).items()
    }
    for name, key in found.resized.items():
        old, new = count_rows(base.chunks[name]), stored[key].shape[0]
        if not _first_rows_equal(stored[key], base.chunks[name], min(old, new)):
            raise ConfigError(
                f"{found.path} has {key}, which differs from the base's; merge the adapter in "
                "PEFT, and give that model to --pretrained-checkpoint."
            )
        if new < old:
            say(f"{key} has only {new} of the base's {old} rows; all are kept here")
        tables[name] += narrow([_whole(stored[key])], 0, old, new - old, old)
    for name, (key, ids) in found.trained_rows.items():
        tables[name] += moved_rows([_whole(stored[key])], enumerate(ids))
    for matrix, rows in spec.token_rows.items():
        yield rows.name, select_rows(tables[matrix.name], found.lora.token_ids)


def _first_rows_equal(saved: StoredTensor, base: Sequence[StoredChunk], rows: int) -> bool:
    step = max(1, READ_ELEMENTS // saved.shape[1])
    boxes = (
        (slice(i, min(i + step, rows)), slice(0, saved.shape[1])) for i in range(0, rows, step)
    )
    return all(
        torch.equal(saved.read(box), read_box(base, box).to(DTYPES[saved.dtype])) for box in boxes
    )


def _whole(tensor: StoredTensor) -> StoredChunk:
    return StoredChunk((0, 0), tensor.shape, tensor.read)
