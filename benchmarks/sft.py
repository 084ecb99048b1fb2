"""Fine-tuning speed, in real tokens a second, beside padded transformers and TRL.

    python -m benchmarks.sft CHATS.jsonl            every contender gets the same 8 chats a step
    python -m benchmarks.sft CHATS.jsonl --scale    tokenizing up to 500,000 of them

TRL takes part where it can be imported.
"""

from __future__ import annotations

import argparse
import importlib.util
import itertools
import json
import multiprocessing
import os
import resource
import shlex
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.contenders import SMALL_LLAMA, TINY, Shape, plain_update
from benchmarks.harness import Contender, Turn, hardware, interleave, print_table
from megatron_lite.arguments.parse import parse
from megatron_lite.config import SftConfig
from megatron_lite.data.batch import NO_TARGET
from megatron_lite.data.readers import read_records
from megatron_lite.data.workload import Workload
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.recipes.sft import build_workload

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH, SEQ_LENGTH, WARMUP = 8, 1024, 1
PADDED = "transformers, padded"

Step = list[dict[str, list[int]]]  # each chat's `input_ids` and `labels`, as transformers has them


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chats", type=Path, help="a file of conversations")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", action="store_true", help="time tokenizing, not training")
    parser.add_argument("--tiny", action="store_true", help="a trial that measures nothing")
    arguments = parser.parse_args()
    shape = TINY if arguments.tiny else SMALL_LLAMA
    shape = replace(shape, vocabulary=SMALL_LLAMA.vocabulary, seq_length=SEQ_LENGTH)
    print(hardware(), end="\n\n")
    with tempfile.TemporaryDirectory() as folder:
        if arguments.scale:
            sizes = (500, 1000) if arguments.tiny else (31_250, 125_000, 500_000)
            measure_scaling(shape, arguments.chats, sizes, Path(folder))
        else:
            measure_speed(shape, _flags(shape, arguments.chats, Path(folder)), arguments.rounds)


def measure_speed(shape: Shape, flags: list[str], rounds: int) -> None:
    steps = steps_of(flags, WARMUP + rounds + 1)
    contenders = [
        Contender("megatron_lite", partial(train_ours, flags, steps), tuned_allocator=True),
        Contender(PADDED, partial(_train_padded, shape, steps)),
    ]
    if importlib.util.find_spec("trl"):
        # Its packing needs flash attention, which a CPU lacks; batches of one need no padding.
        contenders += [
            Contender(f"TRL SFTTrainer, {name}", partial(_train_trl, shape, steps, size))
            for name, size in (("padded", BATCH), (f"{BATCH} batches of one", 1))
        ]
    results = interleave(contenders, rounds, WARMUP)
    ours = results["megatron_lite"]
    print_table(
        ["Trainer", "Real tokens/s", "megatron_lite over it", "Peak memory"],
        (
            [name, f"{r.rate:,.0f}", f"{ours.over(r):.2f}x", f"{r.peak_bytes / 2**30:.2f} GiB"]
            for name, r in results.items()
        ),
    )
    timed = steps[WARMUP:-1]
    slots = sum(map(count_padded_tokens, timed))
    targets = sum(label != NO_TARGET for s in timed for chat in s for label in chat["labels"])
    padding = 1 - sum(map(count_tokens, timed)) / slots
    print(
        f"Of the padded batches, {padding:.0%} is padding and {targets / slots:.0%} carries loss."
    )


def measure_scaling(shape: Shape, chats: Path, sizes: tuple[int, ...], folder: Path) -> None:
    lines = [json.dumps(record.parse()) + "\n" for record in read_records(chats)]
    rows = []
    for size in sizes:
        path = folder / f"{size}.jsonl"
        with path.open("w") as file:
            file.writelines(itertools.islice(itertools.cycle(lines), size))
        # A new process for each size, since a peak of memory cannot be reset.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            cold, warm, peak = pool.submit(_time_start_up, _flags(shape, path, folder)).result()
        times = (f"{cold:.1f} s", f"{cold / size * 1e3:.2f} ms", f"{warm:.2f} s")
        rows.append([f"{size:,}", *times, f"{peak:,} MiB"])
    header = ["Conversations", "First start", "Each", "Later start", "Peak memory of any process"]
    print_table(header, rows)


