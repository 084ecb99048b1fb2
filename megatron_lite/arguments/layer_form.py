"""The flags for the form of a layer: its activation, its norms, and the model's fixed factors."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from megatron_lite.arguments.flag import Flag, Flags
from megatron_lite.arguments.values import ABOVE_ZERO, Choice, Float, SignedFloat
from megatron_lite.config import ModelConfig
from megatron_lite.errors import ConfigError

_GLU_FLAGS = ("--glu-linear-offset", "--activation-func-clamp-value")
_LIMIT = Float(positive=True, maximum=1e4)  # well within the range of fp16

# fmt: off
LAYER_FORM = (
    Flag("--swiglu", None, "gated SiLU in place of GELU"),
    Flag("--geglu", Choice("tanh", "exact"), "gated GELU in this form; Gemma's is `tanh`",
         ours=True),
    Flag("--quick-geglu", None, "a gate of x sigmoid(1.702 x), as in gpt-oss"),
    Flag("--squared-relu", None, "squared ReLU in place of GELU"),
    Flag("--no-bias-gelu-fusion", None, "exact GELU in place of the tanh form"),
    Flag("--glu-linear-offset", SignedFloat(), "added to the half that a gate multiplies"),
    Flag("--activation-func-clamp-value", _LIMIT,
         "first clamp a gate's input to at most X, and the other half to +- X"),
    Flag("--norm-placement", Choice("pre", "post", "sandwich"), "normalise the input of attention "
         "and of the MLP, their output (OLMo 2), or both (Gemma 2)", ours=True),
    Flag("--parallel-residual", None, "the MLP reads the layer's input, as in GPT-NeoX", ours=True),
    Flag("--parallel-residual-shared-norm", None, "one norm serves both branches, as in StableLM",
         needs="--parallel-residual", ours=True),
    Flag("--embedding-multiplier", ABOVE_ZERO, "multiplies the word embeddings", ours=True),
    Flag("--residual-multiplier", ABOVE_ZERO, "multiplies the output of attention and of the MLP",
         ours=True),
    Flag("--logits-divisor", ABOVE_ZERO, "divides the logits", ours=True),
    Flag("--final-logit-softcapping", _LIMIT, "the logits become X tanh(logits / X)", ours=True),
)
# fmt: on


def layer_form_fields(flags: Flags) -> dict[str, Any]:
    """The fields of `ModelConfig` that do not simply take their flag's value."""
    # Megatron's fused bias-GELU kernel is the tanh form, and its unfused GELU is the exact one.
    gelu = "gelu_tanh" if flags.bias_gelu_fusion and not flags.disable_bias_linear else "gelu"
    shares_norm = flags.parallel_residual and flags.parallel_residual_shared_norm
    return {
        "activation": next((name for _, name in activation_flags(flags)), gelu),
        "parallel_residual_shared_norm": shares_norm,
    }


def activation_flags(flags: Flags) -> Iterator[tuple[str, str]]:
    """The given flag that names an activation, if any, and that activation."""
    names = {
        "--swiglu": "swiglu",
        "--geglu": "geglu_tanh" if flags.geglu == "tanh" else "geglu",
        "--quick-geglu": "quick_geglu",
        "--squared-relu": "squared_relu",
    }
    return ((flag, names[flag]) for flag in flags.present(*names))


def checked_layer_form(flags: Flags, model: ModelConfig) -> ModelConfig:
    """Check `model`, and reset the fields that have no effect, so equal models compare equal."""
    if model.parallel_residual_shared_norm and model.norm_placement == "post":
        raise ConfigError(
            "--parallel-residual-shared-norm shares the norm before the branches, and "
            "--norm-placement post has none there; leave one out, or choose sandwich."
        )
    if model.gated_linear_unit:
        return model
    _note_glu_flags(flags)
    return replace(model, glu_linear_offset=0.0, activation_func_clamp_value=None)


def without_unused_form_flags(flags: Flags, model: ModelConfig) -> Flags:
    """Drop the flags that have no effect on a pretrained model, and so cannot conflict with it."""
    unused = ["--parallel-residual-shared-norm"] * (not model.parallel_residual)
    unused += ["--qk-layernorm-across-heads"] * (not model.qk_layernorm)
    if not model.gated_linear_unit:
        _note_glu_flags(flags)
        unused += _GLU_FLAGS
    return flags.without(*unused)


def _note_glu_flags(flags: Flags) -> None:
    flags.notes += [
        f"{name} has no effect without --swiglu, --geglu or --quick-geglu"
        for name in flags.present(*_GLU_FLAGS)
    ]
