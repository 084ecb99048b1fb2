"""Learning rates, weight decay and batch sizes equal Megatron's."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_lite.arguments.parse import parse
from megatron_lite.schedules.batch_size import (
    batch_size_at,
)
from megatron_lite.schedules.learning_rate import rates_at
from tests.support import golden, words

MODEL = "--num-layers 2 --hidden-size 8 --num-attention-heads 2 --max-position-embeddings 32"


def parsed(*flags):
    return parse(words(MODEL, "--seq-length 32", *flags), world_size=1, planning=True)


def config_of(*flags):
    return parsed(*flags).config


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


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.sampled_from(
        [
            "--global-batch-size 16 --rampup-batch-size 2 2 300",
            "--global-batch-size 16 --step-batch-size-schedule 0:2 1K:8",
            "--step-batch-size-schedule 0:32 2K:4",
        ]
    ),
    st.sampled_from(["linear", "cosine", "inverse-square-root", "WSD --lr-wsd-decay-iters 5"]),
    st.sampled_from(["--lr-warmup-iters 2", "--lr-warmup-fraction 0.2 --lr-decay-iters 15"]),
)
def test_lengths_in_iterations_give_the_same_curve_when_the_batch_size_varies(sizes, style, warmup):
    flags = f"""--micro-batch-size 1 --train-iters 20 --lr 1 --lr-decay-style {style} {warmup}
        --weight-decay-incr-style linear --start-weight-decay 0 --end-weight-decay 1"""
    fixed, varying = config_of(flags), config_of(flags, sizes)
    for updates in range(21):
        rates = rates_at(varying, updates * varying.schedule.samples_per_iteration)
        assert vars(rates) == pytest.approx(vars(rates_at(fixed, updates)))


@pytest.mark.parametrize(
    ("lengths", "warning"),
    [
        ("--train-iters 10 --lr-wsd-decay-iters 11", "11, is longer than the run of 10 iters"),
        ("--train-samples 40 --lr-wsd-decay-samples 41", "longer than the run of 40 samples"),
        ("--train-iters 10 --lr-warmup-iters 3 --lr-wsd-decay-iters 8", "7 iters after the warm"),
        ("--train-iters 10 --lr-decay-iters 15 --lr-wsd-decay-iters 5", "spans iters 10 to 15"),
        ("--train-iters 10 --lr-decay-iters 15 --lr-wsd-decay-iters 11", "spans iters 4 to 15"),
        ("--train-iters 10 --lr-warmup-iters 3 --lr-wsd-decay-iters 7", None),
    ],
)
@pytest.mark.parametrize("ramp", ["", "--rampup-batch-size 2 2 20"])
def test_a_tail_that_does_not_fit_the_run_gets_a_warning(lengths, warning, ramp):
    flags = "--micro-batch-size 1 --global-batch-size 4 --lr 1 --lr-decay-style WSD"
    warnings = [note for note in parsed(flags, lengths, ramp).notes if note.startswith("WARNING")]
    assert [warning in note for note in warnings] == [True] * bool(warning)
