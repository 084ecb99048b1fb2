"""A checkpoint with DPO's reference scores. Never make it anew.

It was made in an empty folder by `python -m tests.checkpoint.test_version_2_dpo`, which also prints
the losses of the unbroken run.
"""

import json
import shutil
from pathlib import Path

import pytest

from megatron_lite import cli
from tests.checkpoint.samples import CHATS, make, write_inputs
from tests.data.sft.chats import write_rows
from tests.support import launch, words

SAMPLE = Path(__file__).parent / "version_2_dpo"
PLAN = """
    --data-path pairs.jsonl --global-batch-size 2 --train-iters 8 --lr 0.02 --dpo-beta 0.5
    --log-interval 1 --metrics-file dpo.jsonl --data-cache-path cache
"""
LOSSES = [0.3302420, 0.3272045, 0.1902757, 0.0916754, 0.1892341]


def write_pairs():
    write_inputs()
    rows = [{"prompt": asked, "chosen": reply, "rejected": "no"} for asked, reply in CHATS["sums"]]
    write_rows(Path("pairs.jsonl"), rows)


def test_it_resumes_with_its_stored_scores(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_pairs()
    job = launch(PLAN, "--use-checkpoint-args --load", SAMPLE, command="dpo")
    assert "the checkpoint has the reference scores, of 5 pairs" in job.output
    assert job.losses == pytest.approx(LOSSES, rel=1e-4)


def test_it_can_be_exported_and_has_a_version_that_older_releases_refuse(tmp_path):
    assert cli.main(words("convert --load", SAMPLE, "--save", tmp_path)) == 0
    manifest = json.loads((SAMPLE / "iter_0000003" / "checkpoint.json").read_text())
    assert manifest["format_version"] == 2


if __name__ == "__main__":
    write_pairs()
    shutil.copytree(SAMPLE.with_name("version_1_sft"), "version_1_sft")
    make(SAMPLE.name, PLAN, "--pretrained-checkpoint version_1_sft", command="dpo")
