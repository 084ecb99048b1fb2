"""SFT's own flags and defaults, and settings that come from a pretrained model."""

import json

import pytest

from megatron_lite.arguments.parse import parse
from megatron_lite.config import Blend, SftConfig
from tests.arguments.support import PRETRAIN, SFT, parsed, refusal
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
    assert "give 512 or less" in refusal(
        pretrained(model_type="mistral", sliding_window=512), recipe=SftConfig
    )


def test_megatrons_spelling_reaches_the_same_recipe():
    flags = "--sft-tokenizer-prompt-format identity"
    config = parsed(SFT, "--sft", flags).config
    assert config == parsed(SFT, flags, recipe=SftConfig).config
    assert config.recipe == SftConfig(sft_tokenizer_prompt_format="identity")
    assert config.training.train_epochs == 1


@pytest.mark.parametrize(
    ("flags", "enabled", "steps"),
    [
        ("", False, 0),
        ("--split 100,0", False, 0),
        ("--eval-steps 5", False, 5),
        ("--eval-interval 9", True, 0),
        ("--eval-at-start --eval-steps 5", True, 5),
        ("--skip-train --eval-iters 5", True, 5),
        ("--split 90,10", True, 0),
        ("--valid-data-path v.jsonl", True, 0),
        ("--valid-data-path v.jsonl --eval-iters 0", False, 0),
    ],
)
def test_when_sft_evaluates(flags, enabled, steps):
    evaluation = parsed(SFT, flags, recipe=SftConfig).config.evaluation
    assert (evaluation.enabled, evaluation.steps) == (enabled, steps)


@pytest.mark.parametrize(
    ("flags", "enabled", "steps"),
    [
        ("", True, 100),
        ("--eval-iters 0 --eval-interval 5", False, 0),
        ("--eval-iters 0 --eval-steps 0", True, 0),
        ("--eval-iters 3 --eval-steps 2 --eval-iters 0", False, 0),
        ("--full-validation --eval-iters 3", True, 0),
    ],
)
def test_when_pretraining_evaluates(flags, enabled, steps):
    evaluation = parsed(PRETRAIN, flags).config.evaluation
    assert (evaluation.enabled, evaluation.steps) == (enabled, steps)


def test_named_sets(tmp_path, monkeypatch):
    def sets(flags):
        return parsed(
            SFT, f"--valid-data-path {flags}", recipe=SftConfig
        ).config.data.valid_data_path

    monkeypatch.chdir(tmp_path)
    (tmp_path / "lang=en.jsonl").touch()
    assert sets("a=x.jsonl b=y=z.jsonl") == Blend(("x.jsonl", "y=z.jsonl"), names=("a", "b"))
    assert sets("lang=en.jsonl d/k=v.jsonl") == Blend(("lang=en.jsonl", "d/k=v.jsonl"))


def test_evaluating_needs_neither_training_data_nor_a_learning_rate():
    flags = SFT.replace("--lr 1e-3 --data-path", "--skip-train --valid-data-path")
    assert parsed(flags, recipe=SftConfig).config.training.train_iters == 0


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--reset-attention-mask", "--reset-attention-mask applies only to pretraining"),
        ("--dataloader-type cyclic", "--dataloader-type applies only to pretraining"),
        ("--train-epochs 2 --train-iters 5", "keep one"),
        ("--valid-data-path a=x y", "write 'y' as NAME=PATH too"),
        ("--valid-data-path all=x", "`all` is reserved"),
        ("--valid-data-path x --split 9,1", "--split cannot go with --valid-data-path"),
        ("--early-stopping-patience 2", "add --eval-interval"),
        ("--sft-tokenizer-prompt-format nemotron-h-aligned", "choose from default, identity"),
        ("--sft-tokenizer-prompt-format default --train-on assistant", "trains on every token"),
    ],
)
def test_a_mistake_is_named(flags, expected):
    assert expected in refusal(SFT, flags, recipe=SftConfig)


def test_with_no_model_the_way_to_give_one_is_named():
    assert "--pretrained-checkpoint supplies" in refusal(
        "--data-path chats.jsonl", recipe=SftConfig
    )


@pytest.mark.parametrize(
    ("flags", "is_sft", "ranks"),
    [("", False, 6), ("--train-on all", True, 6), ("--world-size 12", False, 12)],
)
def test_a_plan_can_leave_the_recipe_and_the_ranks_to_the_flags(flags, is_sft, ranks):
    layout = "--tensor-model-parallel-size 3 --pipeline-model-parallel-size 2"
    config = parse(
        words(PRETRAIN, layout, flags), recipe=None, world_size=None, planning=True
    ).config
    assert (config.recipe.name == "sft", config.layout.world_size) == (is_sft, ranks)
