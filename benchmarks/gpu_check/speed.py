"""Tokens/s, MFU and peak memory in bf16 on one GPU, for this trainer and for its peers."""

from __future__ import annotations

import signal
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from benchmarks import contenders
from benchmarks.contenders import GPT2, LLAMA, Shape
from benchmarks.gpu_check import chats
from benchmarks.gpu_check.verdicts import (
    FAILED,
    OUT_OF_TIME,
    PASSED,
    TRAINING_NEEDS,
    Verdicts,
    missing_packages,
)
from benchmarks.harness import Contender, Result, Turn, interleave, print_table
from megatron_lite.config import KernelConfig
from megatron_lite.kernels.libraries import Unavailable
from megatron_lite.kernels.transformer_engine import load_transformer_engine
from megatron_lite.telemetry.peaks import peak_tflops

H100_GPT2_TOKENS_PER_S = 520_000
H100_LLAMA_MFU = 0.52
MICROBATCHES = 8  # with accumulation, Adam is as small a part of the step as in a real run
MEGATRON_DROPOUT = "--hidden-dropout 0.1 --attention-dropout 0.1"
PEER = "transformers"


@dataclass(frozen=True)
class Trial:
    shape: Shape
    contender: Contender
    needs: Sequence[str]
    has_target: bool = False
    packed: bool = False  # so that a token's FLOPs are not those of a full sequence

    @property
    def name(self) -> str:
        return f"{self.shape.name}: {self.contender.name}"


def run(trials: Sequence[Trial], deadline: float) -> Verdicts:
    outcomes = [(trial, measure(trial, deadline)) for trial in trials]
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    print()
    header = ("Model", "Trainer", "Tokens/s", "MFU", "Peak GiB", "Note")
    print_table(header, (row(trial, outcome, device) for trial, outcome in outcomes))
    return {trial.name: x if isinstance(x, str) else PASSED for trial, x in outcomes}


def local_trials(shapes: Sequence[Shape]) -> list[Trial]:
    """The `local` kernels. What matters most comes first, in case time runs out."""
    dense = [shape for shape in shapes if not shape.experts]
    smallest, largest = dense[0], dense[-1]
    flags = f"--bf16 --transformer-impl local {MEGATRON_DROPOUT}"
    name = "megatron_lite, local, packed SFT, dropout 0.1"
    sft = Contender(name, partial(chats.finetune, largest, flags), tuned_allocator=True)
    return [
        *(_pretraining(shape, "local") for shape in shapes),
        _pretraining(largest, "local", microbatches=MICROBATCHES),
        Trial(largest, sft, (*TRAINING_NEEDS, "transformers"), packed=True),
        _pretraining(smallest, "local", dropout=True),
        _pretraining(largest, "local", microbatches=MICROBATCHES, muon=True),
    ]


def peer_trials(shapes: Sequence[Shape]) -> list[Trial]:
    """What to hold those against: transformers, and this trainer on Transformer Engine."""

    def peer(shape: Shape, compiled: bool) -> Trial:
        name = f"{PEER}, {'compiled' if compiled else 'eager'}"
        looped = replace(shape, peer_experts="eager")  # its grouped_mm would ignore autocast
        return Trial(shape, contenders.transformers(name, looped, compiled), ["transformers"])

    return [
        *(_pretraining(shape, "transformer_engine") for shape in shapes),
        *(peer(shape, compiled=False) for shape in shapes),
        *(peer(shape, compiled=True) for shape in shapes if not shape.experts),
    ]


def _pretraining(
    shape: Shape, kernels: str, microbatches: int = 1, dropout: bool = False, muon: bool = False
) -> Trial:
    name = f"megatron_lite, {kernels}" + ", Muon" * muon
    name += f", {microbatches} microbatches" * (microbatches > 1) + ", dropout 0.1" * dropout
    flags = f"""{shape.flags} --bf16 --transformer-impl {kernels} {MEGATRON_DROPOUT * dropout}
        --global-batch-size {microbatches * shape.batch} --data-cache-path cache
        {"--optimizer muon" * muon}"""
    contender = contenders.ours(name, flags, microbatches * shape.tokens)
    needs: Sequence[str] = TRAINING_NEEDS
    if kernels == "transformer_engine":
        contender = replace(contender, run=partial(_require_transformer_engine, contender.run))
        needs = (*needs, kernels)
    return Trial(shape, contender, needs, has_target=not (dropout or muon))


def _require_transformer_engine(train: Callable[[Turn], None], turn: Turn) -> None:
    """Without it, a job would go on with the local kernels and be measured under the wrong name."""
    if isinstance(te := load_transformer_engine(torch.device("cuda")), Unavailable):
        sys.exit(f"Transformer Engine cannot run: {te.reason}.")
    train(turn)


def measure(trial: Trial, deadline: float) -> Result | str:
    """The result, or the verdict if there is none. Trials run alone: two would not fit the GPU."""
    if skipped := missing_packages(trial.needs):
        return skipped
    if (seconds := deadline - time.monotonic()) < 1:
        return OUT_OF_TIME
    print(f"measuring {trial.name}", flush=True)

    def give_up(*_: object) -> None:
        raise TimeoutError

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(int(seconds))
    try:
        (result,) = interleave([trial.contender], rounds=7, warmup=3).values()
    except TimeoutError:
        return OUT_OF_TIME
    except (EOFError, ConnectionError):
        return f"{FAILED}: see the output above"
    finally:
        signal.alarm(0)
    return result


def row(trial: Trial, outcome: Result | str, device: str) -> tuple[str, ...]:
    shape, name = trial.shape, trial.contender.name
    if isinstance(outcome, str):
        return shape.name, name, "", "", "", outcome
    peak = None if trial.packed else peak_tflops(device, KernelConfig("bfloat16"))
    mfu = outcome.rate * shape.flops_per_token / (peak * 1e12) if peak else None
    note = ""
    if trial.has_target and "H100" in device and mfu and shape in (GPT2, LLAMA):
        target, met = f"{H100_LLAMA_MFU:.0%} MFU", mfu >= H100_LLAMA_MFU
        if shape == GPT2:
            target = f"{H100_GPT2_TOKENS_PER_S:,} tokens/s"
            met = outcome.rate >= H100_GPT2_TOKENS_PER_S
        note = f"{'meets' if met else 'misses'} the target of {target}"
    figures = (
        f"{outcome.rate:,.0f}",
        f"{mfu:.1%}" if mfu else "",
        f"{outcome.peak_bytes / 2**30:.1f}",
    )
    return shape.name, name, *figures, note
