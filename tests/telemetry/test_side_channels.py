"""No output that fails during a run may cost a checkpoint."""

import os
import signal
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from megatron_lite import MetricLogger, TrainingHooks, pretrain
from megatron_lite.telemetry import side_channel, streams
from megatron_lite.telemetry.side_channel import SideChannel
from megatron_lite.telemetry.streams import GuardedStream
from tests.support import ROOT, TINY_JOB, launch, words


class Chatty(TrainingHooks):
    """Prints on every rank, and calls `fault` after the second step."""

    def __init__(self, fault=None):
        self.fault = fault

    def on_train_step_end(self, step, loss, step_time=0.0):
        if step == 2 and self.fault:
            self.fault()
        print(f"step {step} is done", flush=step % 2)
        print("and so on", file=sys.stderr)


def run_with(fault, argv):
    pretrain(argv[1:], hooks=[Chatty(fault)])


def finishes(folder, main, *flags, ranks=1):
    job = launch(TINY_JOB, "--save-interval 100 --save", folder, *flags, main=main, ranks=ranks)
    assert (folder / "latest_checkpointed_iteration.txt").read_text().strip() == "6"
    assert "Traceback" not in job.output
    return job


def fill(*descriptors):
    for descriptor in descriptors:
        os.dup2(os.open("/dev/full", os.O_WRONLY), descriptor)


def break_pipe(descriptor):
    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(writer, descriptor)


@pytest.mark.parametrize(
    ("fault", "warning"),
    [
        (partial(fill, 1), "standard output cannot be written: No space left"),
        (partial(break_pipe, 1), "standard output cannot be written: Broken pipe"),
        (partial(fill, 2), "standard error cannot be written: No space left"),
        (partial(fill, 1, 2), None),
    ],
)
def test_a_standard_stream_that_breaks_is_dropped_on_every_rank(tmp_path, fault, warning):
    job = finishes(tmp_path, partial(run_with, fault), ranks=2)
    assert len(job.losses) == 6
    assert warning is None or job.output.count(warning) == 2


def test_a_pipe_that_is_not_read_loses_lines_until_it_is(monkeypatch, capsys):
    monkeypatch.setattr(streams, "PATIENCE_SECONDS", 0.01)
    reader, writer = os.pipe()
    with os.fdopen(writer, "w") as pipe, os.fdopen(reader, "rb", buffering=0) as source:
        stream = GuardedStream(pipe, "stdout")
        for _ in range(5):
            print("x" * 1_000_000, file=stream)
        assert source.read(10_000_000).startswith(b"xxx")
        print("back", file=stream)
        assert source.read(100) == b"back\n"
    assert capsys.readouterr().err.count("is not being read") == 1


@pytest.mark.parametrize("during_the_run", [True, False])
def test_a_closed_stream_is_reported_only_during_the_run(
    during_the_run, tmp_path, capsys, monkeypatch
):
    file = (tmp_path / "err").open("w")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", file)
        with streams.guard_streams("stderr"):
            kept = sys.stderr  # as a logging handler does
            if during_the_run:
                file.close()
    file.close()
    kept.flush()
    warning = "warning: standard error cannot be written: I/O operation on closed file. The run"
    assert capsys.readouterr().out == f"{warning} goes on.\n" * during_the_run


def test_text_that_the_locale_lacks_is_escaped(tmp_path):
    with (tmp_path / "out").open("w", encoding="ascii") as file:
        print("café", file=GuardedStream(file, "stdout"))
    assert (tmp_path / "out").read_text() == "caf\\xe9\n"


def block_path(path):
    path.unlink(missing_ok=True)
    path.symlink_to("/dev/full")


def fill_event_file():
    for link in Path("/proc/self/fd").iterdir():
        if link.exists() and ".tfevents." in str(link.readlink()):
            fill(int(link.name))


def break_files(folder):
    block_path(folder / "metrics")
    block_path(folder / "logger")
    block_path(folder / "board" / "torch_profile")
    fill_event_file()


def with_a_logger(folder, argv):
    hooks = [Chatty(partial(break_files, folder)), MetricLogger(folder / "logger")]
    pretrain(argv[1:], hooks=hooks)


