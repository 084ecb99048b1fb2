"""Hugging Face models load straight into any layout, and compute what transformers does."""

import os

import pytest
import torch
from safetensors.torch import load_file, save_file

from megatron_lite.errors import CheckpointError, ConfigError
from tests.checkpoint.models import (
    FAMILIES,
    NULL,
    PLAN,
    SPARSE_FAMILIES,
    TOKENS,
    our_logits,
    their_logits,
    tp_flags,
)
from tests.checkpoint.support import (
    assert_same_logits,
    copied,
    edited,
    iteration,
    tensors_in,
)
from tests.support import launch

TP, PP = "--tensor-model-parallel-size", "--pipeline-model-parallel-size"


def load(folder, *flags):
    return our_logits([["--pretrained-checkpoint", folder, NULL, *flags]])[0]


@pytest.mark.slow
def test_every_family_matches_transformers_under_tp_and_pp(models):
    layouts = dict.fromkeys(FAMILIES, f"{TP} 2 {PP} 2")
    layouts |= {family: f"{tp_flags(family)} {PP} 2" for family in SPARSE_FAMILIES}
    commands = [["--pretrained-checkpoint", models / f, NULL, layouts[f]] for f in FAMILIES]
    assert (models / "llama3" / "model.safetensors.index.json").exists()
    for family, logits in zip(FAMILIES, our_logits(commands, ranks=4), strict=True):
        assert_same_logits(logits, their_logits(models / family))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "tp"), [("openai-community/gpt2", 2), ("HuggingFaceTB/SmolLM2-135M-Instruct", 3)]
)
def test_real_models_match_transformers(name, tp):
    from transformers import AutoTokenizer

    text = "The quick brown fox jumps over the lazy dog, and 17 + 25 = 42. " * 2
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    flags = ["--pretrained-checkpoint", name, f"{TP} {tp} {PP} 2 --tokenizer-type NullTokenizer"]
    (logits,) = our_logits([[*flags, "--vocab-size 2"]], tokens, ranks=2 * tp)
    assert_same_logits(logits, their_logits(name, tokens))


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("llama3", {"model_type": "jamba"}, "model_type = 'jamba'"),
        ("llama3", {"rope_parameters": {"rope_type": "dynamic"}}, "rope_type = 'dynamic'"),
        ("llama3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama3", {"hidden_act": "relu"}, "hidden_act"),
        ("llama3", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama3", {"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"activation_function": "relu"}, "activation_function"),
        ("qwen3", {"tie_word_embeddings": True}, "lm_head.weight differs"),
        ("gpt2", {"embd_pdrop": 0.0}, "embd_pdrop = 0.0"),
        ("mixtral", {"num_experts": 8}, "num_experts = 8 .* must equal num_local_experts"),
        ("mixtral", {"num_experts_per_tok": 5}, "num_experts_per_tok = 5"),
        ("mixtral", {"num_experts_per_tok": 1}, "num_experts_per_tok = 1"),
        ("qwen2_moe", {"decoder_sparse_step": 3}, "decoder_sparse_step = 3"),
        ("qwen2_moe", {"head_dim": 16}, "head_dim = 16"),
        ("qwen3_moe", {"mlp_only_layers": "1"}, "mlp_only_layers"),
        ("olmoe", {"clip_qkv": 8.0}, "clip_qkv = 8.0"),
    ],
)
def test_unsupported_settings_are_refused_by_name(models, tmp_path, family, changes, named):
    with pytest.raises(ConfigError, match=named):
        load(edited(models / family, tmp_path, **changes))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2."),
        ({"num_hidden_layers": 1}, "has the tensor model.layers.1."),
        (
            {"intermediate_size": 64},
            r"gate_proj.weight is \[48, 32\], and the model's is \[64, 32\]",
        ),
    ],
)
def test_tensors_that_do_not_fit_the_config_are_named(models, tmp_path, changes, named):
    with pytest.raises(CheckpointError, match=named):
        load(edited(models / "mistral", tmp_path, **changes))


def test_missing_truncated_and_pickled_weights_are_named(models, tmp_path):
    part = sorted(copied(models / "llama3", tmp_path).glob("*.safetensors"))[-1]
    for damage in (lambda: os.truncate(part, part.stat().st_size - 4), part.unlink):
        damage()
        with pytest.raises(CheckpointError, match=part.name):
            load(part.parent)
    pickled = copied(models / "gpt2", tmp_path)
    (pickled / "model.safetensors").rename(pickled / "pytorch_model.bin")
    with pytest.raises(ConfigError, match="Pickled weights are not read"):
        load(pickled)


def test_older_files_without_a_prefix_and_with_buffers_load(models, tmp_path):
    path = copied(models / "gpt2", tmp_path) / "model.safetensors"
    tensors = {key.removeprefix("transformer."): value for key, value in load_file(path).items()}
    tensors["h.0.attn.bias"] = torch.ones(1, 1, 128, 128, dtype=torch.bool)
    tensors["lm_head.weight"] = tensors["wte.weight"]
    save_file({key: value.clone() for key, value in tensors.items()}, path)
    assert_same_logits(load(path.parent), their_logits(models / "gpt2", TOKENS))


def test_new_rows_are_the_mean_of_the_old_ones_under_any_layout(models, tmp_path):
    flags = ("--pretrained-checkpoint", models / "qwen3", PLAN, "--seq-length 8 --save-interval 1")
    flags += ("--tokenizer-type NullTokenizer --vocab-size 140 --make-vocab-size-divisible-by 1",)
    job = launch(*flags, "--save", tmp_path / "one")
    launch(*flags, f"{TP} 2 --use-distributed-optimizer --save", tmp_path / "four", ranks=4)
    assert "the vocabulary grows from 101 to 140 tokens" in job.output
    one, four = (tensors_in(iteration(tmp_path / run, 1)) for run in ("one", "four"))
    old = load_file(models / "qwen3" / "model.safetensors")
    for ours, theirs in [("embedding.word", "model.embed_tokens"), ("output", "lm_head")]:
        grown, rows = one[f"{ours}.weight"], old[f"{theirs}.weight"]
        assert torch.equal(grown, four[f"{ours}.weight"])
        assert torch.equal(grown[:101], rows)
        torch.testing.assert_close(grown[101:], rows.mean(0).expand(39, -1))
