"""Checkpoints of format version 1, which every later version must open. Never make them anew.

They were made in an empty folder by `python -m tests.checkpoint.test_version_1`, which also prints
the losses of the unbroken runs.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from tokenizers.pre_tokenizers import ByteLevel

from megatron_lite import cli
from tests.checkpoint.support import copied
from tests.data.sft.chats import assistant, user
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

SFT_CHECKPOINT = Path(__file__).parent / "version_1_sft"
SFT_LOSSES = [5.0433346, 4.1116663, 4.1236322, 3.8112674, 3.6095733]
SFT_PLAN = """
    --pretrained-checkpoint version_1 --add-special-tokens <|end|> --chat-template chat.jinja
    --data-path 2 sums.jsonl 1 words.jsonl --valid-data-path words.jsonl --eval-interval 1
    --seq-length 48 --max-position-embeddings 48 --micro-batch-size 1 --global-batch-size 2
    --train-iters 8 --lr 0.05 --lr-warmup-fraction 0.25 --log-interval 1
    --metrics-file sft.jsonl --data-cache-path cache
"""
CHATS = {
    "sums": [("1+1", "2"), ("2+5", "7"), ("9+8", "17"), ("50+51", "101"), ("0+0", "nil")],
    "words": [("up", "down"), ("in", "out"), ("left", "right")],
}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def write_inputs():
    vocabulary = [*sorted(ByteLevel.alphabet()), "in", "<|endoftext|>"]
    Path("vocab.json").write_text(json.dumps({token: n for n, token in enumerate(vocabulary)}))
    Path("merges.txt").write_text("i n\n")
    for name, stride in (("first", 3), ("second", 7)):
        write_documents(name, (np.arange(90) * stride % 41).reshape(9, 1, 10).tolist())
    Path("chat.jinja").write_text(TEMPLATE)
    for name, pairs in CHATS.items():
        rows = [{"messages": [user(asked), assistant(reply)]} for asked, reply in pairs]
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def make(folder, *flags, **options):
    print(launch(*flags, "--save-interval 3 --save", folder, **options).losses[3:])
    for later in (6, 8):
        shutil.rmtree(f"{folder}/iter_{later:07d}")
    Path(folder, "latest_checkpointed_iteration.txt").write_text("3")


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
