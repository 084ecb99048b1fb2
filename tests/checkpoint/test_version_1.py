"""A checkpoint of format version 1, which every later version must open. Never make it anew.

It was made in an empty folder by `python -m tests.checkpoint.test_version_1`, which also prints the
losses of the unbroken run.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from tokenizers.pre_tokenizers import ByteLevel

from megatron_lite import cli
from tests.data.support import write_documents
from tests.support import launch

CHECKPOINT = Path(__file__).parent / "version_1"
LOSSES = [5.1311166, 4.7600182, 4.6853120, 4.4888413, 4.3124660]
PLAN = """
    --data-path 2 first 1 second --split 100,0,0 --eval-iters 0 --log-interval 1
    --micro-batch-size 1 --global-batch-size 4 --train-iters 8 --lr 0.05 --lr-warmup-iters 2
    --metrics-file metrics.jsonl --data-cache-path cache
"""
MODEL = """
    --num-layers 1 --hidden-size 8 --num-attention-heads 2 --ffn-hidden-size 12 --swiglu
    --normalization RMSNorm --position-embedding-type rope
    --seq-length 8 --max-position-embeddings 8
    --hidden-dropout 0 --attention-dropout 0 --vocab-file vocab.json --merge-file merges.txt
"""


def write_inputs():
    vocabulary = [*sorted(ByteLevel.alphabet()), "in", "<|endoftext|>"]
    Path("vocab.json").write_text(json.dumps({token: n for n, token in enumerate(vocabulary)}))
    Path("merges.txt").write_text("i n\n")
    for name, stride in (("first", 3), ("second", 7)):
        write_documents(name, (np.arange(90) * stride % 41).reshape(9, 1, 10).tolist())


def make():
    write_inputs()
    layout = "--tensor-model-parallel-size 2 --use-distributed-optimizer"
    print(launch(MODEL, PLAN, layout, "--save version_1 --save-interval 3", ranks=4).losses[3:])
    for later in (6, 8):
        shutil.rmtree(f"version_1/iter_{later:07d}")
    Path("version_1/latest_checkpointed_iteration.txt").write_text("3")


@pytest.mark.parametrize("model", [MODEL, "--use-checkpoint-args"], ids=["flags", "stored"])
def test_it_resumes_with_the_losses_of_the_run_that_saved_it(tmp_path, monkeypatch, model):
    monkeypatch.chdir(tmp_path)
    write_inputs()
    assert launch(model, PLAN, "--load", CHECKPOINT).losses == pytest.approx(LOSSES, rel=1e-5)


def test_it_can_be_exported(tmp_path):
    assert cli.main(["convert", "--load", str(CHECKPOINT), "--save", str(tmp_path)]) == 0
    assert json.loads((tmp_path / "config.json").read_text())["vocab_size"] == 258


if __name__ == "__main__":
    make()
