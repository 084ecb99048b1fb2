"""Our lines against those that Megatron printed for the same figures."""

from dataclasses import replace
from datetime import datetime

import numpy as np
import pytest

from megatron_lite.config import LoggingConfig, ParallelConfig
from megatron_lite.state import Evaluation, Step, TokenCounts
from megatron_lite.telemetry import lines
from megatron_lite.telemetry.window import LogWindow
from tests.support import golden, tiny_config

LOGS = golden("logs")
NOW = datetime(2026, 1, 2, 3, 4, 5, 678901)
FLOPS = LOGS["straggler"]["flops_per_iteration"]
STEP = Step(1, 32, TokenCounts.of([1024] * 32), FLOPS, FLOPS / 4, 1.0, 1.0, 1e-5, 1.0, updated=True)


def line_of(step, window, params_norm=None):
    config = tiny_config()
    config = replace(
        config,
        layout=ParallelConfig(dp=4),
        training=replace(config.training, train_iters=100),
        logging=LoggingConfig(log_throughput=True),
    )
    return lines.iteration_line(config, step, window, 32, params_norm, NOW)


def test_iteration_lines_are_megatrons_less_the_extra_first_one():
    ours, window = [], LogWindow()
    for iteration, given in enumerate(LOGS["iteration"]["steps"], 1):
        step = replace(
            STEP,
            iteration=iteration,
            consumed_samples=32 * iteration,
            updated=not given["skipped"],
            **{key: given[key] for key in ("loss", "lr", "loss_scale", "grad_norm", "num_zeros")},
        )
        window = window.add(step, given["seconds"])
        if iteration % 2 == 0:
            ours.append(line_of(step, window, given["params_norm"]))
            window = LogWindow()
    # Megatron averages in fp32, and so is one off in the last digit of (9.42 + 9.05) / 2.
    theirs = [line.replace("9.235001E", "9.235000E") for line in LOGS["iteration"]["lines"][1:]]
    assert ours == theirs


def test_an_overflow_counts_as_skipped_and_stays_out_of_the_loss():
    overflow = replace(STEP, loss=float("nan"), grad_norm=None, updated=False)
    line = line_of(overflow, LogWindow().add(STEP, 1).add(overflow, 1))
    assert "lm loss: 1.000000E+00 |" in line and "grad norm" not in line
    assert line.endswith("number of skipped iterations:   1 | number of nan iterations:   1 |")


def test_a_window_of_no_time_prints_no_throughput():
    assert "throughput" not in line_of(STEP, LogWindow().add(STEP, 0.0))


@pytest.mark.parametrize(
    ("value", "text"), [(74.449, "74.4"), (9.796, "9.80"), (0.0523, "0.0523"), (2e-5, "0.0000200")]
)
def test_rates_below_ten_keep_three_digits(value, text):
    assert lines.format_rate(value, 1) == text


def test_validation_lines_are_megatrons():
    cases = [(50, "valid", False), (100, "valid", True), (100, "test", True)]
    loss = float(np.float32(LOGS["validation"]["loss"]))  # as Megatron held it
    ours = [
        lines.validation_lines(Evaluation(iteration, split, "all", loss, 8, 128, 0.1), final)
        for iteration, split, final in cases
    ]
    assert "\n".join(ours).split("\n") == LOGS["validation"]["lines"]


@pytest.mark.parametrize("option", ["minmax", "max", "all"])
def test_timer_blocks_are_megatrons(option):
    given = LOGS["timers"]
    seconds = {
        name: [total / given["normalizer"] for total in totals]
        for name, totals in given["seconds_per_rank"].items()
    }
    assert lines.timer_block({**seconds, "unused": [0] * 4}, option) == given["text"][option]


def test_straggler_lines_are_megatrons():
    ranks = LOGS["straggler"]["ranks"]
    milliseconds = [rank["forward_ms_total"] / 2 for rank in ranks]
    keys = {
        ("Pwr", "W"): "power",
        ("Tmp", "C"): "temp",
        ("Utl", "%"): "util",
        ("Clk", "MHz"): "clock",
        ("DRtt", "ms"): "data_ms_max",
    }
    readings = {("Rtt", "ms"): milliseconds} | {
        name: [rank[key] for rank in ranks] for name, key in keys.items()
    }
    etpt = [FLOPS / 4 / 3 / 1e9 / time for time in milliseconds]
    assert lines.straggler_lines(readings, etpt, 2, NOW) == LOGS["straggler"]["lines"][:3]


def test_ties_name_the_lowest_rank_but_for_the_highest_etpt_and_unknown_rates_are_left_out():
    (line,) = lines.straggler_lines({("Rtt", "ms"): [5, 5, 5]}, [None, 20.0, 20.0], 3, NOW)
    assert line.endswith(
        "| MnRtt/Rnk: 5.00ms/0 | MxRtt/Rnk: 5.00ms/0 "
        "| MnEtpt/Rnk: 20.00TF/1 | MxEtpt/Rnk: 20.00TF/2"
    )
    assert lines.straggler_lines({("Rtt", "ms"): [0]}, [None], 1, NOW) == []
