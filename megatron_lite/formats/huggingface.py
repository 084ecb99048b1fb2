"""Finds a Hugging Face model's files, and reads its config.json without transformers."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_lite.config import ModelConfig, RopeScaling
from megatron_lite.errors import CheckpointError, ConfigError
from megatron_lite.formats.checked_json import decode_json, read_bytes
from megatron_lite.formats.manifest import inside

MAX_CONFIG_BYTES = 2**26
MAX_LAYERS = 10_000

# What transformers assumes of a key that is absent, where the families differ.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "gpt2": {"tie_word_embeddings": True},
    "llama": {"max_position_embeddings": 2048},
    "mistral": {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096},
    "qwen3": {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "head_dim": 128,
    },
}
_GPT2_ACTIVATIONS = {
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu": "gelu",
    "relu2": "squared_relu",
}


def fetch_file(location: str, name: str) -> Path:
    """The local path of a model's file, in a folder or from the Hub. Raises FileNotFoundError."""
    if Path(location).is_dir():
        if not (path := inside(Path(location), name)).is_file():
            raise FileNotFoundError(f"{path} is missing")
        return path
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", location):
        raise FileNotFoundError("there is no such folder")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(location, name))
    except Exception as error:  # Hub, HTTP and file system errors have no common base class
        cause = " ".join(str(error).split())
        raise FileNotFoundError(
            f"there is no such folder, and the Hugging Face Hub did not supply {name}: {cause}"
        ) from error


def read_hf_config(location: str, name: str = "config.json") -> dict[str, Any]:
    try:
        path = fetch_file(location, name)
        return decode_json(dict[str, Any], read_bytes(path, MAX_CONFIG_BYTES), path)
    except (FileNotFoundError, CheckpointError) as error:
        raise ConfigError(f"--pretrained-checkpoint {location}: {error}") from error


def read_generation_config(location: str) -> dict[str, Any]:
    with suppress(FileNotFoundError):
        path = fetch_file(location, "generation_config.json")
        return decode_json(dict[str, Any], read_bytes(path, MAX_CONFIG_BYTES), path)
    return {}


def has_tokenizer(location: str) -> bool:
    names = ("tokenizer.json", "tokenizer.model", "vocab.json")
    return not Path(location).is_dir() or any((Path(location) / name).exists() for name in names)


def model_config_from_hf(hf_config: dict[str, Any], location: str) -> ModelConfig:
    reader = _with_defaults(hf_config, location)
    reader.choice("quantization_config", None)
    return _gpt2(reader) if hf_config["model_type"] == "gpt2" else _llama(reader)


def sliding_window(hf_config: dict[str, Any], location: str) -> int | None:
    """The model's attention window, if any. Up to this length it is plain causal attention."""
    reader, family = _with_defaults(hf_config, location), hf_config["model_type"]
    slides = family == "mistral" or (
        family.startswith("qwen") and reader.flag("use_sliding_window")
    )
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
        value = (
            f"= {self.values[key]!r:.80} is not supported" if key in self.values else "is absent"
        )
        return ConfigError(f"config.json of {self.location}: {key} {value} ({reason}).")

    def _get(self, key: str, default: Any) -> Any:
        return default if self.values.get(key) is None else self.values[key]


def _with_defaults(hf_config: dict[str, Any], location: str) -> _ConfigReader:
    if hf_config.get("model_type") not in list(_DEFAULTS):
        raise _ConfigReader(hf_config, location).refuse(
            "model_type", f"supported: {', '.join(_DEFAULTS)}"
        )
    return _ConfigReader(_DEFAULTS[hf_config["model_type"]] | hf_config, location)


