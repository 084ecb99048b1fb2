"""The jobs and inputs that the committed sample checkpoints were made with."""

import base64
import json
import shutil
from pathlib import Path

import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

from megatron_lite.formats.manifest import MANIFEST
from tests.checkpoint.support import write_manifest
from tests.data.sft.chats import assistant, user
from tests.data.support import write_documents
from tests.support import launch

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
    tokens = [base64.b64encode(t).decode() for t in (*(bytes([n]) for n in range(256)), b"in")]
    ranked = [{"rank": rank, "token_bytes": token} for rank, token in enumerate(tokens)]
    Path("tiktoken.json").write_text(json.dumps(ranked))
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
    _record_as_made_in("/runs", Path(folder, "iter_0000003"))


def _record_as_made_in(place, folder):
    """A manifest holds absolute paths, and a sample should not name its maker's folders."""
    manifest = json.loads((folder / MANIFEST).read_text().replace(f'"{Path.cwd()}/', f'"{place}/'))
    del manifest["sha256"]
    write_manifest(folder, manifest)
