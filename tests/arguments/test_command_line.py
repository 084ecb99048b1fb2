"""How the flags select a recipe, and what each recipe accepts and requires."""

import pytest

from megatron_lite.arguments.parse import parse
from megatron_lite.config import SftConfig
from tests.arguments.support import PRETRAIN, SFT, parsed, refusal
from tests.support import words


def test_megatrons_spelling_reaches_the_same_recipe():
    flags = "--sft-tokenizer-prompt-format identity"
    config = parsed(SFT, "--sft", flags).config
    assert config == parsed(SFT, flags, recipe=SftConfig).config
    assert config.recipe == SftConfig(sft_tokenizer_prompt_format="identity")
    assert config.training.train_epochs == 1


def test_evaluating_needs_neither_training_data_nor_a_learning_rate():
    flags = SFT.replace("--lr 1e-3 --data-path", "--skip-train --valid-data-path")
    assert parsed(flags, recipe=SftConfig).config.training.train_iters == 0


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--reset-attention-mask", "--reset-attention-mask applies only to pretraining"),
        ("--dataloader-type cyclic", "--dataloader-type applies only to pretraining"),
        ("--train-epochs 2 --train-iters 5", "keep one"),
        ("--chat-template {%if(x)%}{{x}}{%endif%}", "save the text in a file"),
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


def test_a_new_recipe_needs_only_its_class():
    class Preferences(SftConfig):
        name, default_epochs, default_eval_steps, evaluates_by_default = "pairs", 3.0, 7, True

    config = parsed(SFT, "--train-on all", recipe=Preferences).config
    assert config.recipe == Preferences(train_on="all")
    assert (config.training.train_epochs, config.evaluation.steps) == (3, 7)
    assert config.evaluation.enabled
    assert "only to pretraining" in refusal(SFT, "--eod-mask-loss", recipe=Preferences)
