"""When a rank raises, dies or freezes, the job ends with one message that names that rank."""

import math
import re
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import megatron_lite
from megatron_lite import cli
from megatron_lite.arguments.environment import read_launch
from tests.integration.faults import ITERATION, Fault, free_port, with_sigterm
from tests.support import TINY_JOB, launch

HOST = socket.gethostname()
TIMEOUT = 8
PIPELINE = "--pipeline-model-parallel-size 2 --tensor-model-parallel-size 2"
EVALUATING = "--eval-interval 3 --eval-iters 8"
slow = pytest.mark.slow


def fail(fault, *flags, ranks=2):
    """The job, and its one error message. `launch` itself fails if any rank is left behind."""
    flags = (TINY_JOB, f"--hang-timeout-seconds {TIMEOUT}", *flags)
    job = launch(*flags, ranks=ranks, main=fault, check=False)
    assert len(re.findall(r"^error: ", job.output, re.MULTILINE)) == 1, job.output
    assert all(job.exit_codes), job.exit_codes
    return job, job.output[re.search(r"^error: ", job.output, re.MULTILINE).start() :]


def assert_names(message, rank, phase="training"):
    assert f"rank {rank} on {HOST} at iteration {ITERATION} ({phase})" in message
    assert set(re.findall(r"\brank (\d+)", message)) == {str(rank)}, message


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_raises_is_named_and_its_peers_say_nothing(tmp_path, rank):
    fault = Fault("crash", rank, port=free_port())
    job, message = fail(fault, "--exit-status-file", tmp_path / "end")
    assert_names(message, rank)
    assert "raised ZeroDivisionError: a bug" in message
    assert job.output.count("Traceback") == 1
    assert job.exit_codes == [1, 1]
    assert (tmp_path / "end").read_text() == "failed\n"


def test_a_rank_that_raises_releases_those_that_wait_for_its_save(tmp_path):
    _, message = fail(Fault("crash", moment="save"), "--save-interval 3 --save", tmp_path)
    assert_names(message, 1, "checkpoint")


@pytest.mark.parametrize(
    ("rank", "flags", "ranks"),
    [(1, "", 2), (0, "", 2), pytest.param(2, PIPELINE, 4, marks=slow)],
)
def test_a_killed_rank_is_named(rank, flags, ranks):
    job, message = fail(Fault("SIGKILL", rank, port=free_port()), flags, ranks=ranks)
    assert_names(message, rank)
    assert "Traceback" not in job.output


@pytest.mark.parametrize(
    ("rank", "flags", "ranks"),
    [(1, "", 2), pytest.param(0, "", 2, marks=slow), pytest.param(1, PIPELINE, 4, marks=slow)],
)
def test_a_frozen_rank_is_named_and_not_left_behind(rank, flags, ranks):
    job, message = fail(Fault("SIGSTOP", rank, port=free_port()), flags, ranks=ranks)
    assert_names(message, rank)
    assert job.exit_codes[rank] == -signal.SIGKILL


@slow
def test_a_rank_frozen_while_the_others_wait_without_a_limit_is_named(tmp_path):
    fault = Fault("SIGSTOP", moment="save", port=free_port())
    _, message = fail(fault, "--save-interval 3 --save", tmp_path)
    assert_names(message, 1, "checkpoint")


@pytest.mark.parametrize(
    ("fault", "flags", "ranks"),
    [
        (Fault("doze", 2), PIPELINE, 4),
        pytest.param(Fault("doze", 0), "", 1, marks=slow),
        pytest.param(Fault("doze", 0), "--overlap-grad-reduce", 2, marks=slow),
        pytest.param(
            Fault("doze", 1), "--num-layers 3 --pipeline-model-parallel-size 3", 3, marks=slow
        ),
        pytest.param(Fault("doze", 1, "eval"), EVALUATING, 2, marks=slow),
    ],
)
def test_a_sleeping_main_thread_is_named_with_its_stack(fault, flags, ranks):
    job, message = fail(fault, flags, ranks=ranks)
    assert_names(message, fault.rank, "eval" if fault.moment == "eval" else "training")
    assert "in doze\n    time.sleep(self.seconds)" in message
    assert job.exit_codes == [1] * ranks


class TimedFault(Fault):
    def _strike(self):
        print(f"struck at {time.monotonic()}", flush=True)  # all processes share this clock
        super()._strike()


@slow
def test_the_last_rank_exits_within_the_timeout_and_not_long_before():
    timeout = 45
    faults = [
        TimedFault("SIGSTOP", 0, port=free_port()),
        TimedFault("SIGSTOP", 1, port=free_port()),
        TimedFault("doze", 1, port=free_port()),
        partial(with_sigterm, TimedFault("SIGSTOP", 1, port=free_port())),
    ]

    def seconds_to_exit(fault):
        job, _ = fail(fault, f"--exit-signal-handler --hang-timeout-seconds {timeout}")
        return time.monotonic() - float(re.search(r"struck at ([\d.]+)", job.output)[1])

    with ThreadPoolExecutor(len(faults)) as pool:  # they only wait, so they can do so together
        seconds = list(pool.map(seconds_to_exit, faults))
    assert all(timeout / 2 < each < timeout for each in seconds), seconds


def ended_by_the_launcher(port, argv):
    """As on NCCL: the survivor gets no error, but its launcher's SIGTERM, which it catches."""
    if read_launch().rank == 1:
        return Fault("SIGKILL", 1, port=port)(argv)
    Fault("doze").arm()
    return Fault("SIGTERM", 0, port=port)(argv)


