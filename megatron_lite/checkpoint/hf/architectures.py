"""Chooses the transformers architecture for exporting a model, and writes its config.json."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import MISSING, dataclass, fields, replace
from typing import Any

from megatron_lite.checkpoint.hf.tensors import mtp_modules
from megatron_lite.config import ModelConfig
from megatron_lite.errors import ConfigError
from megatron_lite.formats.hf_families import BIAS_FIELDS, MODEL_FAMILIES, ModelFamily
from megatron_lite.formats.hf_keys import GROUP_FIELDS
from megatron_lite.formats.hf_reader import ConfigReader
from megatron_lite.formats.hf_rotary import ROPE_SCALING_FIELDS
from megatron_lite.spec.rotary import RotarySpec, has_rope

# Fields that do not change what a trained model computes, so that a family may lack them.
_IGNORED_FIELDS = {
    "padded_vocab_size",
    "hidden_dropout",
    "init_method_std",
    "embedding_init_method_std",
}
_IGNORED_FIELDS |= {"mtp_num_layers", "mtp_use_repeated_layer"}
_IGNORED_WITHOUT_ROPE = {"rotary_base", "rotary_percent", *ROPE_SCALING_FIELDS}
_BIASES = "biases (see --disable-bias-linear and --add-qkv-bias)"
_OPTION_NAMES = dict.fromkeys(BIAS_FIELDS, _BIASES) | {
    "rope_scaling": "--use-rope-scaling",
    "yarn": "YaRN",
    "window_size": "sliding window (--window-size)",
    "window_attn_skip_freq": "such layers without a window (--window-attn-skip-freq)",
    "no_rope_freq": "layers without RoPE (--no-rope-freq)",
    "moe_layer_freq": "such dense layers among the sparse (--moe-layer-freq)",
    "latent_norm_epsilon": "form without --attention-latent-norm-epsilon 1e-06",
    "moe_router_group_score_topk": "groups scored by other than their best two experts",
}
# Keys of the original config that would contradict ours, or that name code we do not export.
_STALE_KEYS = """
    rope_parameters rope_theta partial_rotary_factor original_max_position_embeddings layer_types
    quantization_config num_mtp_layers auto_map transformers_version _name_or_path
"""


@dataclass(frozen=True)
class ExportTarget:
    """The family to export as, and the model as that family must hold it."""

    model_type: str
    model: ModelConfig  # computes the same, but may add tensors of zeros, or repeat heads


def choose_target(model: ModelConfig, original_type: str | None) -> ExportTarget:
    """The original family if it fits, else the first that does. An error names what is missing."""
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
    family, model = MODEL_FAMILIES[target.model_type], target.model
    config: dict[str, Any] = {}
    if original.get("model_type") == target.model_type:
        config = {key: value for key, value in original.items() if key not in _STALE_KEYS.split()}
    for field, spelling in family.keys.items():
        config |= spelling.write(model, field)
    config |= {key: formula(vars(model)) for key, formula in family.implied.items()}
    config |= dict.fromkeys(family.mtp_keys[:1], model.mtp_num_layers)
    if "rope_parameters" in family.defaults:  # for a null, version 5 would assume a scaling
        config["rope_scaling"] = config["rope_scaling"] or {"rope_type": "default"}
    return config | {"architectures": [family.architecture], "model_type": target.model_type}


def export_notices(model: ModelConfig, target: ExportTarget) -> Iterator[str]:
    family = MODEL_FAMILIES[target.model_type]
    if model.mtp_num_layers and not target.model.mtp_num_layers:
        yield f"multi-token prediction is left out, as {family.architecture} has none"
    for field, assumed in family.fixed_in_version_4.items():
        if (value := getattr(model, field)) != assumed:
            yield (
                f"WARNING: in transformers 4, {family.architecture} has no "
                f"{_option_name(field, value)}; load this export with transformers 5"
            )


def _fit(model: ModelConfig, family: ModelFamily) -> ModelConfig:
    """An equivalent model in the family's form. Export converts the weights, or adds zeros."""
    keys, fixed = family.keys, family.fixed
    always_on = (*BIAS_FIELDS, "moe_router_enable_expert_bias")
    changes: dict[str, Any] = {field: True for field in always_on if fixed.get(field)}
    changes["apply_layernorm_1p"] = fixed.get("apply_layernorm_1p", False)
    changes["mtp_num_layers"] = mtp_modules(model) if family.mtp_keys else 0
    changes["mtp_use_repeated_layer"] = False
    if "rotary_interleaved" not in keys:
        changes["rotary_interleaved"] = False
    if "projection_bias" in keys and (model.qkv_bias or model.projection_bias):
        changes |= {"qkv_bias": True, "projection_bias": True}  # one key sets both
    if "num_query_groups" not in keys:
        changes["num_query_groups"] = model.num_attention_heads
    if model.position_embedding_type == "none" and "position_embedding_type" not in fixed:
        changes["position_embedding_type"] = "learned_absolute"
    if model.softmax_type == "off-by-one" and fixed.get("softmax_type") == "learnable":
        changes["softmax_type"] = "learnable"
    if keys.get("moe_ffn_hidden_size") == keys["ffn_hidden_size"]:  # it has no dense layer
        changes["ffn_hidden_size"] = model.moe_ffn_hidden_size
    shared = "moe_shared_expert_intermediate_size"
    if shared in keys and not getattr(model, shared):
        changes[shared] = model.moe_ffn_hidden_size
        changes["moe_shared_expert_gate"] = fixed.get("moe_shared_expert_gate", False)
    return _as_imported(replace(model, **changes))