def test_files_that_fill_up_are_each_dropped_with_one_warning(tmp_path):
    flags = ("--metrics-file", tmp_path / "metrics", "--tensorboard-dir", tmp_path / "board")
    profile = "--profile --profile-step-start 3 --profile-step-end 4"
    job = finishes(tmp_path / "saves", partial(with_a_logger, tmp_path), *flags, profile)
    warnings = [line for line in job.output.splitlines() if line.startswith("warning: ")]
    for name in ("--metrics-file", "--tensorboard-dir", "--profile", "/logger"):
        assert sum(name in line for line in warnings) == 1
    assert job.output.count("| lm loss: ") == 6


def with_wandb_that(fails, argv):
    def log(scalars, step):
        if step >= 2:
            fails()

    side_channel.PATIENCE_SECONDS = 0.5
    run = SimpleNamespace(log=log, finish=fails)
    sys.modules["wandb"] = SimpleNamespace(init=lambda **_: run, Error=KeyError)
    pretrain(argv[1:])


def lose_connection():
    raise ConnectionResetError


def hang():
    threading.Event().wait()


@pytest.mark.parametrize(
    ("fails", "warning"),
    [(lose_connection, "cannot be written"), (hang, "has not taken its last records")],
)
def test_wandb_may_raise_or_hang(tmp_path, fails, warning):
    job = finishes(tmp_path, partial(with_wandb_that, fails), "--wandb-project tiny")
    assert job.output.count(f"warning: W&B (--wandb-project tiny) {warning}") == 1


def test_a_destination_that_is_slow_for_a_while_loses_nothing(monkeypatch, capsys):
    monkeypatch.setattr(side_channel, "PATIENCE_SECONDS", 0.01)
    channel, back, written = SideChannel("the disk"), threading.Event(), []
    channel.write(back.wait)
    for number in range(3):
        channel.write(partial(written.append, number))
    monkeypatch.setattr(side_channel, "PATIENCE_SECONDS", 60)
    back.set()
    channel.close(lambda: None, 60)
    assert written == [0, 1, 2] and capsys.readouterr().err.count("does not answer") == 1


class Preempt(TrainingHooks):
    """Kills this job's own children and sends it SIGTERM, as a preemption by SLURM does."""

    def on_train_step_end(self, step, loss, step_time=0.0):
        if step == 2:
            children = [p.read_text().split() for p in Path("/proc/self/task").glob("*/children")]
            for child in sum(children, []):  # noqa: RUF017
                os.kill(int(child), signal.SIGKILL)
            signal.raise_signal(signal.SIGTERM)


def as_a_process(folder, flags, redirection="", **environ):
    command = words(ROOT / "pretrain_gpt.py", TINY_JOB, flags, "--save-interval 100 --save saves")
    return subprocess.run(
        ["sh", "-c", f'exec "$@" {redirection}', "sh", sys.executable, *command],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(ROOT), **environ},
        capture_output=True,
        text=True,
        timeout=300,
    )


@pytest.mark.slow
@pytest.mark.parametrize("redirection", [">/dev/full 2>/dev/full", ">&- 2>&-"])
def test_the_exit_status_survives_the_interpreters_last_flush(tmp_path, redirection):
    flags = f"--data-cache-path cache --hooks {__name__}:Chatty"
    assert as_a_process(tmp_path, flags, redirection).returncode == 0
    assert (tmp_path / "saves" / "iter_0000006").is_dir()
    assert as_a_process(tmp_path, "--no-such-flag", redirection).returncode == 2


@pytest.mark.slow
def test_a_preemption_that_kills_wandbs_helper_still_saves(tmp_path):
    pytest.importorskip("wandb")
    settings = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    settings |= {f"WANDB_{name}_DIR": str(tmp_path) for name in ("CONFIG", "CACHE", "DATA")}
    flags = f"--wandb-project tiny --exit-signal-handler --hooks {__name__}:Preempt"
    job = as_a_process(tmp_path, f"{flags} --data-cache-path cache", **settings)
    assert job.returncode == 0, job.stderr
    assert job.stderr.count("warning: W&B") == 1 and "Traceback" not in job.stderr, job.stderr
    assert list((tmp_path / "saves").glob("iter_*"))
