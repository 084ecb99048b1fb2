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
