"""DPO's speed, in pairs a second with the reference pass, beside TRL's `DPOTrainer`.

    python -m benchmarks.dpo PROMPTS_AND_COMPLETIONS.jsonl

A pair's chosen side is a chat, and its rejected side ends with the next chat's last reply instead.
Any format of fine-tuning is read. One long reply to each prompt is the closest to real pairs.
"""

from __future__ import annotations

import argparse
import importlib.util
import itertools
import json
import os
import shlex
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contenders import SMALL_LLAMA, TINY, Shape
from benchmarks.finetuning import BATCH, NO_TRL, SEQ_LENGTH, TOKENIZER, set_up_trl
from benchmarks.harness import Contender, Result, Turn, hardware, interleave, print_table
from megatron_lite import training
from megatron_lite.arguments.parse import parse
from megatron_lite.config import Config, DpoConfig
from megatron_lite.data.batch import NO_TARGET
from megatron_lite.data.batch_text import unpack_samples
from megatron_lite.data.readers import read_records
from megatron_lite.data.sft.rows import read_conversation
from megatron_lite.hooks import TrainingHooks
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.recipes import build_workload
from megatron_lite.reference import score_starting_weights
from megatron_lite.run import start_run

OURS = "megatron_lite"
Pair = dict[str, list[int]]  # `prompt_ids`, `chosen_ids` and `rejected_ids`, as TRL has them


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chats", type=Path, help="a file of conversations")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--trl-batches", type=int, nargs="+", default=[1, 4], help="its pairs at a time"
    )
    parser.add_argument("--tiny", action="store_true", help="a trial that measures nothing")
    arguments = parser.parse_args()
    shape = TINY if arguments.tiny else SMALL_LLAMA
    shape = replace(shape, vocabulary=SMALL_LLAMA.vocabulary, seq_length=SEQ_LENGTH)
    print(hardware(), end="\n\n")
    with tempfile.TemporaryDirectory() as folder:
        config = _config(shape, arguments.chats, Path(folder), steps=1 + arguments.rounds)
        measure(shape, config, arguments.rounds, arguments.trl_batches)


def measure(shape: Shape, config: Config, rounds: int, trl_batches: list[int]) -> None:
    """Each contender's turns are its set-up, its reference pass, a warm-up step, and the rounds."""
    pairs = _pairs(config)
    contenders = [Contender(OURS, partial(_train_ours, config), tuned_allocator=True)]
    if has_trl := importlib.util.find_spec("trl"):
        for size in trl_batches:
            name, train = f"TRL, {size} at a time", partial(_train_trl, shape, pairs, size)
            contenders.append(Contender(name, train, tuned_allocator=True, onednn=True))
    results = interleave(contenders, rounds=2 + rounds, warmup=1)
    rates = {name: _pairs_per_second(result) for name, result in results.items()}
    print_table(
        ["Trainer", "Pairs/s", "megatron_lite over it", "Peak memory"],
        (
            [name, f"{rate:.2f}", f"{rates[OURS] / rate:.2f}x", f"{peak / 2**30:.2f} GiB"]
            for name, rate in rates.items()
            for peak in [results[name].peak_bytes]
        ),
    )
    prompt, chosen = (np.mean([len(p[k]) for p in pairs]) for k in ("prompt_ids", "chosen_ids"))
    print(f"On average a prompt has {prompt:.0f} tokens, and a chosen reply {chosen:.0f}.\n")
    if not has_trl:
        sys.exit(NO_TRL)


def _pairs_per_second(result: Result) -> float:
    """The timed steps are charged their share of the reference pass."""
    reference, _, *steps = (1 / rate for rate in result.rates)
    return BATCH / (reference / (1 + len(steps)) + sum(steps) / len(steps))


def _config(shape: Shape, chats: Path, folder: Path, steps: int) -> Config:
    records = itertools.islice(read_records(chats), steps * BATCH + 1)
    conversations = [read_conversation(record.parse()).messages for record in records]
    with (folder / "pairs.jsonl").open("w") as file:
        for own, other in itertools.pairwise(conversations):
            row = {"prompt": own[:-1], "chosen": own[-1:], "rejected": other[-1:]}
            print(json.dumps(row), file=file)
    flags = f"""{shape.model_flags}
        --tokenizer-type HuggingFaceTokenizer --tokenizer-model {TOKENIZER} --lr 1e-6
        --micro-batch-size 1 --global-batch-size {BATCH} --train-iters {steps}
    """
    data = ["--data-path", str(folder / "pairs.jsonl"), "--data-cache-path", str(folder)]
    return parse([*shlex.split(flags), *data], recipe=DpoConfig, world_size=1).config


def _pairs(config: Config) -> list[Pair]:
    """Our own run's pairs, in its order, so that the peer can train on the same ones."""
    batches, pairs = build_workload(config, ParallelContext()).batches(0, None), []
    for batch in itertools.islice(batches, config.training.train_iters):
        sides = (side for packed in batch.microbatches for side in unpack_samples(packed, None))
        for (tokens, chosen), (_, rejected) in zip(sides, sides, strict=True):
            pairs.append(
                {
                    "prompt_ids": tokens[: np.argmax(chosen != NO_TARGET) + 1].tolist(),
                    "chosen_ids": chosen[chosen != NO_TARGET].tolist(),
                    "rejected_ids": rejected[rejected != NO_TARGET].tolist(),
                }
            )
    return pairs


def _train_ours(config: Config, turn: Turn) -> None:
    class TakingTurns(TrainingHooks):
        def on_train_step_end(self, step: int, loss: float | None, step_time: float = 0.0) -> None:
            turn(1)

    with start_run(config, build_workload, [TakingTurns()], time.perf_counter, ()) as run:
        turn(1)
        score_starting_weights(run)
        turn(1)
        training.train(run, run.start)


def _train_trl(shape: Shape, pairs: list[Pair], size: int, turn: Turn) -> None:
    from datasets import Dataset, disable_progress_bars
    from transformers import AutoTokenizer, TrainerCallback
    from trl import DPOConfig, DPOTrainer

    class TakingTurns(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            turn(1)

    class Trainer(DPOTrainer):
        def _prepare_dataset(self, dataset: Any, *args: Any) -> Any:
            return dataset  # it holds tokens already

        def _precompute_ref_logps(self, *args: Any) -> Any:
            turn(1)
            scored = super()._precompute_ref_logps(*args)
            turn(1)
            return scored

    os.environ["TQDM_DISABLE"] = "1"
    disable_progress_bars()
    settings = DPOConfig(
        **set_up_trl(size),
        precompute_ref_log_probs=True,  # faster than a second model, and smaller
        num_train_epochs=1,
    )
    Trainer(
        shape.transformers_model(),
        args=settings,
        train_dataset=Dataset.from_list(pairs),
        processing_class=AutoTokenizer.from_pretrained(TOKENIZER),
        callbacks=[TakingTurns()],
    ).train()


if __name__ == "__main__":
    main()
