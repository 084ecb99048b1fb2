"""Parses the flags of rotary positions: their scaling, YaRN, and the layers that differ."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from megatron_lite.arguments.flag import Flag, Flags
from megatron_lite.arguments.values import (
    ABOVE_ZERO,
    NUMBER,
    SIZE,
    Choice,
    Float,
    LayerPattern,
    check_pattern_length,
)
from megatron_lite.config import ModelConfig, RopeScaling, YarnScaling
from megatron_lite.errors import ConfigError
from megatron_lite.spec.layout_checks import nearest_multiples
from megatron_lite.spec.rotary import has_rope, rotary_channels

_TYPE, _MLA = "--position-embedding-type", "--multi-latent-attention"
_INTERPOLATION, _ROUNDING = "--rotary-seq-len-interpolation-factor", "correction-range-round-to-int"
_LATENT_CONTEXT = "--original-max-position-embeddings"

# fmt: off
POSITIONS = (
    Flag(_TYPE, Choice("learned_absolute", "rope", "yarn", "none"), "how positions are encoded"),
    Flag("--rotary-base", ABOVE_ZERO, "base of the rotary frequencies"),
    Flag("--rotary-percent", Float(positive=True, maximum=1), "share of each head that is rotated"),
    Flag("--rotary-interleaved", None, "rotate neighbouring channels, not halves"),
    Flag(_INTERPOLATION, ABOVE_ZERO, "divisor of positions"),
    Flag("--use-rope-scaling", None, "Llama 3's scaling of the long wavelengths"),
    Flag("--rope-scaling-factor", ABOVE_ZERO, "scaling factor", RopeScaling.factor,
         needs="--use-rope-scaling"),
    Flag("--no-rope-freq", LayerPattern(), "every Nth layer has no RoPE, counting from 1; or for "
         "each layer a 1 if it has none, as in `([0]*3+[1])*9`", None),
    Flag("--window-rotary-base", ABOVE_ZERO, "the base in layers with a sliding window, which then "
         "have no scaling, as in Gemma 3", ours=True),
    Flag("--rope-type", Choice("yarn", "rope"), "positions under --multi-latent-attention", "yarn"),
    Flag("--rotary-scaling-factor", ABOVE_ZERO, "YaRN stretches the context by this",
         YarnScaling.factor),
    Flag("--mscale", NUMBER, "weight of YaRN's gain on the rotated channels", YarnScaling.mscale),
    Flag("--mscale-all-dim", NUMBER, "weight of YaRN's gain on all channels, under MLA; the "
         "rotated channels are divided by it", YarnScaling.mscale_all_dim),
    Flag("--yarn-original-max-position-embeddings", SIZE, "the context before stretching",
         YarnScaling.original_max_position_embeddings),
    Flag(_LATENT_CONTEXT, SIZE, "the same under MLA, which reads none of Megatron's --yarn-* flags",
         YarnScaling.original_max_position_embeddings),
    Flag("--yarn-beta-fast", ABOVE_ZERO, "pairs with more turns in that context are not stretched",
         YarnScaling.beta_fast),
    Flag("--yarn-beta-slow", ABOVE_ZERO, "pairs with fewer turns are stretched in full",
         YarnScaling.beta_slow),
    Flag(f"--yarn-{_ROUNDING}", None, "round the range between those pairs outwards (the default)"),
    Flag(f"--no-yarn-{_ROUNDING}", None, "leave it unrounded, as gpt-oss does"),
    Flag("--yarn-attention-factor", ABOVE_ZERO, "the gain on the rotated channels, in place of "
         "the one from --mscale and --mscale-all-dim", ours=True),
    Flag("--enable-gpt-oss", None, "accepted with a notice: as in Megatron's training, it changes "
         "nothing"),
)
# fmt: on

_YARN_FIELDS = {
    "--rotary-scaling-factor": "factor",
    "--mscale": "mscale",
    "--mscale-all-dim": "mscale_all_dim",
    "--yarn-original-max-position-embeddings": "original_max_position_embeddings",
    _LATENT_CONTEXT: "original_max_position_embeddings",
    "--yarn-beta-fast": "beta_fast",
    "--yarn-beta-slow": "beta_slow",
    f"--yarn-{_ROUNDING}": "round_to_int",
    f"--no-yarn-{_ROUNDING}": "round_to_int",
    "--yarn-attention-factor": "attention_factor",
}
_PLAIN_SCALING = (_INTERPOLATION, "--use-rope-scaling", "--rope-scaling-factor")


def with_rotary_flags(flags: Flags, model: ModelConfig) -> ModelConfig:
    """The model with its rotary fields derived from the flags."""
    is_latent, kind = model.multi_latent_attention, flags.position_embedding_type
    if is_latent and flags.rotary_interleaved:
        raise ConfigError(
            f"--rotary-interleaved cannot go with {_MLA}, which rotates neighbouring channels "
            "anyway; leave it out."
        )
    if is_latent and kind == "learned_absolute":
        flags.notes.append(f"{_MLA} gets learned positions besides RoPE; {_TYPE} rope drops them")
    model = replace(model, position_embedding_type=_stored_type(flags, model), rotary_percent=1.0)
    is_yarn = flags.rope_type == "yarn" if is_latent else kind == "yarn"
    flags = _without_unused(flags, model, is_yarn)
    model = replace(
        model,
        rotary_percent=flags.rotary_percent,
        rotary_interleaved=flags.rotary_interleaved or is_latent,
        rotary_seq_len_interpolation_factor=flags.rotary_seq_len_interpolation_factor,
        rope_scaling=RopeScaling(flags.rope_scaling_factor) if flags.use_rope_scaling else None,
        no_rope_freq=_layers_without_rope(flags, model.num_layers),
        window_rotary_base=flags.window_rotary_base,
        yarn=_yarn(flags, None) if is_yarn else None,
    )
    return replace(
        model, softmax_scale=model.softmax_scale or _mla_scale_without_yarn(flags, model)
    )


def rotary_fields_set(flags: Flags, model: ModelConfig) -> Iterator[tuple[str, str, Any]]:
    """(flag, field, value) for each field of a pretrained model that a given flag sets."""
    is_latent = model.multi_latent_attention
    chooser = "--rope-type" if is_latent else _TYPE
    is_yarn = flags.given.get(chooser, "yarn" if model.yarn or is_latent else "") == "yarn"
    flags = _without_unused(flags, model, is_yarn)
    scaling = model.rope_scaling or RopeScaling()
    rows: list[tuple[str, str, Any]] = [
        (_TYPE, "position_embedding_type", _stored_type(flags, model)),
        (chooser, "yarn", model.yarn if is_yarn else None),
        (chooser, "softmax_scale", _mla_scale_without_yarn(flags, model) or model.softmax_scale),
        ("--use-rope-scaling", "rope_scaling", scaling),
        (
            "--rope-scaling-factor",
            "rope_scaling",
            replace(scaling, factor=flags.rope_scaling_factor),
        ),
        ("--no-rope-freq", "no_rope_freq", _layers_without_rope(flags, model.num_layers)),
    ]
    for name in _YARN_FIELDS if is_yarn else ():
        rows.append((name, "yarn", _yarn(flags.without(*_YARN_FIELDS.keys() - {name}), model.yarn)))
    named = {row[0] for row in rows}
    plain = (flag for flag in POSITIONS if flag.name not in named and hasattr(model, flag.dest))
    rows += [(flag.name, flag.dest, flags.values[flag.dest]) for flag in plain]
    return (row for row in rows if row[0] in flags.given)


def rotary_values(model: ModelConfig) -> dict[str, object]:
    """For the list of arguments: the final values of the flags that have no field of their own."""
    yarn, is_latent = model.yarn or YarnScaling(), model.multi_latent_attention
    fields = ((flag.dest, _YARN_FIELDS.get(flag.name)) for flag in POSITIONS)
    values = {dest: getattr(yarn, field) for dest, field in fields if field}
    if model.yarn and not is_latent:
        values["position_embedding_type"] = "yarn"
    return values | {
        "use_rope_scaling": model.rope_scaling is not None,
        "rope_type": "yarn" if model.yarn and is_latent else "rope",
    }


def check_rotary(flags: Flags, model: ModelConfig) -> None:
    if flags.enable_gpt_oss:
        flags.notes.append(
            "--enable-gpt-oss has no effect, as in Megatron, where only ModelOpt's models read it; "
            f"gpt-oss's positions are {_TYPE} yarn --rotary-base 150000 --rotary-scaling-factor 32 "
            f"--no-yarn-{_ROUNDING}"
        )
    if not flags.position_embedding and model.position_embedding_type != "rope":
        raise ConfigError(
            f"--no-position-embedding goes only with rotary positions; replace it with {_TYPE} "
            "rope or none."
        )
    rotated = rotary_channels(model)
    if has_rope(model) and (rotated % 2 or not rotated):
        head = f"{model.kv_channels} (--kv-channels)"
        if model.multi_latent_attention:
            head = f"{model.qk_pos_emb_head_dim} (--qk-pos-emb-head-dim)"
        raise ConfigError(
            f"rotary positions turn pairs of channels, but --rotary-percent "
            f"{model.rotary_percent:g} of a head of {head} is {rotated}; change either so that it "
            f"is {nearest_multiples(rotated, 2)}."
        )
    if (yarn := model.yarn) and yarn.beta_fast < yarn.beta_slow:
        raise ConfigError(
            f"--yarn-beta-fast {yarn.beta_fast:g} is below --yarn-beta-slow {yarn.beta_slow:g}; "
            "swap them."
        )
    if yarn and model.rotary_base <= 1:
        raise ConfigError(
            f"YaRN needs a --rotary-base above 1, not {model.rotary_base:g}; 10000 is usual."
        )


def _stored_type(flags: Flags, model: ModelConfig) -> Any:
    """YaRN is stored as RoPE with a scaling, and MLA always has RoPE."""
    kind = flags.position_embedding_type
    return "rope" if kind == "yarn" or (kind == "none" and model.multi_latent_attention) else kind


def _without_unused(flags: Flags, model: ModelConfig, is_yarn: bool) -> Flags:
    """Drop the flags that Megatron would not read for this model, with a note for each."""
    unused: dict[str, str] = {}

    def drop(why: str, *names: str) -> None:
        unused.update({name: why for name in flags.present(*names) if name not in unused})

    if model.multi_latent_attention:
        fixed = [f.name for f in POSITIONS if "yarn-" in f.name and not f.ours]
        drop(f"under {_MLA}", *fixed, *_PLAIN_SCALING, "--no-rope-freq")
        if not is_yarn:
            drop("under --rope-type rope", "--mscale", "--yarn-attention-factor", _LATENT_CONTEXT)
            if not _mla_scale_without_yarn(flags, model):
                drop("under --rope-type rope", *_YARN_FIELDS)
        if flags.position_embedding_type == "none":
            flags.notes.append(f"{_TYPE} none has no effect under {_MLA}, which always has RoPE")
    else:
        drop(f"without {_MLA}", "--rope-type", _LATENT_CONTEXT)
        if not is_yarn:
            drop(f"without {_TYPE} yarn", *_YARN_FIELDS)
    if is_yarn:
        partial = ["--rotary-percent"] * (flags.rotary_percent != model.rotary_percent)
        drop("under YaRN", *_PLAIN_SCALING, *partial)
    if not has_rope(model):
        drop(f"without {_TYPE} rope", "--no-rope-freq", "--window-rotary-base")
        # These are stored all the same, as they are in existing checkpoints.
        stored = ("--rotary-base", "--rotary-percent", "--rotary-interleaved", *_PLAIN_SCALING[:2])
        flags.notes += [f"{n} has no effect without {_TYPE} rope" for n in flags.present(*stored)]
    if model.window_size is None:
        drop("without --window-size", "--window-rotary-base")
    if "--yarn-attention-factor" in flags.given.keys() - unused.keys():
        drop("under --yarn-attention-factor", "--mscale")
    flags.notes += [f"{name} has no effect {why}" for name, why in unused.items()]
    return flags.without(*unused)


def _yarn(flags: Flags, start: YarnScaling | None) -> YarnScaling | None:
    """`start` with the given flags applied, or None if that is plain RoPE."""
    given = {_YARN_FIELDS[name]: flags.given[name] for name in flags.present(*_YARN_FIELDS)}
    yarn = replace(start or YarnScaling(), **given)
    if yarn.factor != 1 or yarn.attention_factor or yarn == start:
        return yarn
    if idle := flags.present(*_YARN_FIELDS.keys() - {"--rotary-scaling-factor"}):
        flags.notes.append(f"{' '.join(idle)}: no effect while --rotary-scaling-factor is 1")
    return None


def _mla_scale_without_yarn(flags: Flags, model: ModelConfig) -> float | None:
    """MLA's softmax scale under --rope-type rope, where Megatron still applies YaRN's gain."""
    gain = YarnScaling(flags.rotary_scaling_factor).gain(flags.mscale_all_dim)
    applies = model.multi_latent_attention and flags.rope_type == "rope" and gain != 1
    return gain**2 / math.sqrt(model.kv_channels) if applies else None


def _layers_without_rope(flags: Flags, num_layers: int) -> tuple[int, ...]:
    """--no-rope-freq as a 0 or 1 for each layer. Empty if all layers have RoPE."""
    if (pattern := flags.no_rope_freq) is None:
        return ()
    if isinstance(pattern, int):
        pattern = tuple(int(layer % pattern == 0) for layer in range(1, num_layers + 1))
    check_pattern_length("--no-rope-freq", pattern, num_layers)
    if not any(pattern):
        flags.notes.append(f"--no-rope-freq has no effect on a model of {num_layers} layers")
    return pattern if any(pattern) else ()
