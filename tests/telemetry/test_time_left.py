"""The time left, against the time that a run then takes."""

import math
import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.clock import Stopwatch
from megatron_lite.config import CheckpointConfig, ClusterConfig, EvalConfig
from megatron_lite.schedules.batch_size import batch_size_at
from megatron_lite.state import Progress, Step, TokenCounts, is_due
from megatron_lite.telemetry.time_left import TimeLeft, format_duration
from megatron_lite.telemetry.window import LogWindow
from tests.support import TINY_JOB, launch, tiny_config
from tests.telemetry.clocks import ManualClock, on_exact_clock

SAVE_SECONDS, EVAL_SECONDS, WARM_UP_SECONDS = 7, 11, 300


def config_of(iterations=40, rampup=None, saves=None, evaluations=None, log=1, **cluster):
    config = tiny_config()
    return replace(
        config,
        training=replace(config.training, train_iters=iterations, rampup_batch_size=rampup),
        checkpoint=CheckpointConfig(save=saves and "folder", save_interval=saves),
        evaluation=EvalConfig(enabled=bool(evaluations), interval=evaluations),
        logging=replace(config.logging, log_interval=log),
        cluster=ClusterConfig(**cluster),
    )


def simulate(config, first=0, consumed=0, limit=math.inf):
    """A job at a second a sample. Returns each step's line, with the seconds that followed it."""
    clock, last, lines = ManualClock(), config.training.train_iters, {}
    stopwatch, window = Stopwatch(clock), LogWindow()
    start = Progress(first, consumed)
    time_left = TimeLeft(config, start, stopwatch, lambda: limit - clock(), ["valid"])
    for at in range(first + 1, last + 1):
        size = batch_size_at(config.training, consumed)
        consumed += size
        clock.advance(size + WARM_UP_SECONDS * (at == first + 1))
        work = TokenCounts.of([16] * size)
        step = Step(at, consumed, work, 1.0, 1.0, 1.0, 1.0, 0.1, 1.0, updated=True)
        window = window.add(step, stopwatch.lap())
        ends = at == last or is_due(at, config.cluster.exit_interval)
        if ends or is_due(at, config.logging.log_interval):
            lines[at], window = (time_left.line(step, window), clock()), LogWindow()
        if config.evaluation.enabled and (at == last or is_due(at, config.evaluation.interval)):
            with stopwatch.paused("eval"):
                clock.advance(EVAL_SECONDS)
        grows = batch_size_at(config.training, consumed) != size
        if config.checkpoint.save and (ends or grows or at % config.checkpoint.save_interval == 0):
            with stopwatch.paused("checkpoint"):
                clock.advance(SAVE_SECONDS)
        if ends:
            break
    return {at: (line, clock() - then) for at, (line, then) in lines.items()}


@given(
    rampup=st.none() | st.tuples(st.just(2), st.sampled_from([1, 2, 6]), st.integers(1, 200)),
    saves=st.none() | st.integers(1, 9),
    evaluations=st.none() | st.integers(1, 9),
    log=st.integers(1, 30),
    first=st.integers(0, 20),
    consumed=st.integers(0, 99),
)
def test_the_time_left_is_exact_once_each_part_is_timed(
    rampup, saves, evaluations, log, first, consumed
):
    lines = simulate(config_of(40, rampup, saves, evaluations, log), first, consumed)
    timed_at = first + max(saves or 1, evaluations or 1)
    assert max(lines) == 40 > timed_at
    for at, (line, seconds) in lines.items():
        assert at <= timed_at or line.endswith(f" tokens/s, {format_duration(seconds)} left")


def test_what_is_not_yet_timed_is_named():
    lines = simulate(config_of(saves=10, evaluations=5, log=2))
    assert lines[4][0] == (
        "progress: step 4 of 40, 16 tokens/s, 4m 48s left without evaluation and saving"
    )
    assert lines[6][0].endswith("left without saving") and lines[12][0].endswith("left")


def test_an_exit_limit_is_named_only_if_it_comes_first():
    line, seconds = simulate(config_of(saves=2, evaluations=3, exit_interval=20))[10]
    assert line.endswith(f"left; --exit-interval stops this job in {format_duration(seconds)}")
    line, _ = simulate(config_of(exit_interval=20), limit=WARM_UP_SECONDS + 100)[10]
    assert line.endswith("4m 00s left; --exit-duration-in-mins stops this job in 20s")
    assert simulate(config_of(exit_interval=40), limit=9999)[10][0].endswith("4m 00s left")


def test_a_duration_has_its_two_largest_units():
    shown = [format_duration(seconds) for seconds in (0.2, 59.7, 7500, 1_051_200)]
    assert shown == ["0s", "1m 00s", "2h 05m", "12d 04h"]


@pytest.mark.slow
def test_a_resumed_job_with_a_ramp_up_and_saves_takes_the_time_that_it_says(tmp_path):
    job = f"{TINY_JOB} --train-iters 12 --rampup-batch-size 4 2 48 --save-interval 3"
    flags = (job, "--save", tmp_path, "--load", tmp_path)
    launch(*flags, "--exit-interval 2", main=on_exact_clock)
    resumed = launch(*flags, main=on_exact_clock)
    saves = [int(at) for at in re.findall(r"saving checkpoint at iteration +(\d+)", resumed.output)]
    steps = sum(r["seconds"] for r in resumed.events("train") if r["iteration"] > 8)
    saving = resumed.events("summary")[-1]["checkpoint_s"] * sum(at >= 8 for at in saves)
    ((minutes, seconds),) = re.findall(r"step 8 of 12, .*, (\d+)m (\d+)s left", resumed.output)
    # A save checks the weights on a microbatch, so saves differ a little.
    assert 60 * int(minutes) + int(seconds) == pytest.approx(steps + saving / len(saves), abs=10)
