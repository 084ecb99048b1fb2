"""The flags that describe a model to Megatron. What they cannot describe is refused by name."""

from collections.abc import Iterable, Iterator
from dataclasses import fields, is_dataclass, replace
from typing import Any

from megatron_lite.arguments.command_line import read_flags
from megatron_lite.arguments.flag import Flag
from megatron_lite.arguments.model import model_from_flags
from megatron_lite.arguments.table import FLAGS, TOKENIZER
from megatron_lite.config import ModelConfig, TokenizerConfig, YarnScaling
from megatron_lite.errors import ConfigError

_Values = dict[str, Any]  # by flag: its value, True for a switch, or None or False to leave it out

# No flag of the architecture sets these, and they leave the meaning of trained weights alone.
_NOT_EXPORTED = ("vocab_size", "padded_vocab_size", "init_method_std", "embedding_init_method_std")
_FIELDS = [field.name for field in fields(ModelConfig) if field.name not in _NOT_EXPORTED]
_MODEL_FLAGS = [flag for flag in FLAGS if flag.dest in _FIELDS and not flag.alias_for]
_INTEGERS = ("--rotary-base", "--rotary-seq-len-interpolation-factor")  # to Megatron's parser
_ACTIVATIONS = ("swiglu", "squared_relu", "quick_geglu")  # each has a flag of its name
_YARN_CONTEXT = YarnScaling.original_max_position_embeddings
_OPTION_NAMES = {
    "qkv_bias": "a bias on the latents of --multi-latent-attention",
    "rotary_interleaved": "--multi-latent-attention that rotates halves, not neighbours",
    "latent_norm_epsilon": "--attention-latent-norm-epsilon, which Megatron's MLA ignores",
}


def with_megatron_biases(model: ModelConfig) -> ModelConfig:
    """The model with any biases that Megatron needs besides its own. As zeros they change nothing.

    Megatron has one switch for all biases, and only with that is its GELU the tanh form.
    """
    if model.mlp_bias or model.projection_bias or model.activation == "gelu_tanh":
        qkv_bias = model.qkv_bias or not model.multi_latent_attention
        return replace(model, mlp_bias=True, projection_bias=True, qkv_bias=qkv_bias)
    return model


def model_flags(model: ModelConfig) -> list[str]:
    """Megatron's flags for the model. They are parsed back, and any difference is refused."""
    values = _same_named(_MODEL_FLAGS, model) | _derived(model)
    words = _words(values)
    lacking = list(_beyond_megatrons_limits(model, values))
    try:
        described = model_from_flags(read_flags(words, None))
    except ConfigError as error:
        raise ConfigError(f"Megatron's flags cannot describe this model: {error}") from error
    for name in _FIELDS:
        if (ours := getattr(model, name)) != (theirs := getattr(described, name)):
            lacking.append(_OPTION_NAMES.get(name) or _option(name, ours, theirs))
    if lacking:
        raise ConfigError(f"Megatron cannot express this model, which has {'; '.join(lacking)}.")
    return words


def export_notices(model: ModelConfig) -> Iterator[str]:
    if with_megatron_biases(model) != model:
        yield "Megatron has one switch for all biases, so those that the model lacks are zeros"
    if model.activation == "gelu_tanh" and model.num_experts:
        yield (
            "WARNING: Megatron's experts have no tanh form of GELU; add --no-bias-gelu-fusion "
            "there, for the exact form, which differs by up to 5e-4"
        )
    if model.multi_latent_attention and model.qk_layernorm and not model.q_lora_rank:
        yield (
            "WARNING: under --qk-layernorm with no --q-lora-rank, megatron-core 0.21 adds a norm "
            "before MLA's queries that this model lacks; load it in a version without, such as 0.16"
        )


def tokenizer_flags(tokenizer: TokenizerConfig) -> list[str]:
    values = _same_named((flag for flag in TOKENIZER if hasattr(tokenizer, flag.dest)), tokenizer)
    values["--tokenizer-special-tokens"] = values.pop("--tiktoken-special-tokens", None)  # renamed
    return _words(values)


def _same_named(table: Iterable[Flag], config: object) -> _Values:
    """Megatron's flags that fill a field of their own name, where that is not their default."""
    values = {flag: getattr(config, flag.dest) for flag in table if not flag.ours}
    return {flag.name: value for flag, value in values.items() if value != flag.value_if_absent}


