"""The public MetricLogger, driven by a loop that is not ours."""

import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite import MetricLogger
from tests.telemetry.clocks import ManualClock


@pytest.fixture
def clock():
    return ManualClock()


def test_a_given_step_time_is_used_and_recorded(tmp_path, capsys):
    path = tmp_path / "metrics.jsonl"
    logger = MetricLogger(
        path, log_interval=2, tokens_per_step=1000, flops_per_step=5e13, peak_tflops=400
    )
    for step, loss in enumerate([3.0, torch.tensor(2.0, requires_grad=True), 1.0], 1):
        logger.on_train_step_end(step, loss, step_time=0.5)
    logger.on_train_end(3)
    first, last = map(json.loads, path.read_text().splitlines())
    assert (first["loss"], first["steps"], first["tokens"], first["seconds"]) == (2.5, 2, 2000, 1)
    assert (last["iteration"], last["tokens_per_s"], last["mfu"]) == (3, 2000, 0.25)
    assert capsys.readouterr().out.splitlines()[0] == (
        "step 2 | loss 2.5000 | 500.0 ms per step | 2000.0 tokens/s | 100.0 TFLOP/s per GPU"
        " | MFU 25.0%"
    )


@pytest.mark.parametrize("time", [(), (0,), (0.0,), (-1.0,), (math.nan,), (math.inf,), (None,)])
def test_without_a_usable_step_time_it_measures_its_own(clock, time):
    logger = MetricLogger(tokens_per_step=100, clock=clock)
    logger.on_train_step_end(1, 1.0, *time)
    assert logger.latest["tokens_per_s"] is None  # nobody said when the first step began
    clock.advance(2)
    logger.on_train_step_end(2, 1.0, *time)
    assert logger.latest["tokens_per_s"] == 50


def test_a_step_of_unknown_length_does_not_inflate_its_window(clock):
    logger = MetricLogger(log_interval=2, tokens_per_step=100, clock=clock)
    for step in (1, 2):
        clock.advance(2)
        logger.on_train_step_end(step, 1.0)
    assert logger.latest["tokens_per_s"] == 50


@pytest.mark.parametrize("announced", [True, False])
def test_an_evaluation_is_left_out_of_the_measured_time(clock, tmp_path, announced):
    path = tmp_path / "metrics.jsonl"
    logger = MetricLogger(path, tokens_per_step=100, clock=clock)
    logger.on_train_start()
    if announced:
        clock.advance(0.5)
        logger.on_evaluation_start(0)
    clock.advance(1000)
    logger.on_evaluation_end(0, [{"loss": torch.tensor(4.0)}])
    clock.advance(1.5 if announced else 2)
    logger.on_train_step_end(1, 1.0)
    score, train = map(json.loads, path.read_text().splitlines())
    assert (score["event"], score["loss"], train["tokens_per_s"]) == ("eval", 4.0, 50)


@given(st.lists(st.tuples(st.none() | st.floats(), st.none() | st.floats(), st.floats(-5, 5))))
def test_no_time_or_loss_raises_or_gives_a_rate_that_is_not_finite(steps):
    clock = ManualClock()
    logger = MetricLogger(log_interval=2, tokens_per_step=100, flops_per_step=1e12, clock=clock)
    for step, (loss, step_time, passed) in enumerate(steps, 1):
        clock.advance(passed)
        logger.on_train_step_end(step, loss, step_time)
        for key in ("tokens_per_s", "tflops_per_gpu"):
            value = (logger.latest or {}).get(key)
            assert value is None or 0 < value <= 1e8


def test_a_rate_above_the_peak_is_flagged(capsys):
    MetricLogger(flops_per_step=1e15, peak_tflops=312).on_train_step_end(1, 1.0, 1.0)
    assert "accounting fault" in capsys.readouterr().out


def test_other_ranks_write_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    logger = MetricLogger(tmp_path / "metrics.jsonl", flops_per_step=4e12)
    logger.on_train_start()
    logger.on_train_step_end(1, 1.0, 1.0)
    assert logger.latest["tflops_per_gpu"] == 2
    assert not capsys.readouterr().out and not list(tmp_path.iterdir())
