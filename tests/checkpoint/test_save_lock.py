"""The lock on --save, where `flock` does not reach the other job's node."""

import errno
import fcntl
import os
import time

import pytest

from megatron_lite.checkpoint import save_lock
from megatron_lite.checkpoint.save_lock import LEASE, SaveLock
from megatron_lite.errors import InUseError
from megatron_lite.supervision.processes import process_identity

OTHER_NODE = "process 7 on gpu07\n7 1 pid:[1] another-boot\nid\n"


def no_locks(*_):
    raise OSError(errno.ENOLCK, "No locks available")


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(save_lock, "RENEW_SECONDS", 0.01)


@pytest.mark.parametrize("flock", [lambda *_: None, no_locks])
def test_a_running_job_is_noticed_by_its_lease(tmp_path, monkeypatch, flock):
    monkeypatch.setattr(fcntl, "flock", flock)
    first, second = SaveLock(tmp_path, print), SaveLock(tmp_path, print)
    first.acquire()
    with pytest.raises(InUseError, match=rf"still running \(process {os.getpid()} on "):
        second.acquire()
    second.release()
    first.confirm()
    assert (tmp_path / LEASE).exists()

    first.release()
    second.acquire()
    second.release()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("text", [OTHER_NODE, "", "process 7 on gpu07\n7"])
@pytest.mark.parametrize("age", [0, 10**6, -(10**6)])  # the other node's clock may be ahead
def test_a_killed_jobs_lease_expires(tmp_path, monkeypatch, text, age):
    monkeypatch.setattr(save_lock, "EXPIRY_SECONDS", 0.1)
    (tmp_path / LEASE).write_text(text)
    os.utime(tmp_path / LEASE, (time.time() - age,) * 2)
    said = []
    lock = SaveLock(tmp_path, said.append)
    lock.acquire()
    assert len(said) == 1 and "waiting up to" in said[0]
    assert f"process {os.getpid()} on " in (tmp_path / LEASE).read_text()
    lock.release()


@pytest.mark.skipif(not process_identity(os.getpid()), reason="needs /proc")
def test_a_job_killed_on_this_node_causes_no_wait(tmp_path):
    this_node = process_identity(os.getpid()).split(maxsplit=1)[1]
    (tmp_path / LEASE).write_text(f"process on this node\n99999999 {this_node}\nid\n")
    lock = SaveLock(tmp_path, pytest.fail)
    lock.acquire()
    lock.release()


def test_a_job_that_has_lost_its_lease_saves_nothing_and_leaves_the_new_one(tmp_path):
    lock = SaveLock(tmp_path, print)
    lock.acquire()
    (tmp_path / LEASE).unlink()
    (tmp_path / LEASE).write_text(OTHER_NODE)
    with pytest.raises(InUseError, match="taken over by process 7 on gpu07"):
        lock.confirm()
    lock.release()
    assert (tmp_path / LEASE).read_text() == OTHER_NODE
