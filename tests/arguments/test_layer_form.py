"""The flags for a layer's activation and norms, and for the model's fixed factors."""

from dataclasses import replace

import pytest

from megatron_lite.arguments.command_line import read_flags
from megatron_lite.arguments.model import model_from_pretrained
from megatron_lite.config import PretrainConfig, YarnScaling
from megatron_lite.errors import ConfigError
from megatron_lite.spec.model import model_spec
from tests.arguments.support import PRETRAIN, parsed, refusal
from tests.support import LLAMA, SANDWICH, words


def model_of(*flags):
    return parsed(PRETRAIN, *flags).config.model


@pytest.mark.parametrize(
    ("flags", "activation"),
    [("--geglu tanh", "geglu_tanh"), ("--geglu exact", "geglu"), ("--quick-geglu", "quick_geglu")],
)
def test_a_geglu_has_a_gate_and_is_four_times_as_wide_as_the_model(flags, activation):
    model = model_of(flags, "--glu-linear-offset -1 --activation-func-clamp-value 7")
    assert (model.activation, model.glu_linear_offset) == (activation, -1)
    assert model.activation_func_clamp_value == 7
    assert model_spec(model).parameters["layers.0.mlp.gate.weight"].shape == (384, 96)


@pytest.mark.parametrize(
    ("flags", "norms"),
    [
        ("", "attention_norm mlp_norm"),
        ("--norm-placement post", "attention_post_norm mlp_post_norm"),
        ("--norm-placement sandwich", "attention_norm attention_post_norm mlp_norm mlp_post_norm"),
        ("--parallel-residual", "attention_norm mlp_norm"),
        ("--parallel-residual --parallel-residual-shared-norm", "attention_norm"),
    ],
)
def test_the_norms_of_a_layer(flags, norms):
    gains = [p.name for p in model_spec(model_of(flags)).layers[0].parameters if p.role == "gain"]
    assert gains == [f"layers.0.{norm}.weight" for norm in norms.split()]


@pytest.mark.parametrize(
    "flag",
    [
        "--glu-linear-offset 1",
        "--activation-func-clamp-value 7",
        "--parallel-residual-shared-norm",
        "--apply-wd-to-qk-layernorm",
        "--enable-gpt-oss",
    ],
)
def test_a_flag_with_no_effect_draws_a_note_and_leaves_the_model_alone(flag):
    invocation = parsed(PRETRAIN, flag)
    assert invocation.config.model == model_of()
    assert sum(f"{flag.split()[0]} has no effect" in note for note in invocation.notes) == 1


def test_the_note_on_enable_gpt_oss_gives_flags_that_work():
    (note,) = (n for n in parsed(PRETRAIN, "--enable-gpt-oss").notes if "gpt-oss" in n)
    model = model_of(note.partition("positions are ")[2])
    assert (model.rotary_base, model.yarn) == (150000, YarnScaling(32, 4096, round_to_int=False))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--swiglu --quick-geglu", "--swiglu and --quick-geglu cannot go together"),
        ("--geglu tanh --squared-relu", "--geglu and --squared-relu cannot go together"),
        (
            "--parallel-residual --parallel-residual-shared-norm --norm-placement post",
            "leave one out, or choose sandwich",
        ),
        ("--final-logit-softcapping 0", "--final-logit-softcapping: expected a number above 0"),
        ("--activation-func-clamp-value 1e9", "at most 10000"),
        ("--logits-divisor 0", "--logits-divisor: expected a number above 0"),
        ("--glu-linear-offset nan", "--glu-linear-offset: expected a number"),
    ],
)
def test_refusals(flags, message):
    assert message in refusal(PRETRAIN, flags)


def test_flags_may_repeat_a_pretrained_model_but_not_contradict_it():
    gemma = replace(LLAMA, **SANDWICH)

    def inherited(flags):
        return model_from_pretrained(read_flags(words(flags), PretrainConfig), gemma, "the source")

    assert inherited("--geglu tanh --norm-placement sandwich --logits-divisor 0.7") == gemma
    for flag in (
        "--geglu exact",
        "--quick-geglu",
        "--swiglu",
        "--norm-placement pre",
        "--parallel-residual",
        "--glu-linear-offset 1",
        "--embedding-multiplier 1",
        "--final-logit-softcapping 30",
    ):
        with pytest.raises(ConfigError, match=f"{flag} conflicts with the source"):
            inherited(flag)
