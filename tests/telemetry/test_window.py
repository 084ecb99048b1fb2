"""Rates that cannot be known."""

import pytest

from megatron_lite.telemetry.window import rate


@pytest.mark.parametrize("seconds", [0.0, -1.0, 1e-300, float("nan"), float("inf"), None])
def test_a_rate_that_cannot_be_known_is_none(seconds):
    assert rate(100, seconds) is None


def test_no_work_has_no_rate():
    assert rate(0, 1.0) is None and rate(100, 0.5) == 200