def _derived(model: ModelConfig) -> _Values:
    """The flags that the parser derives other fields from."""
    is_latent, has_bias = model.multi_latent_attention, model.mlp_bias
    is_grouped = model.num_query_groups != model.num_attention_heads
    patterns = ("moe_layer_freq", "window_attn_skip_freq", "no_rope_freq")
    values: _Values = {
        "--kv-channels": not is_latent and model.kv_channels,
        "--group-query-attention": is_grouped,
        "--num-query-groups": is_grouped and model.num_query_groups,
        **{_flag(name): model.activation == name for name in _ACTIVATIONS},
        # Megatron's fused activations fail on the others, or clamp before they add the bias.
        "--no-bias-gelu-fusion": has_bias and model.activation not in ("gelu_tanh", "swiglu"),
        "--no-bias-swiglu-fusion": model.activation == "swiglu"
        and bool(model.glu_linear_offset or (has_bias and model.num_experts)),
        "--disable-bias-linear": not has_bias,
        "--add-qkv-bias": model.qkv_bias and not has_bias and not is_latent,
        "--untie-embeddings-and-output-weights": not model.tied_embeddings,
        "--moe-ffn-hidden-size": model.moe_ffn_hidden_size or None,
        "--window-size": model.window_size is not None and f"{model.window_size},0",
        **{_flag(name): _pattern(getattr(model, name)) for name in patterns},
        "--use-rope-scaling": model.rope_scaling is not None,
        "--rope-scaling-factor": model.rope_scaling and model.rope_scaling.factor,
        "--attn-logit-softcapping": model.attn_logit_softcapping,  # Megatron's since core 0.21
    }
    if is_latent:
        values["--rope-type"] = "yarn" if model.yarn else "rope"
        values["--rotary-interleaved"] = False
    if yarn := model.yarn:
        values["--rotary-scaling-factor"] = yarn.factor
        values |= {"--mscale": yarn.mscale, "--mscale-all-dim": yarn.mscale_all_dim}
    if yarn and is_latent:
        context = yarn.original_max_position_embeddings  # older parsers lack the flag
        values["--original-max-position-embeddings"] = context != _YARN_CONTEXT and context
    elif yarn:
        values |= {
            "--position-embedding-type": "yarn",
            "--yarn-original-max-position-embeddings": yarn.original_max_position_embeddings,
            "--yarn-beta-fast": yarn.beta_fast,
            "--yarn-beta-slow": yarn.beta_slow,
            "--no-yarn-correction-range-round-to-int": not yarn.round_to_int,
        }
    return values


def _beyond_megatrons_limits(model: ModelConfig, values: _Values) -> Iterator[str]:
    """Values of Megatron's flags that we take, and it does not."""
    for name in _INTEGERS:
        if values.get(name, 0) % 1:
            yield f"{name} {values[name]}, which is not a whole number"
    if model.yarn and values.get("--rotary-interleaved"):
        yield "--rotary-interleaved with YaRN"
    if model.mtp_num_layers and values.get("--position-embedding-type") == "yarn":
        yield "--mtp-num-layers with --position-embedding-type yarn"
    if model.moe_shared_expert_intermediate_size and model.mlp_bias:
        yield "biases and a shared expert (--moe-shared-expert-intermediate-size)"
    is_clamped = model.activation == "swiglu" and model.activation_func_clamp_value
    if is_clamped and (model.glu_linear_offset or not model.num_experts):
        beside = "--glu-linear-offset" if model.glu_linear_offset else "no experts"
        yield f"--activation-func-clamp-value with --swiglu and {beside}"


def _words(values: _Values) -> list[str]:
    words = []
    for name, value in values.items():
        if value is not None and value is not False:
            given = () if value is True else value if isinstance(value, tuple) else (value,)
            words += [name, *map(_word, given)]
    return words


def _word(value: object) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _pattern(layers: tuple[int, ...]) -> str | None:
    return f"[{','.join(map(str, layers))}]" if layers else None


def _flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def _option(field: str, value: object, nearest: object) -> str:
    """A setting by its flag, or else by its field. `nearest` is what Megatron would make of it."""
    if is_dataclass(value) and nearest:
        changed = (f"{k} {_word(v)}" for k, v in vars(value).items() if v != getattr(nearest, k))
        return f"{field} with {' and '.join(changed)}"
    if all(flag.dest != field for flag in _MODEL_FLAGS):
        return f"the {field.replace('_', ' ')} {value}"
    return _flag(field) if value is True else f"{_flag(field)} {_word(value)}"
