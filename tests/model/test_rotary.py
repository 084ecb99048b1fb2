"""Rotary tables against Megatron's and transformers', and the layers that get each."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig
from transformers.models.gemma3.modeling_gemma3 import Gemma3RotaryEmbedding
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from megatron_lite.config import YarnScaling
from megatron_lite.model.rotary import RotaryEmbedding, rotary_frequencies
from megatron_lite.spec.model import model_spec
from tests.arguments.support import PRETRAIN, parsed
from tests.support import LLAMA, golden

POSITIONS = torch.arange(0, 48, 5)


def rotaries(model):
    return [layer.attention.rotary for layer in model_spec(model).layers]


def assert_table_is(spec, theirs):
    """transformers computes in fp32, and repeats each angle for the two halves of a head."""
    ours = RotaryEmbedding([spec], torch.device("cpu"), torch.float64)(POSITIONS)[spec]
    for table, expected in zip(ours, theirs, strict=True):
        torch.testing.assert_close(table[:, 0].repeat(1, 2), expected[0], rtol=0, atol=1e-5)


@pytest.mark.parametrize("case", golden("golden_moe")["yarn"], ids=["deepseek", "gpt-oss"])
@pytest.mark.parametrize("is_latent", [False, True])
def test_yarn_is_megatrons(case, is_latent):
    flags = f"""--rotary-base {case["rotary_base"]} --rotary-scaling-factor {case["scaling_factor"]}
        --mscale {case["mscale"]} --mscale-all-dim {case["mscale_all_dim"]} """
    flags += "--multi-latent-attention" if is_latent else "--kv-channels 64"
    rounding = "" if case["correction_range_round_to_int"] else "no-"
    flags += f" --position-embedding-type yarn --{rounding}yarn-correction-range-round-to-int"
    spec = rotaries(parsed(PRETRAIN, flags).config.model)[0]
    is_same = rotary_frequencies(spec).tolist() == pytest.approx(case["inv_freq"], rel=2e-6)
    assert is_same == (not (is_latent and rounding))  # Megatron's MLA always rounds
    assert spec.amplitude == pytest.approx(case["amplitude"], rel=1e-12)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({}, {}),
        ({"truncate": False}, {"round_to_int": False}),
        ({"attention_factor": 0.8}, {"attention_factor": 0.8}),
        ({"mscale": 0.7, "mscale_all_dim": 1.5}, {"mscale": 0.7, "mscale_all_dim": 1.5}),
        ({"beta_fast": 4, "beta_slow": 2}, {"beta_fast": 4, "beta_slow": 2}),
        (
            {"beta_fast": 3, "beta_slow": 3, "truncate": False},
            {"beta_fast": 3, "beta_slow": 3, "round_to_int": False},
        ),
        ({"partial_rotary_factor": 0.5}, {}),
    ],
    ids=str,
)
def test_yarn_is_transformers(theirs, ours):
    rope = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 32.0}
    rope |= {"original_max_position_embeddings": 256, **theirs}
    config = AutoConfig.for_model(
        "llama", head_dim=32, max_position_embeddings=8192, rope_parameters=rope
    )
    model = replace(
        LLAMA,
        kv_channels=32,
        rotary_base=500.0,
        rotary_percent=theirs.get("partial_rotary_factor", 1.0),
        yarn=YarnScaling(32.0, 256, **ours),
    )
    table = LlamaRotaryEmbedding(config)(torch.zeros(1, dtype=torch.float64), POSITIONS[None])
    assert_table_is(rotaries(model)[0], table)


def test_gemma_3_has_another_base_and_no_scaling_in_its_windows():
    rope = {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    }
    config = AutoConfig.for_model(
        "gemma3_text", head_dim=8, num_hidden_layers=7, rope_parameters=rope
    )
    flags = """--num-layers 7 --position-embedding-type rope --rotary-base 1e6
        --rotary-seq-len-interpolation-factor 8 --window-size 3,0 --window-attn-skip-freq 6
        --window-rotary-base 1e4"""
    specs, x = rotaries(parsed(PRETRAIN, flags).config.model), torch.zeros(1, dtype=torch.float64)
    assert len(set(specs)) == 2
    for spec, kind in zip(specs, config.layer_types, strict=True):
        assert_table_is(spec, Gemma3RotaryEmbedding(config)(x, POSITIONS[None], kind))


def test_smollm3_has_no_rope_in_every_fourth_layer():
    config = AutoConfig.for_model("smollm3", num_hidden_layers=9)
    flags = "--num-layers 9 --position-embedding-type rope --no-rope-freq 4"
    specs = rotaries(parsed(PRETRAIN, flags).config.model)
    assert [int(spec is not None) for spec in specs] == config.no_rope_layers
