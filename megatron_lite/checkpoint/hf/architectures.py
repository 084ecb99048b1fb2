"""Chooses the transformers architecture for exporting a model, and writes its config.json."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from megatron_lite.config import ModelConfig
from megatron_lite.errors import ConfigError
from megatron_lite.formats.hf_families import BIAS_FIELDS, MODEL_FAMILIES, ROPE_SCALING_FIELDS

# Fields that do not change what a trained model computes, so that a family may lack them.
_INERT = {"padded_vocab_size", "hidden_dropout", "init_method_std", "embedding_init_method_std"}
_INERT_WITHOUT_ROPE = {"rotary_base", "rotary_percent", *ROPE_SCALING_FIELDS}
_BIASES = "biases (see --disable-bias-linear and --add-qkv-bias)"
_OPTION_NAMES = dict.fromkeys(BIAS_FIELDS, _BIASES) | {"rope_scaling": "--use-rope-scaling"}
# Keys of the original config that would contradict ours, or that name code we do not export.
_STALE_KEYS = {"rope_parameters", "auto_map", "transformers_version", "_name_or_path"}


@dataclass(frozen=True)
class ExportTarget:
    """The family to export as, and the model as that family must hold it."""

    model_type: str
    model: ModelConfig  # computes the same, but may add zero biases or positions, or repeat heads


def choose_target(model: ModelConfig, original_type: str | None) -> ExportTarget:
    """Fit the model to the nearest family, or refuse it by an option that the family lacks."""
    model_type = _nearest_family(model, original_type)
    family = MODEL_FAMILIES[model_type]
    # Export folds these differences into the weights. A bias that only the family has is zero.
    changes: dict[str, Any] = {field: True for field in BIAS_FIELDS if family.fixed[field]}
    changes["rotary_interleaved"] = False
    changes["apply_layernorm_1p"] = family.fixed.get("apply_layernorm_1p", False)
    if "projection_bias" in family.keys and (model.qkv_bias or model.projection_bias):
        changes |= {"qkv_bias": True, "projection_bias": True}  # one key sets both
    if "num_query_groups" not in family.keys:
        changes["num_query_groups"] = model.num_attention_heads
    if model.position_embedding_type == "none":
        changes["position_embedding_type"] = "learned_absolute"
    target = ExportTarget(model_type, replace(model, **changes))
    if option := next(_unsupported_options(target), None):
        raise ConfigError(
            "no transformers architecture is known to express this model: the nearest, "
            f"{family.architecture}, has no {option}."
        )
    return target


def config_json(target: ExportTarget, original: dict[str, Any]) -> dict[str, Any]:
    """The config in transformers 4's spelling, which version 5 and inference servers also read."""
    model, family = target.model, MODEL_FAMILIES[target.model_type]
    kept = original if original.get("model_type") == target.model_type else {}
    if not kept and target.model_type == "mistral":
        kept = {"sliding_window": None}  # if absent, it would be 4096
    values = asdict(model) | {
        "activation": next(k for k, ours in family.activations.items() if ours == model.activation),
        "rotary_base": float(model.rotary_base),
        "rotary_percent": float(model.rotary_percent),
        **dict.fromkeys(ROPE_SCALING_FIELDS, _rope_scaling_json(model)),
    }
    config = {key: value for key, value in kept.items() if key not in _STALE_KEYS}
    config |= {key: values[field] for field, key in family.keys.items()}
    if target.model_type == "gpt2":
        config["embd_pdrop"] = model.hidden_dropout
    return config | {"architectures": [family.architecture], "model_type": target.model_type}


def _nearest_family(model: ModelConfig, original_type: str | None) -> str:
    gated = model.activation == "swiglu"
    if model.position_embedding_type != "rope":
        return "gpt2"
    if model.normalization == "LayerNorm":
        return "stablelm" if gated else "nemotron"
    if not gated:
        return "arcee"
    if model.qk_layernorm:
        return "qwen3"
    if model.rotary_percent < 1:
        return "phi3"
    # Prefer Llama, because AutoTokenizer applies Qwen's splitting rules to any Qwen2 model.
    relative = "qwen2" if model.qkv_bias else "mistral"
    needed = original_type == relative or model.hidden_size % model.num_attention_heads
    return relative if needed and not (model.projection_bias or model.mlp_bias) else "llama"


def _unsupported_options(target: ExportTarget) -> Iterator[str]:
    """Every field of the model that its family has no key for, and cannot take for granted."""
    model, family = target.model, MODEL_FAMILIES[target.model_type]
    hidden, heads = model.hidden_size, model.num_attention_heads
    has_rope = model.position_embedding_type == "rope"
    free = family.keys.keys() | _INERT | (set() if has_rope else _INERT_WITHOUT_ROPE)
    implied = {"num_query_groups": heads, "kv_channels": hidden / heads} | family.fixed
    for field in fields(model):
        name, value = field.name, getattr(model, field.name)
        if name not in free and value != implied.get(name, field.default):
            flag = "--" + name.replace("_", "-") + ("" if value is True else f" {value}")
            yield _OPTION_NAMES.get(name, flag)
    if model.activation not in family.activations.values():
        yield "--" + model.activation.replace("_", "-")
    if hidden % heads and target.model_type in ("llama", "arcee"):
        yield "--hidden-size that the heads do not divide"
    if has_rope and model.rope_scaling and model.rotary_seq_len_interpolation_factor is not None:
        yield "--use-rope-scaling together with --rotary-seq-len-interpolation-factor"


def _rope_scaling_json(model: ModelConfig) -> dict[str, Any] | None:
    if model.rope_scaling:
        return {"rope_type": "llama3", **asdict(model.rope_scaling)}
    factor = model.rotary_seq_len_interpolation_factor
    return {"rope_type": "linear", "factor": float(factor)} if factor else None
