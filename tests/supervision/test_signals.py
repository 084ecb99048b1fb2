"""The signals of a rank's forked children are their own."""

import multiprocessing
import os
import signal
import time

import pytest

from tests.support import TINY_JOB, launch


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
