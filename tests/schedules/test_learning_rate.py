"""Learning rates, weight decay and batch sizes equal Megatron's."""

import pytest

from megatron_lite.arguments.parse import parse
from megatron_lite.schedules.batch_size import (
    batch_size_at,
)
from megatron_lite.schedules.learning_rate import rates_at
from tests.support import golden, words

MODEL = "--num-layers 2 --hidden-size 8 --num-attention-heads 2 --max-position-embeddings 32"


def config_of(*flags):
    return parse(words(MODEL, "--seq-length 32", *flags), world_size=1, planning=True).config


@pytest.mark.parametrize("case", golden("schedules")["cases"], ids=lambda case: case["name"])
def test_schedules_are_megatrons(case):
    config = config_of(*(f"'{flag}'" for flag in case["flags"]))
    assert config.training.train_iters == case["train_iters"]

    consumed = [0]
    for expected in case["batch_size"]:
        assert batch_size_at(config.training, consumed[-1]) == expected
        consumed.append(consumed[-1] + expected)
    rates = [rates_at(config, samples) for samples in consumed]
    assert [r.lr for r in rates] == pytest.approx(case["lr"], rel=1e-12, abs=0)
    assert [r.embedding_lr for r in rates] == [r.lr for r in rates]
    assert [r.weight_decay for r in rates] == pytest.approx(case["weight_decay"], rel=1e-12, abs=0)


@pytest.mark.parametrize(("floor", "expected"), [("", 0.1), ("--decoupled-min-lr 2", 2)])
def test_the_embeddings_follow_their_own_peak_and_floor(floor, expected):
    config = config_of(
        "--micro-batch-size 1 --train-iters 10 --lr-warmup-iters 2 --lr 1 --min-lr 0.1",
        f"--decoupled-lr 4 {floor}",
    )
    assert [rates_at(config, n).embedding_lr for n in (1, 2, 10)] == pytest.approx([2, 4, expected])
    assert [rates_at(config, n).lr for n in (1, 2, 10)] == pytest.approx([0.5, 1, 0.1])


def test_a_run_that_only_evaluates_still_has_rates():
    rates = rates_at(config_of("--micro-batch-size 1 --skip-train"), 0)
    assert (rates.lr, rates.weight_decay) == (0, 0.01)
