"""A duplicate of a running job leaves that job's --exit-status-file alone."""

import os
from contextlib import closing

import pytest

import megatron_lite
from megatron_lite.errors import DataError, InUseError
from megatron_lite.parallel.barrier import StoreBarrier
from megatron_lite.supervision.status_file import StatusFile
from tests.support import TINY_JOB, words


def opened(path):
    status = StatusFile(str(path), StoreBarrier())
    status.open()
    return closing(status)


@pytest.mark.parametrize("flags", ["", "--data-path missing"], ids=["same", "failing sooner"])
def test_a_refused_duplicate_does_not_touch_the_file(tmp_path, flags):
    path, seen = tmp_path / "end", []
    argv = words(TINY_JOB, "--train-iters 1 --save-interval 1 --save", tmp_path / "saves")
    argv += words("--exit-status-file", path, "--data-cache-path", tmp_path)

    class StartsADuplicate:
        def on_train_start(self, step):
            written = path.stat().st_mtime_ns
            with pytest.raises(megatron_lite.Error):
                megatron_lite.pretrain(argv + words(flags))
            seen.extend([path.read_text(), path.stat().st_mtime_ns == written])

    megatron_lite.pretrain(argv, hooks=[StartsADuplicate()])
    assert seen == ["running\n", True]
    assert path.read_text() == "finished\n"


@pytest.mark.parametrize(
    ("before", "error", "after"),
    [
        ("running\n", InUseError(), "running\n"),  # that job runs on a node that locks do not reach
        ("running\n", DataError(), "failed\n"),  # that job was killed
        ("stopped\n", InUseError(), "failed\n"),
        (None, InUseError(), "failed\n"),
    ],
)
def test_a_failure_where_no_job_holds_the_lock(tmp_path, before, error, after):
    if before:
        (tmp_path / "end").write_text(before)
    with opened(tmp_path / "end") as status:
        assert (tmp_path / "end").read_text() == "running\n"
        status.write_failure(error)
    assert (tmp_path / "end").read_text() == after


def test_two_jobs_that_both_train_are_told_that_they_share_it(tmp_path, capsys):
    with opened(tmp_path / "end"), opened(tmp_path / "end") as second:
        second.claim()
    assert "another running job writes --exit-status-file" in capsys.readouterr().err


def test_it_may_be_a_device(capsys):
    with opened(os.devnull), opened(os.devnull) as second:
        second.claim()
    assert capsys.readouterr().err == ""
