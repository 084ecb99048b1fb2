"""Fine-tuning speed, in real tokens a second, beside transformers and TRL.

python -m benchmarks.sft CHATS.jsonl            every contender gets the same 8 chats a step
python -m benchmarks.sft CHATS.jsonl --scale    tokenizing up to 500,000 of them
"""

from __future__ import annotations

import argparse
import importlib.util
import itertools
import json
import multiprocessing
import resource
import shlex
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.contenders import SMALL_LLAMA, TINY, Shape
from benchmarks.finetuning import (
    BATCH,
    NO_TRL,
    SEQ_LENGTH,
    TOKENIZER,
    Step,
    compare,
    count_tokens,
    plain_peers,
    set_up_trl,
    steps_of,
    with_longest_warm_up,
    workload,
)
from benchmarks.harness import Contender, Turn, hardware, print_table
from megatron_lite.data.readers import read_records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chats", type=Path, help="a file of conversations")
    parser.add_argument("--rounds", type=int, default=5)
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
    steps = steps_of(flags, rounds)
    theirs = with_longest_warm_up(steps)
    groups = plain_peers("transformers", shape.transformers_model, theirs)

    def trl(label: str, size: int) -> Contender:
        train = partial(_train_trl, shape, theirs, size)
        return Contender(f"TRL, {label}", train, tuned_allocator=True, onednn=True)

    if has_trl := importlib.util.find_spec("trl"):
        # Its packing needs flash attention, which a CPU lacks; batches of one need no padding.
        groups[0].append(trl("one chat at a time", 1))
        groups.append([trl("padded", BATCH)])
    compare(flags, steps, groups)
    if not has_trl:
        sys.exit(NO_TRL)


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


def _time_start_up(flags: list[str]) -> tuple[float, float, int]:
    """Seconds to the first batch with a cold and a warm cache, and the peak MiB of any process."""
    from transformers import AutoTokenizer

    AutoTokenizer.from_pretrained(TOKENIZER)  # imports and downloads are not what is timed
    seconds = []
    for _ in range(2):
        started = time.perf_counter()
        next(workload(flags).batches(0, None))
        seconds.append(time.perf_counter() - started)
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return seconds[0], seconds[1], max(usage.ru_maxrss for usage in usages) // 1024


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