def _flags(shape: Shape, chats: Path, cache: Path) -> list[str]:
    flags = f"""{shape.model_flags}
        --tokenizer-type HuggingFaceTokenizer --tokenizer-model {TOKENIZER} --lr 1e-4
        --micro-batch-size 1 --global-batch-size {BATCH} --train-iters 10000
    """
    return [
        *shlex.split(flags),
        "--data-path",
        str(chats.resolve()),
        "--data-cache-path",
        str(cache),
    ]


def _workload(flags: list[str]) -> Workload:
    return build_workload(parse(flags, recipe=SftConfig, world_size=1).config, ParallelContext())


def steps_of(flags: list[str], count: int) -> list[Step]:
    """The batches of our own run, so that the peers can train on the same ones."""
    steps = []
    for batch in itertools.islice(_workload(flags).batches(0, None), count):
        step = []
        for packed in batch.microbatches:
            ids, labels = packed.tokens.tolist(), [NO_TARGET, *packed.labels.tolist()]
            edges = itertools.pairwise(itertools.accumulate(packed.segments, initial=0))
            step += [{"input_ids": ids[a:b], "labels": labels[a:b]} for a, b in edges]
        steps.append(step)
    return steps


def count_tokens(step: Step) -> int:
    return sum(len(chat["input_ids"]) for chat in step)


def longest_chat(step: Step) -> int:
    return max(len(chat["input_ids"]) for chat in step)


def count_padded_tokens(step: Step) -> int:
    return len(step) * longest_chat(step)


def _time_start_up(flags: list[str]) -> tuple[float, float, int]:
    """Seconds to the first batch with a cold and a warm cache, and the peak MiB of any process."""
    from transformers import AutoTokenizer

    AutoTokenizer.from_pretrained(TOKENIZER)  # imports and downloads are not what is timed
    seconds = []
    for _ in range(2):
        started = time.perf_counter()
        next(_workload(flags).batches(0, None))
        seconds.append(time.perf_counter() - started)
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return seconds[0], seconds[1], max(usage.ru_maxrss for usage in usages) // 1024


def train_ours(flags: list[str], steps: list[Step], turn: Turn) -> None:
    import megatron_lite
    from megatron_lite.hooks import TrainingHooks

    class TakingTurns(TrainingHooks):
        def on_train_step_end(self, step: int, loss: float | None, step_time: float = 0.0) -> None:
            turn(count_tokens(steps[step - 1]))

    megatron_lite.finetune(flags, hooks=[TakingTurns()])


def _train_padded(shape: Shape, steps: list[Step], turn: Turn) -> None:
    import torch
    from torch.nn.utils.rnn import pad_sequence

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = shape.transformers_model().to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    for step in steps:
        # Under a causal mask, padding on the right needs no mask of its own, which would be slower.
        ids, labels = (
            pad_sequence([torch.tensor(chat[key]) for chat in step], True, filling).to(device)
            for key, filling in (("input_ids", 0), ("labels", NO_TARGET))
        )
        plain_update(model, optimizer, model(input_ids=ids, labels=labels).loss)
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


def _train_trl(shape: Shape, steps: list[Step], micro_batch_size: int, turn: Turn) -> None:
    from datasets import Dataset
    from transformers import AutoTokenizer, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    class TakingTurns(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            turn(count_tokens(steps[state.global_step - 1]))

    settings = SFTConfig(
        **set_up_trl(micro_batch_size),
        dataset_kwargs={"skip_prepare_dataset": True},
        learning_rate=1e-4,
    )
    SFTTrainer(
        shape.transformers_model(),
        settings,
        train_dataset=Dataset.from_list([chat for step in steps for chat in step]),
        processing_class=AutoTokenizer.from_pretrained(TOKENIZER),
        callbacks=[TakingTurns()],
    ).train()


if __name__ == "__main__":
    main()
