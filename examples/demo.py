"""From raw text to a chat with a model of your own, on a laptop, with nothing to download.

This trains a tokenizer on Python's help topics, pretrains a small GPT on them with two ranks,
fine-tunes it to answer questions, and asks it some. docs/tutorial.md explains each step.

    python examples/demo.py --output demo-output
"""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

EXAMPLES = Path(__file__).resolve().parent
ROOT = EXAMPLES.parent

TEXT = "--input corpus.txt --text-documents paragraph"
TORCHRUN = """
    -m torch.distributed.run --nproc-per-node 2
    --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1
"""
FINE_TUNE = """
    --pretrained-checkpoint pretrained --data-path chats.jsonl --seq-length 128
    --micro-batch-size 8 --global-batch-size 16 --train-iters 200 --lr 2e-3 --lr-decay-style cosine
    --log-interval 100 --eval-interval 100
"""
QUESTIONS = ("What does str.upper do?", "Explain list.append.", "What is set.union for?")

# The parts of a training log that are shown. The whole of it is in the log file.
_PROGRESS = re.compile(r"iteration +(\d+)/ *(\d+) \|.* lm loss: (\S+)")
_VALIDATION = re.compile(r"validation loss at iteration (\d+) \| lm loss value: (\S+)")
_RESULT = re.compile(r"wrote |model: |finished in ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=Path, default=Path("demo-output"), metavar="DIR")
    folder = parser.parse_args().output
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "demo.log").unlink(missing_ok=True)
    shutil.copy(EXAMPLES / "tiny_gpt.yaml", folder)

    print(f"Every command and all its output go to {folder / 'demo.log'}.")
    step(folder, "Write some text and chats", "examples/sample_data.py", ".")
    flags = f"{TEXT} --vocab-size 1024 --chat-tokens --output-prefix tokenizer"
    step(folder, "Train a tokenizer", "tools/train_tokenizer.py", flags)
    flags = f"{TEXT} --tokenizer-model tokenizer.model --append-eod --output-prefix corpus"
    step(folder, "Tokenize the text", "tools/preprocess_data.py", flags)
    flags = "--config tiny_gpt.yaml"
    train(folder, "pretrained", "Pretrain on two ranks", "pretrain_gpt.py", flags, TORCHRUN)
    train(folder, "fine-tuned", "Fine-tune on the chats", "finetune_sft.py", FINE_TUNE)
    ask(folder)


def step(folder: Path, title: str, script: str, flags: str, launcher: str = "") -> None:
    print(f"\n{title} ({script})", flush=True)
    for line in run(folder, script, flags, launcher):
        if found := _PROGRESS.search(line):
            print(f"  iteration {found[1]:>3}/{found[2]}: training loss {float(found[3]):.2f}")
        elif found := _VALIDATION.search(line):
            print(f"  validation loss at iteration {found[1]}: {float(found[2]):.2f}")
        elif _RESULT.match(line):
            print(f"  {re.split('[;|]', line)[0].strip()}")
        sys.stdout.flush()


def train(folder: Path, name: str, title: str, script: str, flags: str, launcher: str = "") -> None:
    metrics = folder / f"{name}.jsonl"
    shutil.rmtree(folder / name, ignore_errors=True)  # of an earlier demo
    metrics.unlink(missing_ok=True)
    flags += f" --eval-at-start --save {name} --metrics-file {metrics.name}"
    step(folder, title, script, flags, launcher)
    losses = [record["loss"] for record in read_records(metrics) if record["event"] == "eval"]
    if losses[-1] >= losses[0]:
        sys.exit("the validation loss did not fall")


def ask(folder: Path) -> None:
    rows = ({"messages": [{"role": "user", "content": question}]} for question in QUESTIONS)
    (folder / "questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (answers := folder / "answers.jsonl").unlink(missing_ok=True)
    flags = "--load fine-tuned --prompts-file questions.jsonl --temperature 0 --max-new-tokens 40"
    step(folder, "Ask the model", "tools/generate.py", f"{flags} --metrics-file {answers.name}")
    texts = [record["text"] for record in read_records(answers) if record["event"] == "generation"]
    for question, text in zip(QUESTIONS, texts, strict=True):
        print(f"  > {question}\n  {text}")


def run(folder: Path, script: str, flags: str, launcher: str) -> Iterator[str]:
    """Yield a command's lines as they come, and log them. If it fails, show them all and exit."""
    command = [sys.executable, *launcher.split(), str(ROOT / script), *flags.split()]
    # On the CPU even where there is a GPU, which two ranks could not share.
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environ = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": loopback}
    lines = [f"$ {shlex.join(command)}\n"]
    with subprocess.Popen(
        command, cwd=folder, env=environ, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        for line in process.stdout or ():
            lines.append(line.decode(errors="replace"))
            yield lines[-1]
    with (folder / "demo.log").open("a", encoding="utf-8") as log:
        log.writelines([*lines, "\n"])
    if process.returncode:
        sys.stderr.writelines(lines)
        sys.exit(process.returncode)


def read_records(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


if __name__ == "__main__":
    main()