@slow
def test_a_dead_rank_is_named_before_the_launcher_kills_the_rest():
    flags = "--exit-signal-handler --hang-timeout-seconds 3000"
    assert_names(fail(partial(ended_by_the_launcher, free_port()), flags)[1], 1)


def test_a_rank_that_never_joins_is_named():
    fault = Fault("SIGKILL", 1, "flags", port=free_port())
    _, message = fail(fault, "--distributed-timeout-minutes 0.02")
    assert "rank 1 did not join the job" in message


@slow
def test_a_collective_that_times_out_first_still_names_the_absent_rank():
    _, message = fail(Fault("doze"), "--distributed-timeout-minutes 0.15 --hang-timeout-seconds 20")
    assert_names(message, 1)


@slow
@pytest.mark.parametrize(
    "fault",
    [Fault("doze", 0, "index", 9), Fault("doze", 1, "save", 9), Fault("doze", 1, "eval", 1, 9)],
    ids=lambda fault: fault.moment,
)
def test_long_work_outlasts_both_timeouts(tmp_path, fault):
    limits = f"--hang-timeout-seconds 7 --distributed-timeout-minutes {TIMEOUT / 60}"
    job = launch(
        TINY_JOB, limits, EVALUATING, "--save-interval 3 --save", tmp_path, ranks=2, main=fault
    )
    assert job.records[-1]["status"] == "finished"
    assert job.records[-1]["wall_s"] > TIMEOUT


@slow
@pytest.mark.parametrize("moment", ["step", "eval"])
def test_each_microbatch_is_progress_where_there_is_no_collective(moment):
    flags = "--hang-timeout-seconds 6 --global-batch-size 32 --micro-batch-size 1 --train-iters 3"
    evaluating = "--eval-interval 3 --eval-iters 1" * (moment == "eval")
    job = launch(TINY_JOB, flags, evaluating, main=Fault("doze", 0, moment, 0.25, times=32))
    assert job.records[-1]["status"] == "finished"
    assert job.records[-1]["wall_s"] > 8


@pytest.mark.parametrize("rank", [None, 0, 1])
@pytest.mark.parametrize("moment", ["flags", "index", "step"])
def test_a_mistake_on_any_rank_is_one_message_and_exit_2_everywhere(moment, rank):
    job, message = fail(Fault("mistake", rank, moment, port=free_port()))
    assert message.startswith("error: corpus.bin is missing here\n")
    assert rank != 1 or f"raised by rank 1 on {HOST}" in message
    assert "Traceback" not in job.output
    assert job.exit_codes == [2, 2]


def with_own_mistakes(argv):
    """Every rank raises an error of its own, and rank 0 is the first."""
    from megatron_lite.model.forward_step import ForwardStep

    def fail_step(*_):
        rank = read_launch().rank
        time.sleep(0.5 * rank)  # the last to raise sees first that all have
        raise megatron_lite.errors.DataError(f"the copy of node {rank} is bad")

    ForwardStep.forward = fail_step
    return cli.main(argv)


@slow
def test_rank_0_reports_an_error_that_every_rank_raises():
    assert fail(with_own_mistakes)[1].startswith("error: the copy of node 0 is bad\n")


def test_an_impossible_layout_is_refused_once_with_the_fix():
    job, message = fail(None, "--tensor-model-parallel-size 3", ranks=3)
    assert "--tensor-model-parallel-size 3" in message
    assert job.exit_codes == [2, 2, 2]
    assert job.output == message


def test_a_status_file_that_cannot_be_written_is_refused_before_training(tmp_path):
    job, message = fail(None, "--exit-status-file", tmp_path)
    assert "cannot write --exit-status-file" in message
    assert (job.exit_codes, job.records) == ([2, 2], [])


@pytest.mark.parametrize("ranks", [1, 2])
def test_out_of_memory_prints_the_plan_and_flags_that_help(ranks):
    job, message = fail(Fault("exhaust_memory", ranks - 1), ranks=ranks)
    assert message.startswith("error: out of memory")
    assert "parameters" in message and "--recompute" in message
    assert "Traceback" not in job.output


def poisoned(rank, argv):
    """Iteration 3's batch overflows, on one rank."""
    from megatron_lite.model.forward_step import ForwardStep

    forward = ForwardStep.forward

    def overflowing(self, *args):
        bad = self.iteration == ITERATION and self.model.parallel.rank == rank
        with self.model.head.norm.norm.register_forward_hook(
            lambda *a: a[-1] * (math.inf if bad else 1)
        ):
            return forward(self, *args)

    ForwardStep.forward = overflowing
    return cli.main(argv)


def test_a_loss_that_is_not_finite_is_named_and_can_be_skipped():
    job, message = fail(partial(poisoned, 1))
    assert "at iteration 3, the loss is not finite on rank 1" in message
    assert "--show-batch 3" in message
    assert job.exit_codes == [1, 1]

    skipped = launch(TINY_JOB, "--iterations-to-skip 3", ranks=2, main=partial(poisoned, 1))
    assert skipped.losses[:2] == job.losses
    assert [loss is None for loss in skipped.losses] == [False, False, True, False, False, False]
    assert skipped.events("train")[-1]["consumed_samples"] == 6 * 8


class BreaksOnRankOne:
    def on_train_step_end(self, step, loss, step_time):
        import torch.distributed as dist

        assert dist.get_rank() == 0 or step < ITERATION


def from_python(argv):
    with pytest.raises(megatron_lite.Error, match="BreaksOnRankOne"):
        megatron_lite.pretrain(argv[1:], hooks=[BreaksOnRankOne()])


def test_from_python_every_rank_raises_the_culprits_error():
    assert "raised by rank 1" in launch(TINY_JOB, ranks=2, main=from_python).output
