import subprocess
import sys

import pytest

from megatron_lite.arguments.parse import parse
from megatron_lite.config import PretrainConfig
from megatron_lite.errors import UserError
from tests.support import ROOT, words

SHAPE = """
    --num-layers 4 --hidden-size 96 --num-attention-heads 12 --seq-length 24
    --max-position-embeddings 24 --micro-batch-size 2
"""
TOKENIZER = "--tokenizer-type NullTokenizer --vocab-size 100"
PRETRAIN = f"{SHAPE} {TOKENIZER} --lr 1e-3 --train-iters 10 --data-path text --split 98,2"
SFT = f"{SHAPE} --tokenizer-model some/tokenizer --lr 1e-3 --data-path chats.jsonl"


def parsed(*flags, ranks=1, recipe=PretrainConfig):
    return parse(words(*flags), recipe=recipe, world_size=ranks)


def refusal(*flags, **options):
    with pytest.raises(UserError) as caught:
        parsed(*flags, **options)
    return str(caught.value)


def run_listing_imports(script, *flags):
    """Run a root script as a user does. Returns the process and the packages that it imported."""
    command = [sys.executable, "-X", "importtime", str(ROOT / script), *words(*flags)]
    process = subprocess.run(command, capture_output=True, text=True, check=False, cwd=ROOT)
    lines = [line for line in process.stderr.splitlines() if line.startswith("import time:")]
    return process, {line.split("|")[-1].strip().split(".")[0] for line in lines}
