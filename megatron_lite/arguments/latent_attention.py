"""Parses the flags of multi-latent attention (MLA)."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from megatron_lite.arguments.flag import Flag, Flags
from megatron_lite.arguments.values import ABOVE_ZERO, SIZE
from megatron_lite.config import ModelConfig
from megatron_lite.errors import ConfigError

_MLA, _EPSILON = "--multi-latent-attention", "--attention-latent-norm-epsilon"

# fmt: off
LATENT_ATTENTION = (
    Flag(_MLA, None, "MLA: keys and values come from one low-rank latent, as in DeepSeek-V3"),
    Flag("--q-lora-rank", SIZE, "size of the queries' latent (default none)", needs=_MLA),
    Flag("--kv-lora-rank", SIZE, "size of the latent of keys and values", needs=_MLA),
    Flag("--qk-head-dim", SIZE, "channels of a query or key head that are not rotated", needs=_MLA),
    Flag("--qk-pos-emb-head-dim", SIZE, "those that are rotated", needs=_MLA),
    Flag("--v-head-dim", SIZE, "size of a value head", needs=_MLA),
    Flag(_EPSILON, ABOVE_ZERO, "that of the latents' norms, which --qk-layernorm adds (default "
         "--norm-epsilon)", needs=_MLA),
)
# fmt: on

# These shape plain attention only.
_UNUSED = ("--kv-channels", "--add-qkv-bias", "--qk-layernorm-across-heads")


def without_unused_attention_flags(flags: Flags, is_latent: bool) -> Flags:
    """Drop the flags of the kind of attention that the model does not have."""
    if not is_latent:
        return flags.without(*(flag.name for flag in LATENT_ATTENTION[1:]))
    if flags.group_query_attention:
        raise ConfigError(
            f"--group-query-attention cannot go with {_MLA}, whose heads all share one latent; "
            "keep one."
        )
    flags.notes += [f"{name} has no effect under {_MLA}" for name in flags.present(*_UNUSED)]
    return flags.without(*_UNUSED)


def with_latent_flags(flags: Flags, model: ModelConfig) -> ModelConfig:
    """Fill in the fields that MLA derives. As in Megatron, only its output layer has a bias."""
    if not model.multi_latent_attention:
        return model
    return replace(
        model,
        kv_channels=model.qk_head_dim + model.qk_pos_emb_head_dim,
        qkv_bias=False,
        latent_norm_epsilon=_epsilon(flags, model),
    )


def latent_fields_set(flags: Flags, model: ModelConfig) -> Iterator[tuple[str, str, Any]]:
    """(flag, field, value) for each field of a pretrained model that a given flag sets."""
    for flag in LATENT_ATTENTION:
        if (value := flags.given.get(flag.name)) is None:
            continue
        if flag.name != _EPSILON:
            yield flag.name, flag.dest, value
        elif value != (model.latent_norm_epsilon or model.norm_epsilon):
            yield flag.name, "latent_norm_epsilon", value if model.qk_layernorm else None


def check_latent_attention(model: ModelConfig) -> None:
    if model.multi_latent_attention and model.attention_output_gate:
        raise ConfigError(f"--attention-output-gate cannot go with {_MLA}; keep one.")


def _epsilon(flags: Flags, model: ModelConfig) -> float | None:
    epsilon: float | None = flags.attention_latent_norm_epsilon
    if epsilon and not model.qk_layernorm:
        flags.notes.append(f"{_EPSILON} has no effect without --qk-layernorm")
    return epsilon if model.qk_layernorm and epsilon != model.norm_epsilon else None