def _gpt2(reader: _ConfigReader) -> ModelConfig:
    reader.choice("scale_attn_weights", True)
    reader.choice("scale_attn_by_inverse_layer_idx", False)
    reader.choice("add_cross_attention", False)
    hidden, heads = reader.size("n_embd"), reader.size("n_head")
    if hidden % heads:
        raise reader.refuse("n_head", "it must divide n_embd")
    dropout = reader.number("resid_pdrop", 0.1, below=1)
    if reader.number("embd_pdrop", 0.1, below=1) != dropout:
        raise reader.refuse("embd_pdrop", "it must equal resid_pdrop: one rate serves both")
    activation: Any = _GPT2_ACTIVATIONS[reader.choice("activation_function", *_GPT2_ACTIVATIONS)]
    return ModelConfig(
        num_layers=reader.size("n_layer", limit=MAX_LAYERS),
        hidden_size=hidden,
        num_attention_heads=heads,
        num_query_groups=heads,
        kv_channels=hidden // heads,
        ffn_hidden_size=reader.size("n_inner", 4 * hidden),
        max_position_embeddings=reader.size("n_positions", 1024),
        vocab_size=reader.size("vocab_size"),
        norm_epsilon=reader.number("layer_norm_epsilon", 1e-5),
        activation=activation,
        tied_embeddings=reader.flag("tie_word_embeddings"),
        hidden_dropout=dropout,
        attention_dropout=reader.number("attn_pdrop", 0.1, below=1),
    )


def _llama(reader: _ConfigReader) -> ModelConfig:
    family = reader.values["model_type"]
    reader.choice("hidden_act", "silu", "swish")
    hidden, heads = reader.size("hidden_size"), reader.size("num_attention_heads")
    groups = reader.size("num_key_value_heads", heads)
    if heads % groups:
        raise reader.refuse("num_key_value_heads", "it must divide num_attention_heads")
    attention_bias = family in ("llama", "qwen3") and reader.flag("attention_bias")
    return ModelConfig(
        num_layers=reader.size("num_hidden_layers", limit=MAX_LAYERS),
        hidden_size=hidden,
        num_attention_heads=heads,
        num_query_groups=groups,
        kv_channels=reader.size("head_dim", hidden // heads),
        ffn_hidden_size=reader.size("intermediate_size"),
        max_position_embeddings=reader.size("max_position_embeddings"),
        vocab_size=reader.size("vocab_size"),
        position_embedding_type="rope",
        normalization="RMSNorm",
        norm_epsilon=reader.number("rms_norm_eps", 1e-6),
        qk_layernorm=family == "qwen3",
        activation="swiglu",
        qkv_bias=attention_bias or family == "qwen2",
        projection_bias=attention_bias,
        mlp_bias=family == "llama" and reader.flag("mlp_bias"),
        tied_embeddings=reader.flag("tie_word_embeddings"),
        hidden_dropout=0.0,
        attention_dropout=reader.number("attention_dropout", 0.0, below=1),
        **_rotary(reader),
    )


def _rotary(reader: _ConfigReader) -> dict[str, Any]:
    """transformers 5 keeps in `rope_parameters` what was `rope_theta` and `rope_scaling`."""
    key = "rope_scaling" if reader.values.get("rope_scaling") else "rope_parameters"
    nested = reader.values.get(key) or {}
    if not isinstance(nested, dict) or any(isinstance(value, dict) for value in nested.values()):
        raise reader.refuse(key, "all layers must share one set of rotary settings")
    rope = _ConfigReader(
        reader.values | {"rope_type": nested.get("type")} | nested, reader.location
    )
    rope.choice("partial_rotary_factor", 1.0)
    hf_config: dict[str, Any] = {"rotary_base": rope.positive("rope_theta", 10000.0)}
    kind = rope.choice("rope_type", "default", "linear", "llama3")
    if kind == "linear":
        hf_config["rotary_seq_len_interpolation_factor"] = rope.positive("factor")
    if kind == "llama3":
        if rope.positive("high_freq_factor") <= rope.positive("low_freq_factor"):
            raise rope.refuse("high_freq_factor", "it must be above low_freq_factor")
        hf_config["rope_scaling"] = RopeScaling(
            rope.positive("factor"),
            rope.positive("low_freq_factor"),
            rope.positive("high_freq_factor"),
            rope.size("original_max_position_embeddings", reader.size("max_position_embeddings")),
        )
    return hf_config
