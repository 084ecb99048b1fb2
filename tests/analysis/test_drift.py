"""Telling a runaway rate from noise and warm-up."""

import random

import pytest

from megatron_lite.analysis.drift import is_runaway


@pytest.mark.parametrize("reports", [3, 4, 5, 8, 20, 200])
def test_noise_neither_hides_a_runaway_nor_makes_one(reports):
    draw = random.Random(reports)

    def alarms(shape):
        trials = (
            [shape(k) * draw.gauss(1, 0.03) for k in range(1, reports + 1)] for _ in range(200)
        )
        return sum(map(is_runaway, trials))

    assert alarms(lambda k: k) >= 196
    assert alarms(lambda k: 0.7 if k == 1 else k) >= 196  # warm-up in the first window
    assert alarms(lambda k: 1) == 0
    assert alarms(lambda k: 0.1 if k == 1 else 1) == 0  # a slow first step
    assert alarms(lambda k: 1 - 0.3**k) == 0  # caches warming up
    assert alarms(lambda k: 1 if k < reports / 2 else 2) == 0  # a noisy neighbour leaves
