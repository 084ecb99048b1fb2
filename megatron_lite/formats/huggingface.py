"""Reads a Hugging Face model's config.json without transformers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megatron_lite.config import Config, ModelConfig, ModelSource, RouterConfig
from megatron_lite.errors import CheckpointError, ConfigError, StorageError
from megatron_lite.formats.checked_json import decode_json, read_bytes
from megatron_lite.formats.hf_families import MODEL_FAMILIES, ModelFamily
from megatron_lite.formats.hf_keys import MAX_LAYERS, derived_sizes
from megatron_lite.formats.hf_reader import ConfigReader
from megatron_lite.formats.hf_unread import REQUIRED, TRAINING_KEYS, unknown_keys
from megatron_lite.formats.hub import fetch_file
from megatron_lite.formats.storage import is_file, is_folder

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = f"{WEIGHTS}.index.json"
MAX_CONFIG_BYTES = 2**26
# A multimodal `model_type`, and the family of the language model in its `text_config`.
_MULTIMODAL = {"gemma3": "gemma3_text"}
# transformers saves a Mistral that has `layer_types` under another name.
_OTHER_NAMES = {"ministral": "mistral"}
# The keys beside `text_config` that are about the language model too.
_OUTER_KEYS = ("tie_word_embeddings", "quantization_config", "eos_token_id", "auto_map")
_VISION_KEYS = ("vision_config", "mm_tokens_per_image")


@dataclass(frozen=True)
class Quantization:
    method: str  # "fp8" or "mxfp4"
    block: tuple[int, int] = (128, 128)  # under FP8, the rows and columns that share a scale


@dataclass(frozen=True)
class _WeightsIndex:
    weight_map: dict[str, str]


@dataclass(frozen=True)
class HfModel:
    """What a config.json describes."""

    config: dict[str, Any]  # of the language model alone
    family: ModelFamily
    model: ModelConfig  # without multi-token prediction
    is_multimodal: bool
    quantization: Quantization | None
    mtp_layers: int  # as the config counts them; the folder may hold fewer
    unknown_keys: dict[str, Any]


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


def weight_files(source: ModelSource) -> list[Path]:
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


def _fetch_json(source: ModelSource, name: str) -> dict[str, Any] | None:
    if (path := fetch_file(source, name)) is None:
        return None
    return decode_json(dict[str, Any], read_bytes(path, MAX_CONFIG_BYTES), path)


def has_tokenizer(location: str) -> bool:
    names = ("tokenizer.json", "tokenizer.model", "vocab.json")
    return not is_folder(Path(location)) or any(is_file(Path(location, name)) for name in names)


def describe(hf_config: dict[str, Any], location: str) -> HfModel:
    """Read the keys that the family's table lists. Settings we cannot follow are refused."""
    outer = ConfigReader(hf_config, location, {})
    names = (*MODEL_FAMILIES, *_MULTIMODAL, *_OTHER_NAMES)
    if (name := outer.get("model_type")) not in names:
        raise outer.refuse("model_type", f"supported: {', '.join(sorted(names))}")
    if name in _MULTIMODAL:
        hf_config = _language_model(outer, _MULTIMODAL[name])
    if name in _OTHER_NAMES:
        hf_config = hf_config | {"model_type": _OTHER_NAMES[name]}
    family = MODEL_FAMILIES[hf_config["model_type"]]
    config = ConfigReader(hf_config, location, family.defaults, seen={"model_type"})
    quantization = _quantization(config)
    for key, value in (REQUIRED | family.required).items():
        config.choice(key, value)
    values = dict(family.fixed)
    for field, spelling in family.keys.items():
        values[field] = spelling.read(config, field, values)
    values |= {field: formula(values) for field, formula in family.derived.items()}
    model = ModelConfig(**derived_sizes(values) | values)
    for key, formula in family.implied.items():
        config.choice(key, formula(values))
    _check_sizes(model, family, config)
    counts = [key for key in family.mtp_keys if key in hf_config] or family.mtp_keys
    mtp_layers = config.size(counts[0], 0, MAX_LAYERS, least=0) if counts else 0
    unknown = unknown_keys(config, family)
    if name in _MULTIMODAL:
        unknown |= _unknown_outer_keys(outer, hf_config, family)
    return HfModel(hf_config, family, model, name in _MULTIMODAL, quantization, mtp_layers, unknown)


