"""A checkpoint whose moments are stored in bf16. Never make it anew.

It was made in an empty folder by `python -m tests.checkpoint.test_bf16_moments`, which also prints
the losses of the unbroken run. Each box names its type, so it needs no new format version: release
0.1.0 widens the moments as it loads them.
"""

from pathlib import Path

import pytest

from tests.checkpoint.samples import MODEL, PLAN, make, write_inputs
from tests.support import launch

CHECKPOINT = Path(__file__).parent / "version_1_bf16_moments"
MOMENTS = "--use-precision-aware-optimizer --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16"
LOSSES = [5.1311524, 4.7599774, 4.6851493, 4.4887779, 4.3125080]


@pytest.mark.parametrize(
    ("flags", "tolerance"), [(MOMENTS, 1e-5), ("", 1e-3)], ids=["bf16", "fp32"]
)
def test_it_resumes_with_the_losses_of_its_run(tmp_path, monkeypatch, flags, tolerance):
    monkeypatch.chdir(tmp_path)
    write_inputs()
    losses = launch(MODEL, PLAN, flags, "--load", CHECKPOINT).losses
    assert losses[:2] == pytest.approx(LOSSES[:2], rel=1e-6)  # before a new moment is read back
    assert losses == pytest.approx(LOSSES, rel=tolerance)


if __name__ == "__main__":
    write_inputs()
    make(CHECKPOINT.name, MODEL, PLAN, MOMENTS, "--use-distributed-optimizer", ranks=2)
