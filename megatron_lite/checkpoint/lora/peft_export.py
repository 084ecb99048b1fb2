"""Exports a LoRA checkpoint as a folder that PEFT loads.

PEFT has one adapter for each of transformers' matrices. Where that is several of ours, as for fused
matrices or for an adapter on top of another, their factors go side by side, and the ranks add up.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_lite.checkpoint import durable_io
from megatron_lite.checkpoint.blocks import check_exportable
from megatron_lite.checkpoint.chunks import (
    FusedTensor,
    StoredChunk,
    read_box,
    select_rows,
)
from megatron_lite.checkpoint.durable_io import staged
from megatron_lite.checkpoint.hf import export
from megatron_lite.checkpoint.hf.architectures import ExportTarget, choose_target
from megatron_lite.checkpoint.hf.export_tokenizer import NO_ORIGIN, write_tokenizer
from megatron_lite.checkpoint.hf.tensors import HfTensor, hf_tensors
from megatron_lite.checkpoint.lora.base import open_model
from megatron_lite.checkpoint.lora.weights import Adapter, StoredModel, with_grown_vocabulary
from megatron_lite.config import TRAINING_ONLY_FIELDS, ModelConfig
from megatron_lite.errors import ConfigError
from megatron_lite.formats import huggingface, peft
from megatron_lite.formats.folders import PEFT_CONFIG
from megatron_lite.formats.hf_families import MODEL_FAMILIES, ModelFamily
from megatron_lite.formats.lora_base import BaseSearch
from megatron_lite.formats.manifest import read_manifest
from megatron_lite.formats.storage import real_path
from megatron_lite.spec.model import model_spec
from megatron_lite.spec.tensors import ParamSpec, Shape

BASE_FOLDER = "base"
_MAY_DIFFER_FROM_BASE = (
    *TRAINING_ONLY_FIELDS,
    "vocab_size",
    "mtp_num_layers",
    "mtp_use_repeated_layer",
)


@dataclass(frozen=True)
class _Factors:
    """One of PEFT's adapters. `a` and `b` hold all experts of a stack."""

    a: Tensor
    b: Tensor
    rank: int
    scale: float


def export_peft(
    folder: Path,
    output: Path,
    say: Callable[[str], None],
    dtype: str | None = None,
    search: BaseSearch | None = None,
) -> str:
    """Write `output` atomically, and return the name of its base. `dtype` defaults to fp32."""
    manifest = read_manifest(folder)
    check_exportable(manifest, folder)
    if (lora := manifest.settings.lora) is None:
        raise ConfigError(f"{folder} was trained without --lora-rank; export it with --to hf.")
    stored = root = open_model(folder, manifest, search)
    adapters: list[Adapter] = []
    while root.adapter:
        adapters.append(root.adapter)
        root = root.adapter.base
    model = replace(manifest.settings.model, mtp_num_layers=0)
    if manifest.settings.model.mtp_num_layers:
        say("the adapters of multi-token prediction are left out, as transformers does not run it")

    source, described = root.place.source, _loadable_base(root, model)
    target = choose_target(
        model, (described or manifest.huggingface or NO_ORIGIN).config.get("model_type")
    )
    family = peft.spellings(MODEL_FAMILIES[target.model_type])[1]
    weights = hf_tensors(family, target.model)
    convert = export.row_converter(model, target.model)
    factors = {k: f for k, w in weights.items() if (f := _factors(w, adapters, model, convert))}
    ids = sorted({id_ for adapter in adapters for id_ in adapter.lora.token_ids})
    rows = _token_rows(stored, model, family, ids)
    config = _config(factors, weights, target, list(rows), ids)
    config["lora_dropout"] = 0.0 if config["target_parameters"] else lora.dropout
    if lora.dropout != config["lora_dropout"]:
        say(
            "lora_dropout is written as 0: PEFT has no dropout where routers or experts are adapted"
        )

    with staged(output) as staging:
        if described:
            name = source.location if source.commit else real_path(source.location)
            config["revision"] = source.commit
            if model.vocab_size > described.model.vocab_size:
                say(
                    "the vocabulary has grown: AutoPeftModelForCausalLM sees to that, and before "
                    f"PeftModel.from_pretrained, call resize_token_embeddings({model.vocab_size})"
                )
        else:
            name, base = str(output / BASE_FOLDER), with_grown_vocabulary(root.chunks, model)
            say(f"transformers cannot load the base as training did, so it is written to {name}")
            export.write_model(staging / BASE_FOLDER, base, folder, manifest, say, dtype)
        tensors = {f"{peft.PREFIX}{path}{peft.TOKEN_ROWS}": values for path, values in rows.items()}
        for key, each in factors.items():
            stem = peft.PREFIX + _wrapped_path(key, factors)
            tensors |= {stem + peft.FACTOR_A: each.a, stem + peft.FACTOR_B: each.b}
        _write_tensors(staging / peft.WEIGHTS, tensors, getattr(torch, dtype or "float32"))
        write_tokenizer(staging, folder, manifest, say)
        durable_io.write_json(staging / PEFT_CONFIG, config | {"base_model_name_or_path": name})
    return name


