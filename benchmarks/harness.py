"""Interleaved timing: each contender runs in its own process, and they take turns at one step.

A machine's speed drifts from one second to the next, so two contenders are compared within each
round, and the result is the median of those ratios.
"""

from __future__ import annotations

import multiprocessing
import os
import platform
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

from megatron_lite.commands.local_ranks import join_local_job
from megatron_lite.commands.process import tune_allocator

ROOT = Path(__file__).resolve().parents[1]

Turn = Callable[[float], None]
"""A contender calls this after each step, with the work done. It blocks until the next turn."""


@dataclass(frozen=True)
class Contender:
    name: str
    run: Callable[[Turn], None]  # picklable; runs steps until its process is killed
    ranks: int = 1
    threads: int = 2  # of each rank
    tuned_allocator: bool = False
    onednn: bool = False  # all of its fp32 products go to oneDNN, on the CPUs where ours do


@dataclass
class Result:
    rates: list[float] = field(default_factory=list)  # work per second, for each round
    peak_bytes: int = 0  # resident memory on a CPU, and allocated memory on a GPU

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)

    def over(self, other: Result) -> float:
        """The speed-up over `other`: the median of each round's ratio."""
        return statistics.median(a / b for a, b in zip(self.rates, other.rates, strict=True))


def interleave(contenders: Sequence[Contender], rounds: int, warmup: int = 2) -> dict[str, Result]:
    """Time one step of each contender in each round. The warm-up rounds are not counted."""
    context = multiprocessing.get_context("spawn")
    results = {contender.name: Result() for contender in contenders}
    pipes: dict[str, list[Connection]] = {name: [] for name in results}
    processes = []
    with tempfile.TemporaryDirectory() as scratch:
        try:
            for contender in contenders:
                folder = Path(tempfile.mkdtemp(dir=scratch))
                for rank in range(contender.ranks):
                    parent_end, child_end = context.Pipe()
                    process = context.Process(
                        target=_run_rank, args=(contender, rank, folder, child_end)
                    )
                    process.start()
                    child_end.close()  # so that `recv` fails if the contender dies
                    processes.append(process)
                    pipes[contender.name].append(parent_end)
            for number in range(warmup + rounds):
                for name, ranks in pipes.items():
                    works, seconds, peaks = zip(*_take_turn(name, ranks), strict=True)
                    results[name].peak_bytes = max(peaks)
                    if number >= warmup:
                        results[name].rates.append(works[0] / max(seconds))
        finally:
            for process in processes:
                process.kill()
                process.join()
    return results


def _take_turn(name: str, ranks: Sequence[Connection]) -> list[tuple[float, float, int]]:
    """Each rank's work, seconds and peak memory after one more step."""
    try:
        for pipe in ranks:
            pipe.send("go")
        return [pipe.recv() for pipe in ranks]
    except (EOFError, ConnectionError):
        raise EOFError(f"{name!r} has died. With no traceback above, suspect memory.") from None


def uses_onednn() -> bool:
    """Whether `Contender.onednn` changes anything on this CPU."""
    from megatron_lite.kernels.gemm import onednn_is_faster

    return onednn_is_faster()


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print(flush=True)


def hardware() -> str:
    import torch

    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.split(":")[1].strip() for line in lines if line.startswith("model name"))
    cpu = f"{next(names, platform.processor())}, {os.cpu_count()} cores"
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else cpu
    return f"{device}; Python {platform.python_version()}, torch {torch.__version__}"


def _run_rank(contender: Contender, rank: int, folder: Path, pipe: Connection) -> None:
    if contender.tuned_allocator:
        tune_allocator()
    os.chdir(folder)  # a temporary folder, for any files that the contender writes
    log = folder / f"rank_{rank}.log"
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), sys.stdout.fileno())
    join_local_job(rank, contender.ranks, folder, dict(os.environ))
    import torch

    from megatron_lite.kernels.gemm import through_onednn

    torch.set_num_threads(contender.threads)
    pipe.recv()
    started = time.perf_counter()

    def turn(work: float) -> None:
        nonlocal started
        unit = 1 if sys.platform == "darwin" else 1024
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated()
        seconds = time.perf_counter() - started
        if log.exists():  # after the first step: a kernel that fell back would explain a low rate
            sys.stdout.flush()
            for line in log.read_text().splitlines():
                if " is not used" in line:
                    print(f"{contender.name}: {line}", file=sys.stderr)
            log.unlink()
        pipe.send((work, seconds, peak))
        pipe.recv()
        started = time.perf_counter()

    with through_onednn() if contender.onednn and uses_onednn() else nullcontext():
        contender.run(turn)
