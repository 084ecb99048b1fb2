"""A Hugging Face model's files, and its `config.json` as a ModelConfig, without transformers."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_lite.config import ModelConfig, RopeScaling
from megatron_lite.errors import CheckpointError, ConfigError
from megatron_lite.formats.checked_json import decode_json, read_bytes
from megatron_lite.formats.manifest import inside

MAX_SETTINGS_BYTES = 2**26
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


def fetch(location: str, name: str) -> Path:
    """A file of a model in a folder or on the Hub. Raises FileNotFoundError, with the cause."""
    if Path(location).is_dir():
        if not (path := inside(Path(location), name)).is_file():
            raise FileNotFoundError(f"{path} is missing")
        return path
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", location):
        raise FileNotFoundError("there is no such folder")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(location, name))
    except Exception as error:  # its own, its HTTP client's and the file system's share no base
        cause = " ".join(str(error).split())
        raise FileNotFoundError(
            f"there is no such folder, and the Hugging Face Hub did not supply {name}: {cause}"
        ) from error


def read_hf_config(location: str, name: str = "config.json") -> dict[str, Any]:
    try:
        path = fetch(location, name)
        return decode_json(dict[str, Any], read_bytes(path, MAX_SETTINGS_BYTES), path)
    except (FileNotFoundError, CheckpointError) as error:
        raise ConfigError(f"--pretrained-checkpoint {location}: {error}") from error


def read_generation_config(location: str) -> dict[str, Any]:
    with suppress(FileNotFoundError):
        path = fetch(location, "generation_config.json")
        return decode_json(dict[str, Any], read_bytes(path, MAX_SETTINGS_BYTES), path)
    return {}


def has_tokenizer(location: str) -> bool:
    names = ("tokenizer.json", "tokenizer.model", "vocab.json")
    return not Path(location).is_dir() or any((Path(location) / name).exists() for name in names)


def model_config_from_hf(settings: dict[str, Any], location: str) -> ModelConfig:
    keys = _with_defaults(settings, location)
    keys.choice("quantization_config", None)
    return _gpt2(keys) if settings["model_type"] == "gpt2" else _llama(keys)


def sliding_window(settings: dict[str, Any], location: str) -> int | None:
    """The longest sequence on which the model's attention is still the full causal one."""
    keys, family = _with_defaults(settings, location), settings["model_type"]
    slides = family == "mistral" or (family.startswith("qwen") and keys.flag("use_sliding_window"))
    return keys.size("sliding_window") if slides and keys.values["sliding_window"] else None


@dataclass(frozen=True)
class _Keys:
    """Checked access to a config. Every refusal names the key and its value."""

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


def _with_defaults(settings: dict[str, Any], location: str) -> _Keys:
    if settings.get("model_type") not in list(_DEFAULTS):
        raise _Keys(settings, location).refuse("model_type", f"supported: {', '.join(_DEFAULTS)}")
    return _Keys(_DEFAULTS[settings["model_type"]] | settings, location)


def _gpt2(keys: _Keys) -> ModelConfig:
    keys.choice("scale_attn_weights", True)
    keys.choice("scale_attn_by_inverse_layer_idx", False)
    keys.choice("add_cross_attention", False)
    hidden, heads = keys.size("n_embd"), keys.size("n_head")
    if hidden % heads:
        raise keys.refuse("n_head", "it must divide n_embd")
    dropout = keys.number("resid_pdrop", 0.1, below=1)
    if keys.number("embd_pdrop", 0.1, below=1) != dropout:
        raise keys.refuse("embd_pdrop", "it must equal resid_pdrop: one rate serves both")
    activation: Any = _GPT2_ACTIVATIONS[keys.choice("activation_function", *_GPT2_ACTIVATIONS)]
    return ModelConfig(
        num_layers=keys.size("n_layer", limit=MAX_LAYERS),
        hidden_size=hidden,
        num_attention_heads=heads,
        num_query_groups=heads,
        kv_channels=hidden // heads,
        ffn_hidden_size=keys.size("n_inner", 4 * hidden),
        max_position_embeddings=keys.size("n_positions", 1024),
        vocab_size=keys.size("vocab_size"),
        norm_epsilon=keys.number("layer_norm_epsilon", 1e-5),
        activation=activation,
        tied_embeddings=keys.flag("tie_word_embeddings"),
        hidden_dropout=dropout,
        attention_dropout=keys.number("attn_pdrop", 0.1, below=1),
    )


def _llama(keys: _Keys) -> ModelConfig:
    family = keys.values["model_type"]
    keys.choice("hidden_act", "silu", "swish")
    hidden, heads = keys.size("hidden_size"), keys.size("num_attention_heads")
    groups = keys.size("num_key_value_heads", heads)
    if heads % groups:
        raise keys.refuse("num_key_value_heads", "it must divide num_attention_heads")
    attention_bias = family in ("llama", "qwen3") and keys.flag("attention_bias")
    return ModelConfig(
        num_layers=keys.size("num_hidden_layers", limit=MAX_LAYERS),
        hidden_size=hidden,
        num_attention_heads=heads,
        num_query_groups=groups,
        kv_channels=keys.size("head_dim", hidden // heads),
        ffn_hidden_size=keys.size("intermediate_size"),
        max_position_embeddings=keys.size("max_position_embeddings"),
        vocab_size=keys.size("vocab_size"),
        position_embedding_type="rope",
        normalization="RMSNorm",
        norm_epsilon=keys.number("rms_norm_eps", 1e-6),
        qk_layernorm=family == "qwen3",
        activation="swiglu",
        qkv_bias=attention_bias or family == "qwen2",
        projection_bias=attention_bias,
        mlp_bias=family == "llama" and keys.flag("mlp_bias"),
        tied_embeddings=keys.flag("tie_word_embeddings"),
        hidden_dropout=0.0,
        attention_dropout=keys.number("attention_dropout", 0.0, below=1),
        **_rotary(keys),
    )


def _rotary(keys: _Keys) -> dict[str, Any]:
    """transformers 5 keeps in `rope_parameters` what was `rope_theta` and `rope_scaling`."""
    key = "rope_scaling" if keys.values.get("rope_scaling") else "rope_parameters"
    nested = keys.values.get(key) or {}
    if not isinstance(nested, dict) or any(isinstance(value, dict) for value in nested.values()):
        raise keys.refuse(key, "all layers must share one set of rotary settings")
    rope = _Keys(keys.values | {"rope_type": nested.get("type")} | nested, keys.location)
    rope.choice("partial_rotary_factor", 1.0)
    settings: dict[str, Any] = {"rotary_base": rope.positive("rope_theta", 10000.0)}
    kind = rope.choice("rope_type", "default", "linear", "llama3")
    if kind == "linear":
        settings["rotary_seq_len_interpolation_factor"] = rope.positive("factor")
    if kind == "llama3":
        if rope.positive("high_freq_factor") <= rope.positive("low_freq_factor"):
            raise rope.refuse("high_freq_factor", "it must be above low_freq_factor")
        settings["rope_scaling"] = RopeScaling(
            rope.positive("factor"),
            rope.positive("low_freq_factor"),
            rope.positive("high_freq_factor"),
            rope.size("original_max_position_embeddings", keys.size("max_position_embeddings")),
        )
    return settings
