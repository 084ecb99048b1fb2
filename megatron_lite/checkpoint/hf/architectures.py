"""Chooses the transformers architecture for exporting a model, and writes its config.json."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

from megatron_lite.config import ModelConfig
from megatron_lite.errors import ConfigError
from megatron_lite.formats.hf_families import BIAS_FIELDS, MODEL_FAMILIES, ModelFamily
from megatron_lite.formats.hf_keys import ROPE_SCALING_FIELDS, Named

# Fields that do not change what a trained model computes, so that a family may lack them.
_INERT = {"padded_vocab_size", "hidden_dropout", "init_method_std", "embedding_init_method_std"}
_INERT_WITHOUT_ROPE = {"rotary_base", "rotary_percent", *ROPE_SCALING_FIELDS}
_BIASES = "biases (see --disable-bias-linear and --add-qkv-bias)"
_OPTION_NAMES = dict.fromkeys(BIAS_FIELDS, _BIASES) | {
    "rope_scaling": "--use-rope-scaling",
    "moe_layer_freq": "dense layers among the sparse (--moe-layer-freq)",
}
# Keys of the original config that would contradict ours, or that name code we do not export.
_STALE_KEYS = {"rope_parameters", "auto_map", "transformers_version", "_name_or_path"}


@dataclass(frozen=True)
class ExportTarget:
    """The family to export as, and the model as that family must hold it."""

    model_type: str
    model: ModelConfig  # computes the same, but may add tensors of zeros, or repeat heads


def choose_target(model: ModelConfig, original_type: str | None) -> ExportTarget:
    """The original family if it fits, or else the first that does. Refuses by what one lacks."""
    targets = [
        ExportTarget(name, _fit(model, family))
        for name, family in MODEL_FAMILIES.items()
        if ("num_experts" in family.keys) == bool(model.num_experts)
    ]
    lacking = {t: list(dict.fromkeys(_unsupported_options(t))) for t in targets}
    target = min(targets, key=lambda t: (len(lacking[t]), t.model_type != original_type))
    if lacking[target]:
        raise ConfigError(
            "no transformers architecture is known to express this model: the nearest, "
            f"{MODEL_FAMILIES[target.model_type].architecture}, has no "
            f"{', and no '.join(lacking[target])}."
        )
    return target


def config_json(target: ExportTarget, original: dict[str, Any]) -> dict[str, Any]:
    """The config in transformers 4's spelling, which version 5 and inference servers also read."""
    family, origin = MODEL_FAMILIES[target.model_type], original.get("model_type", "")
    config: dict[str, Any] = {}
    if origin == target.model_type:
        config = {key: value for key, value in original.items() if key not in _STALE_KEYS}
    elif len(family.window) == 1:  # no switch turns it off, and if absent it might be assumed
        (key,), source = family.window, MODEL_FAMILIES.get(origin)
        has_same = source is not None and source.window == family.window
        config[key] = (source.defaults | original).get(key) if source and has_same else None
    for field, spelling in family.keys.items():
        config |= spelling.write(target.model, field)
    return config | {"architectures": [family.architecture], "model_type": target.model_type}


def _fit(model: ModelConfig, family: ModelFamily) -> ModelConfig:
    """Change what export can fold into the weights. A tensor that only the family has is zero."""
    keys = family.keys
    changes: dict[str, Any] = {field: True for field in BIAS_FIELDS if family.fixed[field]}
    changes["rotary_interleaved"] = False
    changes["apply_layernorm_1p"] = family.fixed.get("apply_layernorm_1p", False)
    if "projection_bias" in keys and (model.qkv_bias or model.projection_bias):
        changes |= {"qkv_bias": True, "projection_bias": True}  # one key sets both
    if "num_query_groups" not in keys:
        changes["num_query_groups"] = model.num_attention_heads
    if model.position_embedding_type == "none" and "position_embedding_type" not in family.fixed:
        changes["position_embedding_type"] = "learned_absolute"
    if keys.get("moe_ffn_hidden_size") == keys["ffn_hidden_size"]:  # it has no dense layer
        changes["ffn_hidden_size"] = model.moe_ffn_hidden_size
    if family.fixed.get("moe_shared_expert_gate") and not model.moe_shared_expert_intermediate_size:
        changes["moe_shared_expert_intermediate_size"] = model.moe_ffn_hidden_size
        changes["moe_shared_expert_gate"] = True
    return replace(model, **changes)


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
            flag = "--" + name.replace("_", "-")
            option = flag if value is True else f"{flag} {value}"
            yield _OPTION_NAMES.get(name, f"form without {flag}" if value is False else option)
        if isinstance(key := family.keys.get(name), Named) and value not in key.ours.values():
            yield "--" + value.replace("_", "-")
    if hidden % heads and family.heads_divide_hidden_size:
        yield "--hidden-size that the heads do not divide"
    if has_rope and model.rope_scaling and model.rotary_seq_len_interpolation_factor is not None:
        yield "--use-rope-scaling together with --rotary-seq-len-interpolation-factor"