def _loadable_base(base: StoredModel, model: ModelConfig) -> huggingface.HfModel | None:
    """The base's description, or None if transformers would not load it as training did."""
    if base.place.kind != "huggingface":
        return None
    source = base.place.source
    described = huggingface.describe(huggingface.read_hf_config(source), source.location)
    free = {name: getattr(model, name) for name in _MAY_DIFFER_FROM_BASE}
    if model.position_embedding_type != "learned_absolute":
        free["max_position_embeddings"] = model.max_position_embeddings
    is_converted = described.is_multimodal or described.quantization
    return None if is_converted or replace(described.model, **free) != model else described


def _factors(
    weight: HfTensor, adapters: Sequence[Adapter], model: ModelConfig, convert: export.RowConverter
) -> _Factors | None:
    ours = model_spec(model).parameters

    def of_slice(fused: FusedTensor) -> tuple[Tensor, Tensor, float] | None:
        terms = [
            (part, adapter, lora)
            for part in fused.parts
            for adapter in adapters
            if (lora := adapter.spec.adapted.get(part.name))
        ]
        if not terms:
            return None
        scale, downs, ups = terms[0][2].scale, [], []
        for part, adapter, lora in terms:
            a, b = (_read(adapter.chunks[p.name], p.shape) for p in (lora.a, lora.b))
            b = convert(ours[part.name], b) * (lora.scale / scale)

            def rows_of(other: ParamSpec, part: ParamSpec = part, b: Tensor = b) -> Tensor:
                return b if other is part else b.new_zeros(other.shape[0], b.shape[1])

            downs.append(a)
            ups.append(
                torch.cat([*export.fuse(replace(fused, transposed=False), rows_of, b.dtype)])
            )
        return torch.cat(downs), torch.cat(ups, dim=1), scale

    if not (slices := [each for each in map(of_slice, weight.slices.values()) if each]):
        return None
    downs, ups, scales = zip(*slices, strict=True)
    return _Factors(torch.cat(downs), torch.stack(ups, dim=-1).flatten(1), len(downs[0]), scales[0])


def _token_rows(
    stored: StoredModel, model: ModelConfig, family: ModelFamily, ids: Sequence[int]
) -> dict[str, Tensor]:
    """The trained vocabulary rows, by module path. PEFT ties them where the matrices are tied."""
    spec = model_spec(model)
    paths = {spec.output.weight.name: "lm_head"}
    paths[spec.word_embedding.name] = family.prefix + family.modules["embedding.word"]
    return {
        path: _read(select_rows(stored.chunks[name], ids), (len(ids), model.hidden_size))
        for name, path in paths.items()
        if ids
    }


def _config(
    factors: dict[str, _Factors],
    weights: Iterable[str],
    target: ExportTarget,
    vocabularies: Sequence[str],
    ids: list[int],
) -> dict[str, Any]:
    # transformers holds routers and experts as bare parameters, and not as linear layers.
    bare = [
        key for key in factors if ".experts." in key or key.split(".")[-2] in ("gate", "router")
    ]
    names = {key: key if key in bare else key.removesuffix(".weight") for key in factors}
    modules = [name for key, name in names.items() if key not in bare]
    ends = {name.rpartition(".")[2] for name in modules}
    alike = [key for key in weights if key.removesuffix(".weight").rpartition(".")[2] in ends]
    sizes = {
        key: (each.rank, _int_if_whole(each.scale * each.rank)) for key, each in factors.items()
    }
    rank, alpha = Counter(sizes.values()).most_common(1)[0][0]
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "inference_mode": True,
        "bias": "none",
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {names[key]: r for key, (r, _) in sizes.items() if r != rank},
        "alpha_pattern": {names[key]: a for key, (_, a) in sizes.items() if a != alpha},
        "target_modules": sorted(ends) if len(alike) == len(modules) else modules,
        "target_parameters": bare or None,
        "fan_in_fan_out": target.model_type == "gpt2",
    }
    indices = dict.fromkeys(vocabularies, ids) if vocabularies[1:] else ids
    return config | ({"trainable_token_indices": indices} if ids else {})


def _wrapped_path(key: str, adapted: Iterable[str]) -> str:
    """The module path in PEFT's keys. It wraps experts once for each stack, `down_proj` last."""
    path, _, name = key.rpartition(".")
    return path + ".base_layer" * (name == "gate_up_proj" and f"{path}.down_proj" in adapted)


def _int_if_whole(alpha: float) -> float:
    """Other readers of PEFT's format expect an integer."""
    return round(alpha) if abs(alpha - round(alpha)) < 1e-12 * alpha else alpha


def _read(chunks: Sequence[StoredChunk], shape: Shape) -> Tensor:
    return read_box(chunks, tuple(slice(0, size) for size in shape)).float()


def _write_tensors(path: Path, tensors: dict[str, Tensor], dtype: torch.dtype) -> None:
    layout = {key: (dtype, tuple(tensor.shape)) for key, tensor in tensors.items()}
    durable_io.write_safetensors(path, layout, (tensor.to(dtype) for tensor in tensors.values()))
