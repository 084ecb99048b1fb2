"""Reads a Hugging Face model's config.json without transformers."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_type_hints

from megatron_lite.config import ModelConfig, ModelSource, RopeScaling
from megatron_lite.errors import CheckpointError, ConfigError, StorageError
from megatron_lite.formats.checked_json import decode_json, read_bytes
from megatron_lite.formats.hf_families import MODEL_FAMILIES, ROPE_SCALING_FIELDS
from megatron_lite.formats.hub import fetch_file
from megatron_lite.formats.storage import is_file, is_folder

MAX_CONFIG_BYTES = 2**26
MAX_LAYERS = 10_000

_FIELD_TYPES = get_type_hints(ModelConfig)
_LIMITS = {"num_layers": MAX_LAYERS, "hidden_dropout": 1, "attention_dropout": 1}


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
    reader = _with_defaults(hf_config, location)
    family = MODEL_FAMILIES[hf_config["model_type"]]
    reader.choice("quantization_config", None)
    hidden, heads = (reader.size(family.keys[f]) for f in ("hidden_size", "num_attention_heads"))
    derived = {"num_key_value_heads": heads, "head_dim": hidden // heads, "n_inner": 4 * hidden}
    values: dict[str, Any] = {"num_query_groups": heads, "kv_channels": hidden // heads}
    values |= family.fixed
    rotary = _read_rotary(reader) if "rotary_base" in family.keys else {}
    for field, key in family.keys.items():
        kind, default = _FIELD_TYPES[field], (family.defaults | derived).get(key)
        if field in rotary:
            values[field] = rotary[field]
        elif field == "activation":
            values[field] = family.activations[reader.choice(key, *family.activations)]
        elif kind is bool:
            values[field] = reader.flag(key)
        elif kind is int:
            values[field] = reader.size(key, default, _LIMITS.get(field, 2**31))
        else:
            values[field] = reader.number(key, default, _LIMITS.get(field, 1e30))
    if heads % values["num_query_groups"]:
        raise reader.refuse("num_key_value_heads", "it must divide num_attention_heads")
    if hf_config["model_type"] == "gpt2":
        _check_gpt2(reader, ModelConfig(**values))
    return ModelConfig(**values)


def sliding_window(hf_config: dict[str, Any], location: str) -> int | None:
    """The model's attention window, if any. Up to this length it is plain causal attention."""
    reader, name = _with_defaults(hf_config, location), hf_config["model_type"]
    slides = name == "mistral" or (name.startswith("qwen") and reader.flag("use_sliding_window"))
    return reader.size("sliding_window") if slides and reader.values["sliding_window"] else None


@dataclass(frozen=True)
class _ConfigReader:
    """Type-checked access to a config.json. Every error names the key and its value."""

    values: dict[str, Any]
    location: str

    def size(self, key: str, default: int | None = None, limit: int = 2**31) -> int:
        value = self._get(key, default)
        if type(value) is not int or not 0 < value <= limit:
            raise self.refuse(key, f"it must be a whole number from 1 to {limit}")
        return value

    def number(self, key: str, default: float | None = None, below: float = 1e30) -> float:
        value = self._get(key, default)
        if type(value) not in (int, float) or not 0 <= value < below:
            raise self.refuse(key, f"it must be a number from 0 to below {below:g}")
        return float(value)

    def positive(self, key: str, default: float | None = None) -> float:
        if not (value := self.number(key, default)):
            raise self.refuse(key, "it must be above 0")
        return value

    def flag(self, key: str) -> bool:
        return bool(self.choice(key, False, True))

    def choice(self, key: str, *supported: Any) -> Any:
        """The first of the supported values is the default."""
        if (value := self._get(key, supported[0])) not in supported:
            raise self.refuse(key, f"supported: {', '.join(map(repr, supported))}")
        return value

    def refuse(self, key: str, reason: str) -> ConfigError:
        what = f"= {self.values[key]!r:.80} is not supported" if key in self.values else "is absent"
        return ConfigError(f"config.json of {self.location}: {key} {what} ({reason}).")

    def _get(self, key: str, default: Any) -> Any:
        return default if self.values.get(key) is None else self.values[key]


def _with_defaults(hf_config: dict[str, Any], location: str) -> _ConfigReader:
    names = [name for name, family in MODEL_FAMILIES.items() if family.defaults]
    if (name := hf_config.get("model_type")) in names:
        return _ConfigReader(MODEL_FAMILIES[name].defaults | hf_config, location)
    raise _ConfigReader(hf_config, location).refuse("model_type", f"supported: {', '.join(names)}")


def _check_gpt2(reader: _ConfigReader, model: ModelConfig) -> None:
    reader.choice("scale_attn_weights", True)
    reader.choice("scale_attn_by_inverse_layer_idx", False)
    reader.choice("add_cross_attention", False)
    if model.hidden_size % model.num_attention_heads:
        raise reader.refuse("n_head", "it must divide n_embd")
    if reader.number("embd_pdrop", 0.1, below=1) != model.hidden_dropout:
        raise reader.refuse("embd_pdrop", "it must equal resid_pdrop, as we use one rate for both")


def _read_rotary(reader: _ConfigReader) -> dict[str, Any]:
    """transformers 5 keeps in `rope_parameters` what was `rope_theta` and `rope_scaling`."""
    key = "rope_scaling" if reader.values.get("rope_scaling") else "rope_parameters"
    nested = reader.values.get(key) or {}
    if not isinstance(nested, dict) or any(isinstance(value, dict) for value in nested.values()):
        raise reader.refuse(key, "all layers must share one set of rotary settings")
    rope = replace(reader, values=reader.values | {"rope_type": nested.get("type")} | nested)
    rope.choice("partial_rotary_factor", 1.0)
    values: dict[str, Any] = dict.fromkeys(ROPE_SCALING_FIELDS)
    values["rotary_base"] = rope.positive("rope_theta", 10000.0)
    kind = rope.choice("rope_type", "default", "linear", "llama3")
    if kind == "linear":
        values["rotary_seq_len_interpolation_factor"] = rope.positive("factor")
    if kind == "llama3":
        if rope.positive("high_freq_factor") <= rope.positive("low_freq_factor"):
            raise rope.refuse("high_freq_factor", "it must be above low_freq_factor")
        values["rope_scaling"] = RopeScaling(
            rope.positive("factor"),
            rope.positive("low_freq_factor"),
            rope.positive("high_freq_factor"),
            rope.size("original_max_position_embeddings", reader.size("max_position_embeddings")),
        )
    return values
