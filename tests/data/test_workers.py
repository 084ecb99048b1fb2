"""Work on other processes comes back in order, and a worker's death is an error."""

import os
import subprocess
import sys

import pytest

from megatron_lite.data.workers import parallel_map
from megatron_lite.errors import Error
from tests.support import ROOT


def test_large_items_come_back_in_order_and_are_read_only_as_needed():
    items = iter([bytes([letter]) * 2**20 for letter in b"abcdefghijklmnop"])
    results = parallel_map(bytes.upper, items, workers=2)
    assert next(results) == b"A" * 2**20
    assert items.__length_hint__() >= 8
    assert bytes(result[0] for result in results) == b"BCDEFGHIJKLMNOP"


def test_a_dead_worker_is_an_error():
    with pytest.raises(Error, match="worker died"):
        list(parallel_map(os._exit, [1], workers=1))


def test_the_callers_script_is_not_run_again(tmp_path):
    (tmp_path / "script.py").write_text(
        "from megatron_lite.data.workers import parallel_map\n"
        "print(list(parallel_map(abs, [-1, -2], 2)))"
    )
    environ = os.environ | {"PYTHONPATH": str(ROOT)}
    assert (
        subprocess.check_output([sys.executable, tmp_path / "script.py"], env=environ)
        == b"[1, 2]\n"
    )
