"""A trained SentencePiece model, or a bare tokenizer.json, serves every step to an export."""

import io
import json
import shutil
import sys

import pytest
import transformers

from megatron_lite import cli
from tests.data.sft.chats import assistant, conversations, user, write_rows
from tests.recipes.sft_jobs import answer, exported
from tests.support import launch, words

pytestmark = pytest.mark.slow

MODEL = """
    --num-layers 1 --hidden-size 32 --num-attention-heads 2 --swiglu --normalization RMSNorm
    --position-embedding-type rope --disable-bias-linear --max-position-embeddings 64
    --hidden-dropout 0 --attention-dropout 0
"""
RUN = "--seq-length 64 --micro-batch-size 2 --lr 1e-2 --log-interval 1 --eval-iters 0"


def trained(folder, corpus, chat_model):
    flags = ("--input", corpus, "--output-prefix", folder / "t", "--vocab-size 340 --chat-tokens")
    assert cli.main(words("train-tokenizer", *flags)) == 0
    return ("--tokenizer-model", folder / "t.model"), "</s>"


def bare(folder, corpus, chat_model):
    folder.mkdir()
    shutil.copy(chat_model / "tokenizer.json", folder)
    return ("--tokenizer-model", folder / "tokenizer.json", "--eos-token <|im_end|>"), "<|im_end|>"


def typing_hello(argv):
    sys.stdin = io.TextIOWrapper(io.BytesIO(b"hello\n"))
    return cli.main(argv[: argv.index("--data-cache-path")])


@pytest.mark.parametrize("make", [trained, bare])
def test_from_text_to_a_chat_and_an_export(make, chat_model, tmp_path):
    rows = [{"text": json.dumps(row, indent=1)} for row in conversations(30)]
    corpus = write_rows(tmp_path / "corpus.jsonl", rows)
    tokenizer, eos = make(tmp_path / "tokenizer", corpus, chat_model)
    flags = ("--input", corpus, "--output-prefix", tmp_path / "c", "--append-eod --workers 1")
    assert cli.main(words("preprocess", *flags, *tokenizer)) == 0

    base, tuned = tmp_path / "base", tmp_path / "tuned"
    run = (MODEL, RUN, *tokenizer, "--train-iters 4 --data-path", tmp_path / "c_text_document")
    saving = ("--save", base, "--load", base, "--save-interval 4")
    parts = [launch(*run, *saving, f"--exit-interval {stop}") for stop in (2, 9)]
    assert parts[0].losses + parts[1].losses == launch(*run).losses

    shutil.rmtree(tmp_path / "tokenizer")  # the checkpoint has all that is needed
    chat = [user("hello"), assistant("yes\n  cat")]
    chats = write_rows(tmp_path / "chats.jsonl", [{"messages": chat}])
    flags = ("--pretrained-checkpoint", base, "--data-path", chats, "--save", tuned)
    launch(RUN, "--train-iters 60", *flags, command="sft")
    reply = launch("--load", tuned, "--chat --temperature 0", command="generate", main=typing_hello)
    assert [record["text"] for record in reply.events("generation")] == ["yes\n  cat"]

    folder = exported(tuned)
    assert transformers.AutoTokenizer.from_pretrained(folder).eos_token == eos
    assert answer(folder, chat[:1]) == "yes\n  cat<|im_end|>"
