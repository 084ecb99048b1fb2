"""When each recipe evaluates, and on how much."""

import pytest

from megatron_lite.config import SftConfig
from tests.arguments.support import PRETRAIN, SFT, parsed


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


def test_prompts_keep_the_interval_where_nothing_is_scored_and_hold_no_rows_out():
    flags = "--eval-prompts p.txt --eval-iters 0 --eval-interval 5 --eval-at-start"
    invocation = parsed(PRETRAIN, flags)
    evaluation = invocation.config.evaluation
    assert (evaluation.enabled, evaluation.interval, evaluation.at_start) == (False, 5, True)
    assert not invocation.notes
    assert not parsed(SFT, "--eval-prompts p.txt", recipe=SftConfig).config.evaluation.enabled
    (note,) = parsed(PRETRAIN, "--eval-max-new-tokens 9").notes
    assert note == "--eval-max-new-tokens has no effect without --eval-prompts"
