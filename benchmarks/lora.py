"""LoRA on SmolLM2-135M, in real tokens a second, beside PEFT.

    python -m benchmarks.lora CHATS.jsonl    every contender gets the same 8 chats a step

Both sides put adapters of rank 16 on every linear layer but the output, and train in fp32.
The padded peer needs over 12 GiB.
"""

import argparse
import shlex
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.finetuning import (
    BATCH,
    SEQ_LENGTH,
    TOKENIZER,
    compare,
    plain_peers,
    steps_of,
    with_longest_warm_up,
)
from benchmarks.harness import hardware

MODEL, RANK = "HuggingFaceTB/SmolLM2-135M", 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chats", type=Path, help="a file of conversations")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--batch", type=int, default=BATCH, help="chats in a step")
    parser.add_argument("--model", default=MODEL, help="a Hugging Face name or folder")
    arguments = parser.parse_args()
    print(hardware(), end="\n\n")
    with tempfile.TemporaryDirectory() as cache:
        flags = shlex.split(
            f"""--lora-rank {RANK} --tokenizer-model {TOKENIZER} --seq-length {SEQ_LENGTH} --lr 1e-4
            --micro-batch-size 1 --global-batch-size {arguments.batch} --train-iters 10000"""
        )
        flags += ["--pretrained-checkpoint", arguments.model, "--data-cache-path", cache]
        flags += ["--data-path", str(arguments.chats.resolve())]
        steps = steps_of(flags, arguments.rounds)
        build = partial(_peft_model, arguments.model)
        compare(flags, steps, plain_peers("PEFT", build, with_longest_warm_up(steps)))


def _peft_model(name: str) -> Any:
    import peft
    import torch
    from transformers import AutoModelForCausalLM, logging

    logging.disable_progress_bar()
    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    settings = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear")
    return peft.get_peft_model(base, settings)


if __name__ == "__main__":
    main()
