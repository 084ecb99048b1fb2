"""Which Ctrl-C counts as a second one, and that a forked child's signals are its own."""

import multiprocessing
import os
import signal
import threading
import time
from contextlib import suppress

import pytest

from megatron_lite.parallel.barrier import StoreBarrier
from megatron_lite.supervision import supervisor
from megatron_lite.supervision.signals import SignalHandler
from tests.support import TINY_JOB, launch, tiny_config


@pytest.mark.parametrize(("later_presses", "exits"), [(1, []), (2, [130])])
def test_a_handled_ctrl_c_does_not_count_though_the_watchdog_sees_it_late(
    monkeypatch, later_presses, exits
):
    handled, codes = threading.Event(), []

    class LateWatchdog(supervisor.Watchdog):
        def __init__(self, heartbeat, on_signal):
            super().__init__(heartbeat, lambda number: handled.wait() and on_signal(number))

    monkeypatch.setattr(supervisor, "Watchdog", LateWatchdog)
    monkeypatch.setattr(supervisor, "exit_now", codes.append)
    with (
        SignalHandler().catching([signal.SIGINT]),
        supervisor.Supervisor(tiny_config(), StoreBarrier(), time.perf_counter) as run,
    ):
        signal.raise_signal(signal.SIGINT)
        run.forget_interrupt()
        run.forget_interrupt()  # as after a reply that was not interrupted
        handled.set()
        for _ in range(later_presses):
            with suppress(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
    assert codes == exits


class SignalsItsWorkers:
    def on_train_step_end(self, step, loss, step_time):
        worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
        worker.start()
        for number in (signal.SIGINT, signal.SIGTERM):  # at once, as `Pool.terminate` may
            os.kill(worker.pid, number)
        worker.join()
        print(f"the worker ended with {worker.exitcode}", flush=True)


@pytest.mark.parametrize("flags", ["", "--exit-signal-handler"])
def test_a_child_that_is_terminated_ends_and_the_job_goes_on(flags):
    job = launch(TINY_JOB, f"--hooks {__name__}:SignalsItsWorkers", flags, ranks=2)
    assert job.records[-1]["status"] == "finished"
    assert job.output.count(f"the worker ended with {-signal.SIGTERM}") == 12
    assert "Ctrl-C" not in job.output