def _as_imported(model: ModelConfig) -> ModelConfig:
    """Where several settings mean the same, take the one that an import gives."""
    changes: dict[str, Any] = {}
    scale, yarn = model.softmax_scale, model.yarn
    has_gain = model.multi_latent_attention and yarn and yarn.mscale_all_dim
    if scale and not has_gain and math.isclose(scale, model.kv_channels**-0.5):
        changes["softmax_scale"] = None
    if yarn:
        is_ratio = yarn.mscale and yarn.mscale_all_dim
        is_usual = (yarn.mscale, yarn.mscale_all_dim) == (1, 0)
        if yarn.attention_factor or not (is_ratio or is_usual):
            amplitude = RotarySpec(0, 0, yarn=yarn).amplitude
            changes["yarn"] = replace(yarn, mscale=1.0, attention_factor=amplitude)
    if model.window_rotary_base == model.rotary_base:
        is_scaled = any(getattr(model, field) for field in ROPE_SCALING_FIELDS)
        changes["window_rotary_base"] = model.rotary_base if is_scaled else None
    if model.moe_router_topk_scaling_factor == 1:
        changes["moe_router_topk_scaling_factor"] = None
    if model.moe_router_group_topk == model.moe_router_num_groups:
        changes |= dict.fromkeys(GROUP_FIELDS)
    return replace(model, **changes)


def _unsupported_options(target: ExportTarget) -> Iterator[str]:
    """Every field of the model that would come back changed if its config.json were imported."""
    model, family = target.model, MODEL_FAMILIES[target.model_type]
    hidden, heads, values = model.hidden_size, model.num_attention_heads, vars(model)
    config = ConfigReader(config_json(target, {}), "", family.defaults)
    ignored = (
        _IGNORED_FIELDS | {"vocab_size"} | (set() if has_rope(model) else _IGNORED_WITHOUT_ROPE)
    )
    assumed = {"num_query_groups": heads, "kv_channels": hidden / heads} | family.fixed
    assumed |= {name: formula(values) for name, formula in family.derived.items()}
    if has_rope(model) and model.rope_scaling and model.rotary_seq_len_interpolation_factor:
        yield "--use-rope-scaling together with --rotary-seq-len-interpolation-factor"
        ignored.add("rotary_seq_len_interpolation_factor")
    for field in fields(model):
        name, imported = field.name, assumed.get(field.name, field.default)
        if key := family.keys.get(name):
            imported = MISSING
            with suppress(ConfigError):
                imported = key.read(config, name, values)
        if name not in ignored and not _is_close(values[name], imported):
            yield _option_name(name, values[name])
    if hidden % heads and family.heads_divide_hidden_size:
        yield "--hidden-size that the heads do not divide"


def _is_close(ours: Any, theirs: Any) -> bool:
    """Equality, to six digits for floats: a flag gives a square root only approximately."""
    are_floats = isinstance(ours, float) and isinstance(theirs, float)
    return math.isclose(ours, theirs, rel_tol=1e-6) if are_floats else bool(ours == theirs)


def _option_name(field: str, value: Any) -> str:
    flag = "--" + field.replace("_", "-")
    if field in _OPTION_NAMES:
        return _OPTION_NAMES[field]
    if field == "activation":
        return f"--{value.replace('_', '-')}"
    if value is None or value is False:
        return f"form without {flag}"
    return flag if value is True else f"{flag} {value}"