def model_config_from_hf(hf_config: dict[str, Any], location: str) -> ModelConfig:
    return describe(hf_config, location).model


def notices(source: HfModel, config: Config) -> Iterator[str]:
    """What a run leaves unused of a config.json."""
    if source.unknown_keys:
        listed = ", ".join(f"{k!s:.40} = {v!r:.40}" for k, v in [*source.unknown_keys.items()][:20])
        yield (
            f"WARNING: config.json has keys that are not followed, here or in transformers' "
            f"{source.family.architecture}: {listed}"
        )
    ours = vars(config.router) | {"hidden_dropout": config.model.hidden_dropout}
    unset = vars(RouterConfig()) | {"hidden_dropout": 0.0}
    for key, field in () if config.training.skip_train else TRAINING_KEYS.items():
        is_adopted = field in source.family.keys
        if (value := source.config.get(key)) and not is_adopted and ours[field] == unset[field]:
            flag = field.replace("_", "-")
            yield f"config.json's {key} = {value!r:.80} is not adopted; --{flag} sets ours"


def _language_model(outer: ConfigReader, model_type: str) -> dict[str, Any]:
    if not (text := outer.nested("text_config")).given:
        raise outer.refuse("text_config", "it must describe the language model")
    text.choice("model_type", model_type)
    text.choice("final_logit_softcapping", None)  # which the multimodal class never applies
    shared = {key: outer.given[key] for key in _OUTER_KEYS if outer.get(key) is not None}
    return text.given | shared | {"model_type": model_type}


def _unknown_outer_keys(
    outer: ConfigReader, text: dict[str, Any], family: ModelFamily
) -> dict[str, Any]:
    """Those beside `text_config` that neither describe the vision tower nor repeat one in it."""
    for key, value in REQUIRED.items():
        outer.choice(key, value)
    known = {"text_config", *_VISION_KEYS, *(k for k in text if text[k] == outer.given.get(k))}
    return unknown_keys(replace(outer, seen=(outer.seen | known) - {"text_config."}), family)


def _quantization(config: ConfigReader) -> Quantization | None:
    settings = config.get("quantization_config")
    if settings is None:
        return None
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    reader = ConfigReader(settings if method else {}, config.location, {}, "quantization_config.")
    if method not in ("fp8", "mxfp4"):
        why = "only fp8 in blocks and mxfp4 can be dequantized; give the unquantized model"
        if method:
            raise reader.refuse("quant_method", why)
        raise config.refuse("quantization_config", why)
    if method == "mxfp4":
        return Quantization(method)
    reader.choice("activation_scheme", "dynamic")
    reader.choice("expert_dtype", "fp8")
    block = settings.get("weight_block_size", [*Quantization.block])
    is_pair = isinstance(block, list) and len(block) == 2
    if not is_pair or not all(type(side) is int and 0 < side <= 2**31 for side in block):
        raise reader.refuse("weight_block_size", "it must be the rows and columns of a block")
    return Quantization(method, (block[0], block[1]))


def _check_sizes(model: ModelConfig, family: ModelFamily, config: ConfigReader) -> None:
    names, heads = {field: key.name for field, key in family.keys.items()}, "num_attention_heads"
    if model.num_attention_heads % model.num_query_groups:
        raise config.refuse(names["num_query_groups"], f"it must divide {names[heads]}")
    if "kv_channels" not in names.keys() | family.derived.keys():
        if model.hidden_size % model.num_attention_heads:
            raise config.refuse(names[heads], f"it must divide {names['hidden_size']}")
        config.choice("head_dim", model.kv_channels)
    if model.num_experts and model.moe_router_topk > model.num_experts:
        raise config.refuse(names["moe_router_topk"], f"there are {model.num_experts} experts")
    renormalises = model.moe_router_score_function == "softmax" and not model.moe_router_pre_softmax
    if renormalises and model.moe_router_topk == 1:
        raise config.refuse(names["moe_router_topk"], "every weight is 1, so no router can train")
