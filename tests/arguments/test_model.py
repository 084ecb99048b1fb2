"""The architecture, from the flags or from a pretrained model."""

import json
import re

import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from megatron_lite.arguments.command_line import read_flags
from megatron_lite.arguments.model import model_from_flags, model_from_pretrained
from megatron_lite.config import (
    SftConfig,
)
from megatron_lite.errors import ConfigError
from tests.arguments.support import (
    PRETRAIN,
    parsed,
    refusal,
)
from tests.support import words

LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 3,
    "hidden_size": 72,
    "intermediate_size": 96,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 2048,
    "vocab_size": 300,
    "rope_theta": 100000,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
}
TYPED = """--data-path chats.jsonl --seq-length 1024 --micro-batch-size 1 --global-batch-size 16
    --train-epochs 2 --lr 2e-5 --eval-interval 100 --save out --save-interval 100"""


@pytest.fixture
def pretrained(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def folder(**changes):
        (tmp_path / "model").mkdir(exist_ok=True)
        (tmp_path / "model" / "config.json").write_text(json.dumps(LLAMA | changes))
        for name in ("tokenizer.json", "tokenizer_config.json", "model.safetensors"):
            (tmp_path / "model" / name).write_text("{}")
        return f"--pretrained-checkpoint model {TYPED}"

    return folder


def test_the_model_supplies_architecture_dropout_and_tokenizer(pretrained):
    invocation = parsed(pretrained(), recipe=SftConfig, ranks=3)
    config, model = invocation.config, invocation.config.model
    assert (model.num_layers, model.num_query_groups, model.activation) == (3, 3, "swiglu")
    assert (model.hidden_dropout, model.attention_dropout, model.norm_epsilon) == (0, 0, 1e-6)
    assert config.tokenizer.tokenizer_type == "HuggingFaceTokenizer"
    assert config.tokenizer.tokenizer_model.endswith("model")
    assert (config.training.train_epochs, config.training.train_iters) == (2, None)
    assert (config.layout.dp, config.training.global_batch_size) == (3, 16)
    assert (config.evaluation.enabled, config.evaluation.steps) == (True, 0)
    assert invocation.notes == ()


def test_dropout_and_tokenizer_flags_win(pretrained):
    flags = "--hidden-dropout 0.2 --tokenizer-model mine.model --add-special-tokens '<a>' '<b>'"
    config = parsed(pretrained(), flags, recipe=SftConfig).config
    assert (config.model.hidden_dropout, config.model.attention_dropout) == (0.2, 0)
    assert config.tokenizer.tokenizer_type == "GPTSentencePieceTokenizer"
    assert config.tokenizer.add_special_tokens == ("<a>", "<b>")


def test_flags_that_agree_with_the_model_change_nothing(pretrained):
    flags = """--num-layers 3 --swiglu --disable-bias-linear --normalization RMSNorm
        --group-query-attention --num-query-groups 3 --rotary-base 100000
        --use-rotary-position-embeddings --tokenizer-type SFTTokenizer"""
    agreed = parsed(pretrained(), flags, recipe=SftConfig)
    assert (agreed.config, agreed.notes) == (parsed(pretrained(), recipe=SftConfig).config, ())


@pytest.mark.parametrize(
    "flag",
    [
        "--num-layers 4",
        "--num-query-groups 9",
        "--rotary-base 10000",
        "--squared-relu",
        "--qk-layernorm",
        "--add-qkv-bias",
        "--use-rope-scaling",
        "--untie-embeddings-and-output-weights",
    ],
)
def test_a_flag_that_contradicts_the_model_is_refused(pretrained, flag):
    assert refusal(pretrained(), flag, recipe=SftConfig).startswith(f"{flag} conflicts with ")


def test_the_layout_and_length_are_checked_against_the_model(pretrained):
    flags = "--tensor-model-parallel-size 2"
    assert "choose 1 or 3" in refusal(pretrained(), flags, recipe=SftConfig, ranks=2)
    assert "give 2048 or less" in refusal(pretrained(), "--seq-length 4096", recipe=SftConfig)
    longer = parsed(
        pretrained(), "--seq-length 4096 --max-position-embeddings 4096", recipe=SftConfig
    )
    assert longer.config.model.max_position_embeddings == 4096
    windowed = parsed(pretrained(model_type="mistral", sliding_window=512), recipe=SftConfig).config
    assert (windowed.model.window_size, windowed.training.seq_length) == (511, 1024)


@pytest.mark.parametrize(
    ("flags", "activation", "biases"),
    [
        ("", "gelu_tanh", (True, True)),
        ("--no-bias-gelu-fusion", "gelu", (True, True)),
        ("--disable-bias-linear", "gelu", (False, False)),
        ("--disable-bias-linear --add-qkv-bias --swiglu", "swiglu", (True, False)),
    ],
)
def test_activation_and_biases(flags, activation, biases):
    model = parsed(PRETRAIN, flags).config.model
    assert (model.activation, (model.qkv_bias, model.mlp_bias)) == (activation, biases)


OPTIONS = """--swiglu --geglu exact --quick-geglu --squared-relu --no-bias-gelu-fusion
    --glu-linear-offset 1 --activation-func-clamp-value 7 --norm-placement sandwich
    --parallel-residual --parallel-residual-shared-norm --qk-layernorm
    --qk-layernorm-across-heads --disable-bias-linear --add-qkv-bias --kv-channels 16
    --window-size 3,0 --window-size -1,0 --window-attn-skip-freq 2 --window-attn-skip-freq 1
    --window-rotary-base 50 --no-rope-freq 2 --no-rope-freq 9 --rotary-interleaved
    --position-embedding-type rope --position-embedding-type yarn --rotary-scaling-factor 4
    --rotary-percent 0.5 --rotary-base 500 --use-rope-scaling --yarn-beta-fast 4
    --multi-latent-attention --kv-lora-rank 8 --rope-type rope --mscale-all-dim 1
    --attention-latent-norm-epsilon 1e-3 --mtp-num-layers 1 --mtp-use-repeated-layer
    --softmax-type learnable"""


@pytest.mark.slow
@settings(max_examples=150)
@given(st.lists(st.sampled_from(re.split(r"\s+(?=--)", OPTIONS)), min_size=3, max_size=12))
def test_the_flags_that_made_a_model_never_conflict_with_its_checkpoint(options):
    try:
        model = model_from_flags(read_flags(words(PRETRAIN, *options), None))
    except ConfigError:
        reject()
    assert model_from_pretrained(read_flags(words(PRETRAIN, *options), None), model, "run") == model
