"""A warning ends in one whole checkpoint, at a step that all ranks agree on."""

import signal
import threading
from functools import partial

import pytest

import megatron_lite
from tests.collectives import Collective, communication_of
from tests.integration.faults import ITERATION, Fault, free_port, with_sigterm
from tests.support import TINY_JOB, launch

EVALUATING = "--eval-interval 2 --eval-iters 1"


@pytest.fixture(scope="module")
def unbroken():
    return launch(TINY_JOB, ranks=2).losses


def saving(folder):
    run = folder / "run"
    return "--save-interval 100 --save", run, "--load", run, "--exit-status-file", folder / "end"


def saved(folder):
    names = sorted(path.name for path in (folder / "run").iterdir() if path.is_dir())
    latest = int((folder / "run" / "latest_checkpointed_iteration.txt").read_text())
    assert names[-1] == f"iter_{latest:07d}"
    return [int(name.removeprefix("iter_")) for name in names]


def status(folder):
    return (folder / "end").read_text().strip()


@pytest.mark.parametrize(
    ("fault", "flags", "checkpoints"),
    [
        (Fault("SIGTERM", 1, "step"), "", [3]),
        (Fault("SIGUSR1", None, "step", times=2), "", [3]),
        (Fault("SIGUSR1", 0, "eval"), EVALUATING, [3]),
        (Fault("SIGTERM", 1, "save"), "--save-interval 2", [2, 3]),
        pytest.param(Fault("SIGTERM", None, "eval"), EVALUATING, [3], marks=pytest.mark.slow),
        pytest.param(
            Fault("SIGUSR1", None, "save"), "--save-interval 2", [2, 3], marks=pytest.mark.slow
        ),
        pytest.param(Fault("SIGUSR1", 1, "index"), "", [1], marks=pytest.mark.slow),
        pytest.param(
            Fault("SIGUSR2", 1, "step"),
            "--exit-signal SIGUSR2 --async-save",
            [3],
            marks=pytest.mark.slow,
        ),
    ],
    ids=lambda value: f"{value.action}-{value.rank}-{value.moment}" if callable(value) else "",
)
def test_a_signal_saves_and_the_same_command_resumes(tmp_path, unbroken, fault, flags, checkpoints):
    command = (TINY_JOB, "--exit-signal-handler", *saving(tmp_path), flags)
    command += ("--metrics-file", tmp_path / "metrics.jsonl")
    first = launch(*command, ranks=2, main=fault)
    assert f"[exiting program after receiving {fault.action}.]" in first.output
    assert (saved(tmp_path), status(tmp_path)) == (checkpoints, "stopped")

    second = launch(*command, ranks=2)
    assert second.losses == unbroken
    assert (second.records[-1]["status"], status(tmp_path)) == ("finished", "finished")


@pytest.mark.slow
def test_a_rank_that_is_silent_for_a_while_does_not_cost_the_checkpoint(tmp_path):
    main = partial(with_sigterm, Fault("hold_the_gil", port=free_port()))
    job = launch(TINY_JOB, "--exit-signal-handler", *saving(tmp_path), ranks=2, main=main)
    assert job.output.count("warning: rank 1 on") == 1
    assert "at iteration 3 (training) does not answer" in job.output
    assert (saved(tmp_path), status(tmp_path)) == ([ITERATION], "stopped")


def test_a_signal_to_one_stage_stops_the_whole_pipeline(tmp_path):
    layout = "--pipeline-model-parallel-size 2 --tensor-model-parallel-size 2"
    fault = Fault("SIGUSR1", rank=3, port=free_port())
    launch(TINY_JOB, layout, "--exit-signal-handler", *saving(tmp_path), ranks=4, main=fault)
    assert saved(tmp_path) == [ITERATION]


@pytest.mark.parametrize("ranks", [1, 2])
def test_ctrl_c_saves_without_any_flag(tmp_path, ranks):
    job = launch(TINY_JOB, *saving(tmp_path), ranks=ranks, main=Fault("SIGINT", None))
    assert "[exiting program after receiving SIGINT.]" in job.output
    assert saved(tmp_path) == [ITERATION]


def test_a_second_ctrl_c_quits_even_inside_a_call_that_never_returns():
    job = launch(TINY_JOB, main=Fault("interrupt_twice", 0), check=False)
    assert job.exit_codes == [130]
    assert "press Ctrl-C again" in job.output


def test_sigterm_without_the_flag_ends_the_job_and_names_the_flag(tmp_path):
    flags = TINY_JOB, "--train-iters 100000 --log-interval 1000", *saving(tmp_path)
    job = launch(*flags, ranks=2, main=Fault("SIGTERM"), check=False)
    assert (job.exit_codes, status(tmp_path)) == ([1, 1], "failed")
    assert "error: rank 1 on" in job.output
    assert "received SIGTERM. Give --exit-signal-handler" in job.output


def test_exit_interval(tmp_path):
    job = launch(TINY_JOB, "--exit-interval 4", *saving(tmp_path), ranks=2)
    assert "[exiting program at iteration 4]" in job.output
    assert (saved(tmp_path), status(tmp_path)) == ([4], "stopped")


class MinuteSteps:
    """A clock, and the hook that moves it: on rank 1 alone, each step takes a minute."""

    now = 0.0

    def __call__(self):
        return self.now

    def on_train_step_end(self, step, loss, step_time):
        import torch.distributed as dist

        self.now += 60 * dist.get_rank()


def with_minute_steps(argv):
    clock = MinuteSteps()
    megatron_lite.pretrain(argv[1:], hooks=[clock], clock=clock)


def test_one_ranks_clock_stops_all_when_the_time_is_up(tmp_path):
    flags = TINY_JOB, "--exit-duration-in-mins 2.5", *saving(tmp_path)
    job = launch(*flags, ranks=2, main=with_minute_steps)
    assert "[exiting program after " in job.output
    assert saved(tmp_path) == [4]


def test_agreeing_to_stop_adds_no_collective():
    def collectives(flags):
        log, _ = communication_of(TINY_JOB, flags, ranks=2)
        return [(event.group, event.kind) for event in log if isinstance(event, Collective)]

    assert collectives("--exit-signal-handler --exit-duration-in-mins 60") == collectives("") != []


class Warn:
    def on_train_step_end(self, step, loss, step_time):
        if step == 2:
            signal.raise_signal(signal.SIGUSR1)


def from_python(argv):
    def mine(number, frame):
        raise AssertionError("the run should have caught this")

    signal.signal(signal.SIGUSR1, mine)
    before = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    megatron_lite.pretrain(argv[1:], hooks=[Warn()])
    assert signal.getsignal(signal.SIGUSR1) is mine
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == before
    assert signal.set_wakeup_fd(-1) == -1
    assert "supervision" not in [thread.name for thread in threading.enumerate()]


def test_a_run_from_python_stops_on_a_signal_and_puts_the_handlers_back(tmp_path):
    launch(TINY_JOB, "--exit-signal-handler", *saving(tmp_path), main=from_python)
    assert saved(tmp_path) == [3]


def from_a_thread(argv):
    thread = threading.Thread(target=megatron_lite.pretrain, args=[argv[1:]])
    thread.start()
    thread.join()


def test_a_run_works_off_the_main_thread():
    job = launch(TINY_JOB, "--exit-signal-handler", main=from_a_thread)
    assert job.records[-1]["status"] == "finished"
