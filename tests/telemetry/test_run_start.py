"""A rerun that dies before its first line must not pass the gate on the earlier run's records."""

import json
import shutil
import sys
from contextlib import redirect_stdout

import pytest

from megatron_lite import Error, MetricLogger, cli, pretrain
from tests.analysis.runs import compare
from tests.support import TINY_JOB, launch, words

OUTPUTS = ("metrics.jsonl", "board", "log")
JOB = f"{TINY_JOB} --eval-iters 1 --log-throughput --log-timers-to-tensorboard"
FILES = "--metrics-file metrics.jsonl --tensorboard-dir board"


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    folder = tmp_path_factory.mktemp("baseline")
    files = ("--metrics-file", folder / "metrics.jsonl", "--tensorboard-dir", folder / "board")
    (folder / "log").write_text(launch(JOB, *files).output)
    return folder


@pytest.fixture
def gate(baseline, tmp_path, monkeypatch):
    """The gate's exit code for each output, in a working folder that holds the earlier run's."""
    shutil.copytree(baseline, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    flags = "--throughput-rtol 0.999 --grad-norm-rtol 1e-6"
    return lambda: [compare(baseline / "metrics.jsonl", name, flags) for name in OUTPUTS]


def rerun(*flags, main=cli.main):
    with open("log", "a") as log, redirect_stdout(log):  # noqa: PTH123
        return main(words(*flags))


@pytest.mark.parametrize(
    "mistake", ["--no-such-flag", "--lr x", "--num-layers 0", "--data-path absent", "--lr"]
)
def test_a_rerun_that_is_refused_fails_until_one_trains(gate, mistake):
    assert gate() == [0, 0, 0]
    assert rerun("pretrain", JOB, FILES, mistake) == 2
    assert gate() == [1, 1, 1]
    assert compare("metrics.jsonl --write-golden golden.json") == 1


def test_a_rerun_that_trains_passes_again(gate, tmp_path):
    rerun("pretrain", JOB, FILES, "--no-such-flag")
    files = ("--metrics-file", tmp_path / "metrics.jsonl", "--tensorboard-dir", tmp_path / "board")
    job = launch(JOB, *files)
    with (tmp_path / "log").open("a") as log:
        log.write(job.output)
    assert gate() == [0, 0, 0] and not job.events("start")


def test_a_rerun_whose_code_cannot_be_imported_fails(gate, monkeypatch):
    monkeypatch.setitem(sys.modules, "megatron_lite.commands.job", None)
    with pytest.raises(ImportError):
        rerun("pretrain", JOB, FILES)
    assert gate() == [1, 1, 1]


def test_a_rerun_through_the_python_api_fails(gate):
    with pytest.raises(Error):
        rerun(JOB, FILES, "--no-such-flag", main=pretrain)
    assert gate() == [1, 1, 1]


@pytest.mark.parametrize(
    "text",
    [
        "logs:\n  metrics_file: metrics.jsonl  # kept\n  tensorboard-dir: 'board'\nlr: [\n",
        '{"metrics_file": "metrics.jsonl", "tensorboard_dir": "board", "dry_run": false, "x": 1}',
    ],
)
def test_the_outputs_are_found_in_a_config_file_that_is_refused(gate, tmp_path, text):
    (tmp_path / "job.yaml").write_text(text)
    assert rerun("pretrain", JOB, "--config=job.yaml") == 2
    assert gate() == [1, 1, 1]


def test_a_command_that_starts_no_run_leaves_no_mark(gate):
    assert rerun("pretrain", JOB, FILES, "--dry-run") == 0
    assert gate() == [0, 0, 0]


def test_a_line_torn_by_a_kill_does_not_end_up_inside_the_file(gate, tmp_path):
    metrics = tmp_path / "metrics.jsonl"
    metrics.write_bytes(metrics.read_bytes()[:-9])
    rerun("pretrain", FILES)
    assert [json.loads(line) for line in metrics.read_text().splitlines()][-1] == {"event": "start"}


def test_an_outside_loop_that_dies_before_its_first_step_fails(gate):
    logger = MetricLogger("metrics.jsonl")
    assert gate()[0] == 1
    logger.on_train_start(6)
    logger.on_train_end(6)  # it was resumed at its end
    assert gate()[0] == 0
