"""What the fine-tuning benchmarks share: the batches of chats, and the peers' training loops."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from benchmarks.harness import Contender, Turn, interleave, print_table, uses_onednn
from megatron_lite.arguments.parse import parse
from megatron_lite.config import SftConfig
from megatron_lite.data.batch import NO_TARGET
from megatron_lite.data.workload import Workload
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.recipes.sft import build_workload

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH, SEQ_LENGTH, WARMUP = 8, 1024, 1
NO_TRL = "error: TRL is not installed, so its rows are missing. `make bench` installs it."

Step = list[dict[str, list[int]]]  # each chat's `input_ids` and `labels`, as transformers has them
Batching = Callable[[Step], Iterator[dict[str, Any]]]
"""Turns a step's chats into the arguments of each forward pass."""


def workload(flags: list[str]) -> Workload:
    return build_workload(parse(flags, recipe=SftConfig, world_size=1).config, ParallelContext())


def steps_of(flags: list[str], rounds: int) -> list[Step]:
    """The batches of our own run, warm-up included, so that the peers can train on the same."""
    steps = []
    for batch in itertools.islice(workload(flags).batches(0, None), WARMUP + rounds):
        step = []
        for micro in batch.microbatches:
            ids, labels = micro.tokens.tolist(), [NO_TARGET, *micro.labels.tolist()]
            edges = itertools.pairwise(itertools.accumulate(micro.segments, initial=0))
            step += [{"input_ids": ids[a:b], "labels": labels[a:b]} for a, b in edges]
        steps.append(step)
    return steps


def with_longest_warm_up(steps: list[Step]) -> list[Step]:
    """The peers' steps. They warm up on the longest chat, which their memory follows.

    Otherwise their heap would grow in a timed step, and page faults are slow in a virtual machine.
    """
    return [max(steps[WARMUP:], key=_longest_chat)] * WARMUP + steps[WARMUP:]


def count_tokens(step: Step) -> int:
    return sum(len(chat["input_ids"]) for chat in step)


def _count_targets(step: Step) -> int:
    return sum(label != NO_TARGET for chat in step for label in chat["labels"])


def _longest_chat(step: Step) -> int:
    return max(len(chat["input_ids"]) for chat in step)


def padded(step: Step) -> Iterator[dict[str, Any]]:
    """Under a causal mask, padding on the right needs no mask of its own, which would be slower."""
    longest = _longest_chat(step)
    yield {
        key: [chat[key] + [filling] * (longest - len(chat[key])) for chat in step]
        for key, filling in (("input_ids", 0), ("labels", NO_TARGET))
    }


def one_at_a_time(step: Step) -> Iterator[dict[str, Any]]:
    return ({key: [values] for key, values in chat.items()} for chat in step)


def packed(step: Step) -> Iterator[dict[str, Any]]:
    """Packed as `DataCollatorWithFlattening` does, in as many microbatches as fit our length."""
    rows: list[Step] = [[]]
    for chat in step:
        if count_tokens([*rows[-1], chat]) > SEQ_LENGTH:
            rows.append([])
        rows[-1].append(chat | {"position_ids": list(range(len(chat["labels"])))})
    for row in rows:
        yield {key: [[value for chat in row for value in chat[key]]] for key in row[0]}


def plain_peers(name: str, build: Callable[[], Any], steps: list[Step]) -> list[list[Contender]]:
    """A plain loop over `build()`'s model with each batching: the unpadded ones, then the padded.

    All have our allocator setting, and oneDNN where we use it.
    """

    def peer(label: str, batching: Batching, onednn: bool = True) -> Contender:
        train = partial(train_plainly, build, steps, batching)
        return Contender(f"{name}, {label}", train, tuned_allocator=True, onednn=onednn)

    unpadded = [peer("one chat at a time", one_at_a_time), peer("packed", packed)]
    if uses_onednn():  # it compiles a kernel for every length, which may cost more than it gains
        unpadded.append(peer("one chat at a time, without oneDNN", one_at_a_time, onednn=False))
    return [unpadded, [peer("padded", padded)]]


def compare(flags: list[str], steps: list[Step], groups: Sequence[Sequence[Contender]]) -> None:
    """Time each group of peers against a run of ours, since all together may not fit in memory."""
    ours = Contender("megatron_lite", partial(_train_ours, flags, steps), tuned_allocator=True)
    timed, rows = steps[WARMUP:], []
    for peers in groups:
        own, *others = interleave([ours, *peers], len(timed), WARMUP).values()
        for peer, other in zip(peers, others, strict=True):
            memory = f"{own.peak_bytes / 2**30:.2f}; {other.peak_bytes / 2**30:.2f}"
            rates = f"{own.rate:,.0f}; {other.rate:,.0f}"
            rows.append([peer.name, rates, f"{own.over(other):.2f}x", memory])
    print_table(["Peer", "Real tokens/s: ours; its", "Our speed", "Peak GiB: ours; its"], rows)
    slots = sum(len(step) * _longest_chat(step) for step in timed)
    padding = 1 - sum(map(count_tokens, timed)) / slots
    scored = sum(map(_count_targets, timed)) / slots
    print(f"Of the padded batches, {padding:.0%} is padding and {scored:.0%} carries loss.\n")


def _train_ours(flags: list[str], steps: list[Step], turn: Turn) -> None:
    import megatron_lite

    class TakingTurns(megatron_lite.TrainingHooks):
        def on_train_step_end(self, step: int, loss: float | None, step_time: float = 0.0) -> None:
            turn(count_tokens(steps[step - 1]))

    megatron_lite.finetune(flags, hooks=[TakingTurns()])


def train_plainly(
    build: Callable[[], Any], steps: list[Step], batching: Batching, turn: Turn
) -> None:
    """Gradient accumulation, clipping and fused AdamW, for a transformers or PEFT model."""
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = build().to(device).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, fused=True)
    for step in steps:
        targets = _count_targets(step)
        for batch in batching(step):
            inputs = {key: torch.tensor(rows, device=device) for key, rows in batch.items()}
            model(**inputs, num_items_in_batch=targets, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        turn(count_tokens(step))


def set_up_trl(micro_batch_size: int) -> dict[str, Any]:
    """Make this process a job of its own for TRL, and return TRL's best settings on a CPU."""
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):  # or it would look for other ranks
        del os.environ[name]
    return {
        "per_device_train_batch_size": micro_batch_size,
        "gradient_accumulation_steps": BATCH // micro_batch_size,
        "train_sampling_strategy": "sequential",
        "optim": "adamw_torch_fused",
        "activation_checkpointing": False,  # these two are on by default, and slow a CPU down
        "bf16": False,
        "dataloader_pin_memory": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
