"""LoRA on SmolLM2-135M, in real tokens a second, beside PEFT.

    python -m benchmarks.lora CHATS.jsonl    every contender gets the same 8 chats a step

Both sides put adapters of rank 16 on every linear layer but the output, and train in fp32.
Each peer has a run of its own against ours, since the padded one alone needs over 12 GiB.
"""

import argparse
import shlex
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import Contender, Turn, hardware, interleave, print_table
from benchmarks.sft import (
    BATCH,
    SEQ_LENGTH,
    TOKENIZER,
    WARMUP,
    Step,
    count_padded_tokens,
    count_tokens,
    longest_chat,
    steps_of,
    train_ours,
)
from megatron_lite.data.batch import NO_TARGET

MODEL, RANK = "HuggingFaceTB/SmolLM2-135M", 16

Batching = Callable[[Step], Iterator[dict[str, Any]]]
"""Turns a step's chats into the arguments of each forward pass."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chats", type=Path, help="a file of conversations")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--batch", type=int, default=BATCH, help="chats in a step")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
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
        steps = steps_of(flags, WARMUP + arguments.rounds + 1)
        ours = Contender("megatron_lite", partial(train_ours, flags, steps), tuned_allocator=True)
        # A heap that grows takes page faults, which are slow in a virtual machine. So the peers,
        # whose memory follows the longest chat, warm up on the step that has it.
        timed = steps[WARMUP:-1]
        theirs = [max(timed, key=longest_chat)] * WARMUP + steps[WARMUP:]
        rows = []
        for name in arguments.peers:
            batching, onednn = PEERS[name]
            train = partial(_train_peft, arguments.model, theirs, batching)
            peer = Contender(f"PEFT, {name}", train, tuned_allocator=True, onednn=onednn)
            results = interleave([ours, peer], arguments.rounds, WARMUP, show_progress=True)
            own, other = results.values()
            memory = f"{own.peak_bytes / 2**30:.2f}; {other.peak_bytes / 2**30:.2f}"
            rates = f"{own.rate:,.0f}; {other.rate:,.0f}"
            rows.append([peer.name, rates, f"{own.over(other):.2f}x", memory])
    print_table(["Peer", "Real tokens/s: ours; its", "Our speed", "Peak GiB: ours; its"], rows)
    slots = sum(map(count_padded_tokens, timed))
    print(f"Of the padded batches, {1 - sum(map(count_tokens, timed)) / slots:.0%} is padding.")


def _padded(step: Step) -> Iterator[dict[str, Any]]:
    """Under a causal mask, padding on the right needs no mask of its own, which would be slower."""
    longest = longest_chat(step)
    yield {
        key: [chat[key] + [filling] * (longest - len(chat[key])) for chat in step]
        for key, filling in (("input_ids", 0), ("labels", NO_TARGET))
    }


def _singly(step: Step) -> Iterator[dict[str, Any]]:
    return ({key: [values] for key, values in chat.items()} for chat in step)


def _flattened(step: Step) -> Iterator[dict[str, Any]]:
    """Packed as `DataCollatorWithFlattening` does, in as many microbatches as fit our length."""
    rows: list[Step] = [[]]
    for chat in step:
        if count_tokens([*rows[-1], chat]) > SEQ_LENGTH:
            rows.append([])
        rows[-1].append(chat | {"position_ids": list(range(len(chat["labels"])))})
    for row in rows:
        yield {key: [[value for chat in row for value in chat[key]]] for key in row[0]}


# Each with whether it gets oneDNN, which compiles a kernel for every length that it meets.
PEERS: dict[str, tuple[Batching, bool]] = {
    "padded": (_padded, True),
    "batches-of-one": (_singly, True),
    "batches-of-one-on-mkl": (_singly, False),
    "packed": (_flattened, True),
}


def _train_peft(name: str, steps: list[Step], batching: Batching, turn: Turn) -> None:
    import peft
    import torch
    from transformers import AutoModelForCausalLM, logging

    logging.disable_progress_bar()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    settings = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear")
    model = peft.get_peft_model(base, settings).to(device).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, fused=True)
    for step in steps:
        targets = sum(label != NO_TARGET for chat in step for label in chat["labels"])
        for batch in batching(step):
            inputs = {key: torch.tensor(rows, device=device) for key, rows in batch.items()}
            model(**inputs, num_items_in_batch=targets, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        turn(count_tokens(step))


if __name__ == "__main__":
    main()
