"""The timeouts of hang detection, and the clock that they run on."""

import pytest

from megatron_lite.supervision import progress


@pytest.mark.parametrize("timeout", [0.5, 5, 480, 86400])
@pytest.mark.parametrize("ranks", [1, 8, 16384])
def test_naming_the_culprit_fits_within_the_timeout(timeout, ranks):
    timeouts = progress.Timeouts.derive(timeout, ranks)
    assert timeouts.stall + timeouts.reply + 3 * timeouts.heartbeat < timeout
    assert timeouts.stall >= 0.69 * timeout
    assert timeouts.reply > 3 * timeouts.heartbeat


def test_time_spent_suspended_is_no_hang(monkeypatch):
    times = iter([0, 1, 3601, 3602])
    with monkeypatch.context() as patch:
        patch.setattr(progress.time, "monotonic", lambda: next(times))
        uptime = progress.Uptime(max_gap=5)
        readings = [uptime(), uptime(), uptime()]
    assert readings == [1, 6, 7]
