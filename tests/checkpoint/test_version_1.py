"""Checkpoints of format version 1, which every later version must open. Never make them anew.

They were made in an empty folder by `python -m tests.checkpoint.test_version_1`, which also prints
the losses of the unbroken runs.
"""

import json
from pathlib import Path

import pytest

from megatron_lite import cli
from tests.checkpoint.samples import MODEL, PLAN, make, write_inputs
from tests.checkpoint.support import copied
from tests.support import launch

CHECKPOINT = Path(__file__).parent / "version_1"
LOSSES = [5.1311166, 4.7600182, 4.6853120, 4.4888413, 4.3124660]

SFT_CHECKPOINT = Path(__file__).parent / "version_1_sft"
SFT_LOSSES = [5.0433346, 4.1116663, 4.1236322, 3.8112674, 3.6095733]
SFT_PLAN = """
    --pretrained-checkpoint version_1 --add-special-tokens <|end|> --chat-template chat.jinja
    --data-path 2 sums.jsonl 1 words.jsonl --valid-data-path words.jsonl --eval-interval 1
    --seq-length 48 --max-position-embeddings 48 --micro-batch-size 1 --global-batch-size 2
    --train-iters 8 --lr 0.05 --lr-warmup-fraction 0.25 --log-interval 1
    --metrics-file sft.jsonl --data-cache-path cache
"""


@pytest.mark.parametrize("model", [MODEL, "--use-checkpoint-args"], ids=["flags", "stored"])
def test_it_resumes_with_the_losses_of_the_run_that_saved_it(tmp_path, monkeypatch, model):
    monkeypatch.chdir(tmp_path)
    write_inputs()
    assert launch(model, PLAN, "--load", CHECKPOINT).losses == pytest.approx(LOSSES, rel=1e-5)


def test_the_fine_tune_resumes_with_the_losses_of_the_run_that_saved_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_inputs()
    job = launch(SFT_PLAN, "--save", copied(SFT_CHECKPOINT, tmp_path), command="sft")
    assert job.losses == pytest.approx(SFT_LOSSES, rel=1e-5)


def test_it_can_be_exported(tmp_path):
    assert cli.main(["convert", "--load", str(CHECKPOINT), "--save", str(tmp_path)]) == 0
    assert json.loads((tmp_path / "config.json").read_text())["vocab_size"] == 258


if __name__ == "__main__":
    write_inputs()
    layout = "--tensor-model-parallel-size 2 --use-distributed-optimizer"
    make("version_1", MODEL, PLAN, layout, ranks=4)
    make("version_1_sft", SFT_PLAN, command="sft")
