"""Everything that needs a GPU, in under eight minutes: the tests, then speed and memory.

It downloads nothing. A part that lacks a package, fails or runs out of time is reported as such,
and the rest goes on.
"""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks import contenders
from benchmarks.contenders import GPT2, LLAMA, Shape
from benchmarks.harness import Contender, Result, Turn, hardware, interleave, print_table
from megatron_lite.config import KernelConfig
from megatron_lite.kernels.libraries import Unavailable
from megatron_lite.kernels.transformer_engine import load_transformer_engine
from megatron_lite.telemetry.peaks import peak_tflops

ROOT = Path(__file__).resolve().parents[1]
SECONDS = 450

H100_GPT2_TOKENS_PER_S = 470_000
H100_LLAMA_MFU = 0.45
MICROBATCHES = 8  # of the row whose step is as long as a real run's, and so mostly not Adam

OURS_NEEDS = ("numpy", "safetensors", "tqdm")
TESTS_NEED = (*OURS_NEEDS, "pytest", "hypothesis")


@dataclass(frozen=True)
class Suite:
    name: str
    files: Sequence[str]
    seconds: float
    compiles: bool = False
    needs: Sequence[str] = ()


SUITES = (
    Suite("launch", ["integration/test_nccl.py"], 70),
    Suite(
        "kernels", ["integration/test_on_a_gpu.py", "kernels/test_compiled.py"], 110, compiles=True
    ),
    Suite("layouts", ["integration/test_layouts.py"], 40),
    Suite("resumes", ["checkpoint/test_resume.py"], 40, needs=["transformers"]),
)


@dataclass(frozen=True)
class Trial:
    shape: Shape
    contender: Contender
    needs: Sequence[str]

    @property
    def is_ours(self) -> bool:
        return "transformers" not in self.needs


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-tests", action="store_true", help="only measure")
    parser.add_argument("--tiny", action="store_true", help="try this script out, on any device")
    args = parser.parse_args(argv)
    gpus = torch.cuda.device_count()
    if not gpus and not args.tiny:
        print(
            f"error: torch {torch.__version__} sees no GPU; nothing was checked.", file=sys.stderr
        )
        return 2
    deadline = time.monotonic() + SECONDS
    print(f"{hardware()}; {gpus} GPUs. A test of more ranks than that runs on the CPU.\n")

    verdicts = {} if args.no_tests else {suite.name: run_tests(suite) for suite in SUITES}
    shapes = [contenders.TINY] if args.tiny else [GPT2, LLAMA]
    outcomes = [(trial, measure(trial, deadline)) for trial in trials(shapes)]

    print()
    if verdicts:
        print_table(("Tests", "Result"), verdicts.items())
    device = torch.cuda.get_device_name() if gpus else "CPU"
    header = ("Model", "Trainer", "Tokens/s", "MFU", "Peak GiB", "Note")
    print_table(header, (row(trial, outcome, device) for trial, outcome in outcomes))
    ours = [outcome for trial, outcome in outcomes if trial.is_ours]
    failed = "failed" in ours or any(
        v.startswith(("failed", "unfinished")) for v in verdicts.values()
    )
    return int(failed or not any(isinstance(outcome, Result) for outcome in ours))


def run_tests(suite: Suite) -> str:
    if reason := lacking([*TESTS_NEED, *suite.needs]):
        return reason
    command = [sys.executable, "-m", "pytest", "-q"]
    command += ["-n", "4"] * bool(find_spec("xdist")) + [f"tests/{file}" for file in suite.files]
    environment = {**os.environ, "HF_HUB_OFFLINE": "1"}
    if not suite.compiles:  # each of its many jobs would spend longer compiling than training
        command += ["-m", "not slow"]
        environment["TORCHDYNAMO_DISABLE"] = "1"
    with subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True) as pytest:
        try:
            return "failed" if pytest.wait(suite.seconds) else "passed"
        except subprocess.TimeoutExpired:
            pytest.send_signal(signal.SIGINT)  # so that it prints what it has found
            with suppress(subprocess.TimeoutExpired):
                pytest.wait(5)
            return f"unfinished after {suite.seconds:.0f} s; see its output above"
        finally:
            with suppress(ProcessLookupError):  # ranks left behind would hold on to the GPU
                os.killpg(pytest.pid, signal.SIGKILL)


def trials(shapes: Sequence[Shape]) -> list[Trial]:
    """What matters most comes first, in case time runs out."""

    def ours(shape: Shape, kernels: str, microbatches: int = 1) -> Trial:
        name = f"megatron_lite, {kernels}" + f", {microbatches} microbatches" * (microbatches > 1)
        flags = f"""{shape.flags} --bf16 --transformer-impl {kernels}
            --global-batch-size {microbatches * shape.batch}"""
        contender = contenders.ours(name, flags, microbatches * shape.tokens)
        if kernels == "local":
            return Trial(shape, contender, OURS_NEEDS)
        contender = replace(contender, run=partial(_without_falling_back, contender.run))
        return Trial(shape, contender, (*OURS_NEEDS, kernels))

    def peer(shape: Shape, compiled: bool) -> Trial:
        name = f"transformers, {'compiled' if compiled else 'eager'}"
        return Trial(shape, contenders.transformers(name, shape, compiled), ["transformers"])

    return [
        *(ours(shape, "local") for shape in shapes),
        ours(shapes[-1], "local", MICROBATCHES),
        *(ours(shape, "transformer_engine") for shape in shapes),
        *(peer(shape, compiled) for compiled in (False, True) for shape in shapes),
    ]


def _without_falling_back(run: Callable[[Turn], None], turn: Turn) -> None:
    """A job would go on with the local kernels, and be measured under the wrong name."""
    if isinstance(te := load_transformer_engine(torch.device("cuda")), Unavailable):
        sys.exit(f"Transformer Engine cannot run: {te.reason}.")
    run(turn)


def measure(trial: Trial, deadline: float) -> Result | str:
    """The result, or why there is none. Contenders run alone: two would not fit on the GPU."""
    if reason := lacking(trial.needs):
        return reason
    if (seconds := deadline - time.monotonic()) < 1:
        return "skipped: out of time"
    print(f"measuring {trial.shape.name}: {trial.contender.name}", flush=True)

    def give_up(*_: object) -> None:
        raise TimeoutError

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(int(seconds))
    try:
        (result,) = interleave([trial.contender], rounds=7, warmup=3).values()
    except TimeoutError:
        return "skipped: out of time"
    except (EOFError, ConnectionError):  # its traceback is above
        return "failed"
    finally:
        signal.alarm(0)
    return result


def row(trial: Trial, outcome: Result | str, device: str) -> tuple[str, ...]:
    shape, name = trial.shape, trial.contender.name
    if isinstance(outcome, str):
        return shape.name, name, "", "", "", outcome
    peak = peak_tflops(device, KernelConfig("bfloat16"))
    mfu = outcome.rate * shape.flops_per_token / (peak * 1e12) if peak else None
    note = ""
    if trial.is_ours and "H100" in device and mfu is not None:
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


def lacking(packages: Iterable[str]) -> str | None:
    absent = [name for name in packages if find_spec(name) is None]
    return f"skipped: {', '.join(absent)} not installed" if absent else None


if __name__ == "__main__":
    sys.exit(main())
