"""A checkpoint with a user's block, loss and optimizer. Never make it anew.

It was made in an empty folder by `python -m tests.checkpoint.test_version_2_extensions`, which also
prints the losses of the unbroken run.
"""

import json
from pathlib import Path

import pytest

from tests.checkpoint.samples import MODEL, PLAN, make, write_inputs
from tests.support import ROOT, launch

SAMPLE = Path(__file__).parent / "version_2_extensions"
CODE = (
    *("--spec", ROOT / "examples" / "auxiliary_loss.py:spec"),
    *("--loss", ROOT / "examples" / "own_loss.py:SmoothedLoss"),
    "--optimizer torch.optim:Adafactor",
)
LOSSES = [3.1229743, 3.1104304, 3.1210511, 3.1135955, 3.1095372]


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_inputs()


@pytest.mark.slow
def test_it_resumes_with_the_users_code():
    job = launch(PLAN, *CODE, "--use-checkpoint-args --load", SAMPLE)
    assert job.losses == pytest.approx(LOSSES, rel=1e-4)


@pytest.mark.slow
def test_it_names_that_code_and_never_imports_it():
    Path("auxiliary_loss.py").write_text("open('imported', 'w').close()")
    job = launch(PLAN, "--use-checkpoint-args --load", SAMPLE, check=False)
    assert job.exit_codes == [2] and "trained with --spec auxiliary_loss:spec" in job.output
    assert not Path("imported").exists()


def test_it_has_a_version_that_older_releases_refuse():
    manifest = json.loads((SAMPLE / "iter_0000003" / "checkpoint.json").read_text())
    assert manifest["format_version"] == 2


if __name__ == "__main__":
    write_inputs()
    make(SAMPLE.name, PLAN, MODEL, *CODE)
