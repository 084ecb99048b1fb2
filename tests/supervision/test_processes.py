"""Telling whether another process has exited."""

import os
import subprocess
import sys

import pytest

from megatron_lite.supervision.processes import has_exited, process_identity


@pytest.mark.skipif(sys.platform != "linux", reason="processes are found in /proc")
def test_only_an_ended_process_of_this_host_is_known_to_be_gone():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        ended = process_identity(child.pid)
    elsewhere = f"{ended.rpartition(' ')[0]} another-boot"
    processes = (ended, elsewhere, process_identity(os.getpid()), "")
    assert [has_exited(process) for process in processes] == [True, False, False, False]
