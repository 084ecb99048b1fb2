"""An export loads in transformers, computes the same logits, and knows when to stop."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from megatron_lite import cli
from megatron_lite.config import RopeScaling
from megatron_lite.data.tokenizers import load_tokenizer
from tests.checkpoint.hf.exports import EXAMPLES, TEXTS, megatron_tokenizers, save_random
from tests.checkpoint.models import NULL, PLAN, TOKENS, their_logits
from tests.checkpoint.support import (
    assert_same_logits,
    contents,
    flip_byte,
    iteration,
    refusal,
    tensors_in,
)
from tests.data.sft.chats import build_model, conversations, write_rows
from tests.oracle import plain_logits
from tests.support import DEEPSEEK, GPT, LLAMA, SPARSE, SPARSE_GPT, launch, words

ROTARY_GPT = replace(GPT, position_embedding_type="rope", num_query_groups=2)
SHARED = {"moe_shared_expert_intermediate_size": 16, "moe_shared_expert_gate": True}
ACROSS_HEADS = {"qk_layernorm": True, "qk_layernorm_across_heads": True}


def convert(*flags):
    return cli.main(["convert", *words(*flags)])


@pytest.mark.parametrize(
    ("model_type", "base", "changes"),
    [
        ("gpt2", GPT, {}),
        ("gpt2", GPT, {"num_query_groups": 2, "activation": "gelu", "apply_layernorm_1p": True}),
        ("gpt2", GPT, {"position_embedding_type": "none", "tied_embeddings": False}),
        ("gpt2", GPT, {"qkv_bias": False, "mlp_bias": False, "activation": "squared_relu"}),
        ("llama", LLAMA, {"rotary_interleaved": True, "apply_layernorm_1p": True}),
        ("llama", LLAMA, {"rope_scaling": RopeScaling(), "tied_embeddings": True}),
        ("llama", LLAMA, {"projection_bias": True, "mlp_bias": True, "kv_channels": 16}),
        ("mistral", LLAMA, {"num_attention_heads": 6}),
        ("qwen2", LLAMA, {"qkv_bias": True, "num_attention_heads": 6}),
        ("llama", LLAMA, {"qkv_bias": True, "rotary_seq_len_interpolation_factor": 2}),
        ("qwen3", LLAMA, {"qk_layernorm": True, "rotary_interleaved": True, "qkv_bias": True}),
        ("qwen3", LLAMA, {"qk_layernorm": True, "apply_layernorm_1p": True}),
        ("phi3", LLAMA, {"rotary_percent": 0.5, "rotary_interleaved": True, "kv_channels": 16}),
        ("arcee", LLAMA, {"activation": "squared_relu"}),
        ("stablelm", LLAMA, {"normalization": "LayerNorm", "rotary_percent": 0.5}),
        ("nemotron", ROTARY_GPT, {"rotary_interleaved": True}),
        ("nemotron", ROTARY_GPT, {"apply_layernorm_1p": True, "rotary_percent": 0.5}),
        ("mixtral", SPARSE, {"rotary_interleaved": True, "kv_channels": 16}),
        ("qwen2_moe", SPARSE, {**SHARED, "moe_layer_freq": (1, 0), "qkv_bias": True}),
        ("qwen2_moe", SPARSE, {"moe_router_pre_softmax": True, "moe_router_topk": 1}),
        ("qwen3_moe", SPARSE, {"qk_layernorm": True, "moe_router_pre_softmax": True}),
        ("olmoe", SPARSE, {**ACROSS_HEADS, "rotary_interleaved": True, "qkv_bias": True}),
        ("llama", LLAMA, {"mtp_num_layers": 1}),
        *((name, model, {}) for name, model in EXAMPLES.items() if model is not GPT),
    ],
)
def test_a_model_trained_here_gives_the_same_logits_there(tmp_path, model_type, base, changes):
    model = save_random(replace(base, **changes), tmp_path / "run")
    assert convert("--load", tmp_path / "run", "--save", tmp_path / "out", "--to hf") == 0
    assert json.loads((tmp_path / "out" / "config.json").read_text())["model_type"] == model_type
    weights = {name: w.double() for name, w in tensors_in(iteration(tmp_path / "run", 1)).items()}
    expected = plain_logits(model, weights, TOKENS[0], torch.arange(TOKENS.shape[1]))
    assert_same_logits(their_logits(tmp_path / "out")[0], expected)


def test_a_gpt2_has_its_length_under_the_name_that_llama_cpp_reads(tmp_path):
    model = save_random(GPT, tmp_path / "run")
    assert convert("--load", tmp_path / "run", "--save", tmp_path / "out", "--to hf") == 0
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert config["n_ctx"] == config["n_positions"] == model.max_position_embeddings


@pytest.mark.parametrize(
    ("base", "changes", "named"),
    [
        (GPT, {"activation": "swiglu"}, "--swiglu"),
        (GPT, {"kv_channels": 16}, "--kv-channels"),
        (ROTARY_GPT, {"qk_layernorm": True}, "--qk-layernorm"),
        (LLAMA, {"qk_layernorm": True, "rotary_percent": 0.5}, "--rotary-percent"),
        (LLAMA, ACROSS_HEADS, "--qk-layernorm-across-heads"),
        (SPARSE, {"moe_router_topk_scaling_factor": 2.0}, "--moe-router-topk-scaling-factor 2.0"),
        (SPARSE, {**SHARED, "moe_shared_expert_gate": False}, "--moe-shared-expert-"),
        (SPARSE, {**ACROSS_HEADS, "moe_layer_freq": (0, 1)}, "-across-heads"),
        (EXAMPLES["gemma2"], {"softmax_scale": 0.3}, "--softmax-scale 0.3"),
        (EXAMPLES["gemma2"], {"embedding_multiplier": 2.0}, "--embedding-multiplier 2.0"),
        (EXAMPLES["phi3"], {"window_attn_skip_freq": (1, 0)}, "--rotary-percent 0.5"),
        (EXAMPLES["deepseek_v3"], {"moe_layer_freq": (1, 0)}, "--moe-layer-freq"),
        (EXAMPLES["deepseek_v3"], {"moe_router_topk": 1}, "their best two experts"),
        (EXAMPLES["deepseek_v3"], {"latent_norm_epsilon": None}, "latent-norm-epsilon 1e-06"),
        (LLAMA, {"attention_output_gate": True}, "--attention-output-gate"),
        (SPARSE_GPT, {}, "--normalization LayerNorm"),
        (DEEPSEEK, {}, "--moe-router-enable-expert-bias"),
    ],
)
def test_what_transformers_cannot_express_is_refused(tmp_path, capsys, base, changes, named):
    save_random(replace(base, **changes), tmp_path / "run")
    assert convert("--load", tmp_path / "run", "--save", tmp_path / "out") == 2
    assert named in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    return megatron_tokenizers(tmp_path_factory.mktemp("tokenizers"))


@pytest.mark.parametrize(
    ("model", "loader"),
    [
        (GPT, "AutoTokenizer"),
        (ROTARY_GPT, "AutoTokenizer"),
        (replace(LLAMA, qkv_bias=True), "AutoTokenizer"),
        (replace(LLAMA, qk_layernorm=True), "AutoTokenizer"),
        (replace(LLAMA, rotary_percent=0.5), "AutoTokenizer"),
        (replace(LLAMA, normalization="LayerNorm"), "AutoTokenizer"),
        (replace(LLAMA, num_attention_heads=6), "AutoTokenizer"),
        (replace(LLAMA, num_attention_heads=6, qkv_bias=True), "PreTrainedTokenizerFast"),
    ],
)
def test_megatrons_tokenizers_give_the_same_ids_there(tokenizers, tmp_path, capsys, model, loader):
    import transformers

    for config in tokenizers:
        run, out = (tmp_path / config.tokenizer_type / name for name in ("run", "out"))
        save_random(model, run, config)
        assert convert("--load", run, "--save", out) == 0
        assert ("PreTrainedTokenizerFast" in capsys.readouterr().out) == (loader != "AutoTokenizer")
        ours, theirs = load_tokenizer(config), getattr(transformers, loader).from_pretrained(out)
        assert theirs(TEXTS).input_ids == ours.encode_batch(TEXTS)
        assert theirs.eos_token_id == ours.eod


@pytest.mark.slow
def test_the_tokenizer_template_and_stop_tokens_travel_without_their_source(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    build_model(tmp_path / "base")
    size = len(AutoTokenizer.from_pretrained(tmp_path / "base"))
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<|done|>\n{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    (tmp_path / "chat.jinja").write_text(template)
    command = (
        *("--pretrained-checkpoint", tmp_path / "base", "--chat-template", tmp_path / "chat.jinja"),
        *("--data-path", write_rows(tmp_path / "chats.jsonl", conversations(4))),
        "--add-special-tokens <|done|> --seq-length 128 --global-batch-size 2 --train-iters 2",
        *("--lr 1e-3 --log-interval 1 --save-interval 1 --save", tmp_path / "run"),
    )
    launch(*command, "--exit-interval 1", command="sft")
    shutil.rmtree(tmp_path / "base")
    assert len(launch(*command, "--keep-last-checkpoints 1", command="sft").losses) == 1
    assert convert("--load", tmp_path / "run", "--save", tmp_path / "out") == 0

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert tokenizer.chat_template == template
    assert tokenizer.encode("<|done|>", add_special_tokens=False) == [size]
    assert model.generation_config.eos_token_id == [tokenizer.eos_token_id, size]
    assert model.lm_head.out_features == size + 1


def test_a_checkpoint_of_ours_can_gain_tokens_in_a_fine_tune(tmp_path):
    build_model(tmp_path / "base")
    common = (PLAN, "--seq-length 8 --save-interval 1 --pretrained-checkpoint")
    launch(*common, tmp_path / "base", "--save", tmp_path / "first")
    job = launch(
        *("--pretrained-checkpoint", tmp_path / "first", "--add-special-tokens <|a|> <|b|>"),
        *("--data-path", write_rows(tmp_path / "chats.jsonl", conversations(4))),
        "--seq-length 128 --global-batch-size 2 --train-iters 1 --lr 1e-3",
        command="sft",
    )
    assert "the vocabulary grows" in job.output
    assert "another tokenizer" in refusal(launch(*common, tmp_path / "first", NULL, check=False))


def test_a_step_and_a_type_can_be_chosen(unbroken, tmp_path):
    assert convert("--load", unbroken[0], "--ckpt-step 4 --dtype bfloat16 --save", tmp_path) == 0
    expected = tensors_in(iteration(unbroken[0], 4))["embedding.word.weight"].bfloat16()
    assert torch.equal(
        load_file(tmp_path / "model.safetensors")["transformer.wte.weight"], expected
    )


def test_damage_is_announced_and_nothing_is_overwritten(folder, tmp_path, capsys):
    flip_byte(iteration(folder, 6) / "index.json")
    assert convert("--load", folder, "--save", tmp_path / "out") == 0
    assert f"falling back to {iteration(folder, 4)}" in capsys.readouterr().out
    before = contents(tmp_path)
    assert convert("--load", folder, "--save", tmp_path / "out") == 2
    assert convert("--load", tmp_path / "typo", "--save", tmp_path / "new") == 2
    assert convert("--load", iteration(folder, 6), "--save", tmp_path / "new") == 1
    assert contents(tmp_path) == before
