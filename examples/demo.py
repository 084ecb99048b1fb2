"""From raw text to a fine-tuned model on a laptop, with nothing to download.

The text is Python's own help topics. This trains a tokenizer on it, preprocesses it, pretrains a
small GPT on two ranks, and fine-tunes that to finish sentences. Each command is printed as it runs.

    python examples/demo.py --output demo-output
"""

import argparse
import json
import os
import random
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from pydoc_data.topics import topics

import sentencepiece

ROOT = Path(__file__).resolve().parents[1]

TOKENIZER = "--tokenizer-type GPTSentencePieceTokenizer --tokenizer-model tokenizer.model"
PREPROCESS = f"--input topics.jsonl --output-prefix topics --append-eod --workers 2 {TOKENIZER}"
TORCHRUN = (
    "--nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
)
PRETRAIN = f"""
    --num-layers 2 --hidden-size 128 --num-attention-heads 4 --ffn-hidden-size 352 --swiglu
    --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
    --hidden-dropout 0 --attention-dropout 0 --seq-length 128 --max-position-embeddings 128
    --micro-batch-size 4 --global-batch-size 8 --train-iters 300
    --lr 3e-3 --min-lr 3e-4 --lr-decay-style cosine --lr-warmup-iters 20 --weight-decay 0.1
    --data-path topics_text_document --split 90,10,0 {TOKENIZER}
    --log-interval 50 --eval-interval 100 --eval-at-start --full-validation
    --save pretrained --save-interval 300 --metrics-file pretrained.jsonl
"""
FINE_TUNE = """
    --pretrained-checkpoint pretrained --data-path chats.jsonl --seq-length 128
    --micro-batch-size 8 --global-batch-size 16 --train-iters 40 --lr 5e-4
    --log-interval 10 --eval-interval 20 --eval-at-start
    --save fine-tuned --save-interval 40 --metrics-file fine-tuned.jsonl
"""
STAGES = ("pretrained", "fine-tuned")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=Path, default=Path("demo-output"), metavar="DIR")
    folder = parser.parse_args().output
    folder.mkdir(parents=True, exist_ok=True)
    for stage in STAGES:  # of an earlier demo
        shutil.rmtree(folder / stage, ignore_errors=True)
        (folder / f"{stage}.jsonl").unlink(missing_ok=True)

    texts = paragraphs()
    write_lines(folder / "topics.jsonl", ({"text": text} for text in texts))
    write_lines(folder / "chats.jsonl", conversations(texts))
    train_tokenizer(texts, folder / "tokenizer.model")
    print(f"wrote {len(texts)} paragraphs, chats made of them, and a tokenizer to {folder}")

    run(folder, [ROOT / "tools/preprocess_data.py"], PREPROCESS)
    run(
        folder,
        ["-m", "torch.distributed.run", *TORCHRUN.split(), ROOT / "pretrain_gpt.py"],
        PRETRAIN,
    )
    run(folder, [ROOT / "finetune_sft.py"], FINE_TUNE)

    print()
    for stage in STAGES:
        report(folder, stage)


def paragraphs() -> list[str]:
    """Each only once, since topics overlap and the validation set must not be seen in training."""
    found = {" ".join(p.split()) for topic in topics.values() for p in topic.split("\n\n")}
    texts = sorted(text for text in found if len(text) > 60 and text[0].isalpha())
    random.Random(0).shuffle(texts)
    return texts


def conversations(texts: Sequence[str]) -> Iterable[object]:
    for text in texts:
        words = re.split(r"(?<=\.) ", text)[0].split()
        if 8 <= len(words) <= 24:
            start, end = " ".join(words[: len(words) // 2]), " ".join(words[len(words) // 2 :])
            question = {"role": "user", "content": f"Finish the sentence: {start}"}
            yield {"messages": [question, {"role": "assistant", "content": end}]}


def write_lines(path: Path, rows: Iterable[object]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def train_tokenizer(texts: Sequence[str], path: Path) -> None:
    with path.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts),
            model_writer=file,
            model_type="bpe",
            vocab_size=1024,
            byte_fallback=True,
            normalization_rule_name="identity",  # keeps the line breaks of a chat
            minloglevel=2,
        )


def run(folder: Path, program: Sequence[str | Path], flags: str) -> None:
    words = [*map(str, program), *flags.split()]
    print(f"\n$ python {shlex.join(words)}", flush=True)
    # On the CPU even where there is a GPU, which two ranks could not share.
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environ = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": loopback}
    if status := subprocess.run([sys.executable, *words], cwd=folder, env=environ).returncode:
        sys.exit(status)


def report(folder: Path, stage: str) -> None:
    records = [json.loads(line) for line in (folder / f"{stage}.jsonl").read_text().splitlines()]
    train, valid = (
        [r["loss"] for r in records if r["event"] == kind] for kind in ("train", "eval")
    )
    print(
        f"{folder / stage}: training loss {train[0]:.2f} -> {train[-1]:.2f}, "
        f"validation loss {valid[0]:.2f} -> {valid[-1]:.2f}"
    )
    if train[-1] >= train[0] or valid[-1] >= valid[0]:
        sys.exit("the loss did not fall")


if __name__ == "__main__":
    main()
