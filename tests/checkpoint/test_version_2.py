"""A checkpoint of format version 2, with frozen tensors. Never make it anew.

It was made in an empty folder by `python -m tests.checkpoint.test_version_2`, which also prints the
losses of the unbroken run.
"""

import json
from pathlib import Path

import pytest

from megatron_lite import cli
from tests.checkpoint.samples import MODEL, PLAN, make, write_inputs
from tests.checkpoint.support import iteration, train
from tests.support import launch

CHECKPOINT = Path(__file__).parent / "version_2_frozen"
LOSSES = [5.5160624, 5.5080596, 5.5279378, 5.5189430, 5.5079016]
FREEZE = "--freeze embedding.* *.k.*"


def test_it_resumes_with_the_losses_of_the_run_that_saved_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_inputs()
    job = launch(MODEL, PLAN, FREEZE, "--load", CHECKPOINT)
    assert job.losses == pytest.approx(LOSSES, rel=1e-5)


def test_it_can_be_exported(tmp_path):
    assert cli.main(["convert", "--load", str(CHECKPOINT), "--save", str(tmp_path)]) == 0
    assert json.loads((tmp_path / "config.json").read_text())["vocab_size"] == 258


@pytest.mark.parametrize(("flags", "version"), [("", 1), (FREEZE, 2)])
def test_only_what_older_releases_would_misread_gets_the_new_version(tmp_path, flags, version):
    train(tmp_path, flags, "--train-iters 1")
    manifest = json.loads((iteration(tmp_path, 1) / "checkpoint.json").read_text())
    assert manifest["format_version"] == version


if __name__ == "__main__":
    write_inputs()
    make(CHECKPOINT.name, MODEL, PLAN, FREEZE, "--use-distributed-optimizer", ranks=2)
