"""Builds `ModelConfig` from the flags, or checks the flags against a pretrained model's.

A flag fills the field of its own name, so only fields that are derived need a line here.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from megatron_lite.arguments.attention import window_fields
from megatron_lite.arguments.flag import Flags
from megatron_lite.arguments.latent_attention import (
    check_latent_attention,
    latent_fields_set,
    with_latent_flags,
    without_unused_attention_flags,
)
from megatron_lite.arguments.layer_form import (
    activation_flags,
    checked_layer_form,
    layer_form_fields,
    without_unused_form_flags,
)
from megatron_lite.arguments.moe import check_moe, moe_fields, sparse_layers
from megatron_lite.arguments.mtp import with_checked_mtp
from megatron_lite.arguments.rotary import check_rotary, rotary_fields_set, with_rotary_flags
from megatron_lite.arguments.table import EXPERTS, MODEL
from megatron_lite.config import TRAINING_ONLY_FIELDS, ModelConfig
from megatron_lite.errors import ConfigError
from megatron_lite.spec.layout_checks import divisors, one_of

REQUIRED_FLAGS = (
    "--num-layers",
    "--hidden-size",
    "--num-attention-heads",
    "--max-position-embeddings",
)


def model_from_flags(flags: Flags) -> ModelConfig:
    flags = without_unused_attention_flags(flags, flags.multi_latent_attention)
    hidden, heads = flags.hidden_size, flags.num_attention_heads
    if flags.kv_channels is None and hidden % heads and not flags.multi_latent_attention:
        raise ConfigError(
            f"--num-attention-heads {heads} does not divide --hidden-size {hidden}; choose "
            f"{one_of(divisors(hidden))} heads, or give --kv-channels."
        )
    if "--num-query-groups" in flags.given and not flags.group_query_attention:
        flags.notes.append("--num-query-groups has no effect without --group-query-attention")
    bias = not flags.disable_bias_linear
    embedding_std = flags.given.get("--embedding-init-method-std", flags.init_method_std)
    ffn_hidden_size = flags.ffn_hidden_size or _default_ffn_size(flags)
    model = flags.to_config(
        ModelConfig,
        num_query_groups=flags.num_query_groups if flags.group_query_attention else heads,
        kv_channels=flags.kv_channels or hidden // heads,
        ffn_hidden_size=ffn_hidden_size,
        vocab_size=0,
        padded_vocab_size=0,
        qk_layernorm_across_heads=flags.qk_layernorm and flags.qk_layernorm_across_heads,
        qkv_bias=bias or flags.add_qkv_bias,
        projection_bias=bias,
        mlp_bias=bias,
        tied_embeddings=not flags.untie_embeddings_and_output_weights,
        embedding_init_method_std=embedding_std,
        **layer_form_fields(flags),
        **window_fields(flags, flags.num_layers),
        **moe_fields(flags, flags.num_layers, ffn_hidden_size),
    )
    model = with_rotary_flags(flags, with_latent_flags(flags, model))
    model = checked_layer_form(flags, model)
    _check_model(flags, model)
    return with_checked_mtp(model)


def model_from_pretrained(flags: Flags, model: ModelConfig, source: str) -> ModelConfig:
    flags = without_unused_attention_flags(flags, model.multi_latent_attention)
    flags = without_unused_form_flags(flags, model)
    free = {*TRAINING_ONLY_FIELDS, "mtp_num_layers", "mtp_use_repeated_layer"}
    if model.position_embedding_type != "learned_absolute":  # no learned table fixes the length
        free.add("max_position_embeddings")
    changes, conflicts = {}, []
    for flag, field, value in _fields_set_by_flags(flags, model):
        if field in free:
            changes[field] = value
        elif field == "num_experts" and value and not model.num_experts:
            conflicts.append(
                f"{flags.as_typed(flag)} conflicts with {source}, whose num_experts is 0; add "
                "--moe-use-upcycling to make experts of its MLPs."
            )
        elif value != (actual := getattr(model, field)):
            conflicts.append(
                f"{flags.as_typed(flag)} conflicts with {source}, whose {field} is {actual}; leave "
                "the flag out, as the architecture comes from there."
            )
    if conflicts:
        raise ConfigError("\n".join(conflicts))
    model = replace(model, **changes)
    _check_model(flags, model)
    return with_checked_mtp(model)


def _fields_set_by_flags(flags: Flags, model: ModelConfig) -> Iterator[tuple[str, str, Any]]:
    """(flag, field, value) for each `ModelConfig` field that a given flag sets."""
    yield from rotary_fields_set(flags, model)
    yield from latent_fields_set(flags, model)
    indirect: list[tuple[str, str, Any]] = [
        *((flag, "activation", name) for flag, name in activation_flags(flags)),
        ("--disable-bias-linear", "mlp_bias", False),
        ("--disable-bias-linear", "projection_bias", False),
        ("--disable-bias-linear", "qkv_bias", flags.add_qkv_bias),
        ("--add-qkv-bias", "qkv_bias", True),
        ("--untie-embeddings-and-output-weights", "tied_embeddings", False),
    ]
    if model.activation == "gelu_tanh":
        indirect.append(("--no-bias-gelu-fusion", "activation", "gelu"))
    yield from (row for row in indirect if row[0] in flags.given)
    windows = window_fields(flags, model.num_layers, model.window_size)
    # Without experts, only --num-experts has an effect.
    for flag in MODEL + (EXPERTS if model.num_experts else EXPERTS[:1]):
        if flag.name in flags.given and hasattr(model, flag.dest):
            value = flags.given[flag.name]
            if flag.name == "--moe-layer-freq":
                value = sparse_layers(flags, model.num_layers)
            elif flag.dest in windows:
                value = windows[flag.dest]
            elif flag.name == "--moe-router-pre-softmax":  # which other scores do without
                value = model.moe_router_score_function == "softmax"
            yield flag.name, flag.dest, value


def _default_ffn_size(flags: Flags) -> int:
    if not flags.swiglu:
        return int(4 * flags.hidden_size)
    size: int = 8 * flags.hidden_size // 3 // 64 * 64
    if not size:
        raise ConfigError(
            f"--swiglu rounds the MLP's width down to 0 at --hidden-size {flags.hidden_size}; "
            "give --ffn-hidden-size."
        )
    return size


def _check_model(flags: Flags, model: ModelConfig) -> None:
    check_moe(model)
    check_latent_attention(model)
    check_rotary(flags, model)
    heads = model.num_attention_heads
    if heads % model.num_query_groups:
        raise ConfigError(
            f"--num-query-groups {model.num_query_groups} does not divide --num-attention-heads "
            f"{heads}; choose {one_of(divisors(heads))}."
        )
