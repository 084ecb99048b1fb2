"""Reads a Hugging Face model's config.json without transformers."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron_lite.config import ModelConfig, ModelSource, RouterConfig
from megatron_lite.errors import CheckpointError, ConfigError, StorageError
from megatron_lite.formats.checked_json import decode_json, read_bytes
from megatron_lite.formats.hf_families import MODEL_FAMILIES, TRAINING_KEYS, ModelFamily
from megatron_lite.formats.hf_keys import ConfigReader, derived_sizes
from megatron_lite.formats.hub import fetch_file
from megatron_lite.formats.storage import is_file, is_folder

MAX_CONFIG_BYTES = 2**26


def read_hf_config(source: ModelSource) -> dict[str, Any]:
    try:
        if (config := _fetch_json(source, "config.json")) is None:
            raise CheckpointError("config.json is missing")
    except StorageError:
        raise
    except CheckpointError as error:
        raise ConfigError(f"--pretrained-checkpoint {source.location}: {error}") from error
    return config


def read_generation_config(source: ModelSource) -> dict[str, Any]:
    return _fetch_json(source, "generation_config.json") or {}


def _fetch_json(source: ModelSource, name: str) -> dict[str, Any] | None:
    if (path := fetch_file(source, name)) is None:
        return None
    return decode_json(dict[str, Any], read_bytes(path, MAX_CONFIG_BYTES), path)


def has_tokenizer(location: str) -> bool:
    names = ("tokenizer.json", "tokenizer.model", "vocab.json")
    return not is_folder(Path(location)) or any(is_file(Path(location, name)) for name in names)


def model_config_from_hf(hf_config: dict[str, Any], location: str) -> ModelConfig:
    """Read the keys that the family's table lists. Settings we cannot follow are refused."""
    family, config = _family_of(hf_config, location)
    for name, value in {"quantization_config": None, **family.required}.items():
        config.choice(name, value)
    values = dict(family.fixed)
    for field, key in family.keys.items():
        values[field] = key.read(config, field, values)
    model = ModelConfig(**derived_sizes(values) | values)
    _check_sizes(model, family, config)
    return model


def sliding_window(hf_config: dict[str, Any], location: str) -> int | None:
    """The model's attention window, if any. Up to this length it is plain causal attention."""
    family, config = _family_of(hf_config, location)
    if family.window and all(map(config.flag, family.window[1:])) and config.get(family.window[0]):
        return config.size(family.window[0])
    return None


def not_adopted(hf_config: dict[str, Any], router: RouterConfig) -> Iterator[str]:
    """A notice for each of the model's own training settings that no flag replaces."""
    for key, field in TRAINING_KEYS.items():
        if hf_config.get(key) and getattr(router, field) == getattr(RouterConfig(), field):
            yield (
                f"config.json's {key} = {hf_config[key]!r:.80} is not adopted; "
                f"--{field.replace('_', '-')} sets ours"
            )


def _family_of(hf_config: dict[str, Any], location: str) -> tuple[ModelFamily, ConfigReader]:
    names = [name for name, family in MODEL_FAMILIES.items() if family.defaults]
    if (name := hf_config.get("model_type")) not in names:
        supported = f"supported: {', '.join(names)}"
        raise ConfigReader(hf_config, location, {}).refuse("model_type", supported)
    return MODEL_FAMILIES[name], ConfigReader(hf_config, location, MODEL_FAMILIES[name].defaults)


def _check_sizes(model: ModelConfig, family: ModelFamily, config: ConfigReader) -> None:
    names, heads = {field: key.name for field, key in family.keys.items()}, "num_attention_heads"
    if model.num_attention_heads % model.num_query_groups:
        raise config.refuse(names["num_query_groups"], f"it must divide {names[heads]}")
    if "kv_channels" not in names:
        if model.hidden_size % model.num_attention_heads:
            raise config.refuse(names[heads], f"it must divide {names['hidden_size']}")
        config.choice("head_dim", model.kv_channels)
    if model.num_experts and model.moe_router_topk > model.num_experts:
        raise config.refuse(names["moe_router_topk"], f"there are {model.num_experts} experts")
    renormalises = model.moe_router_score_function == "softmax" and not model.moe_router_pre_softmax
    if renormalises and model.moe_router_topk == 1:
        raise config.refuse(names["moe_router_topk"], "every weight is 1, so no router can train")
