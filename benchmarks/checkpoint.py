"""How long a save stalls training, and with --scale, how time and memory grow with the model."""

import argparse
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from benchmarks.contenders import SMALL_LLAMA, TINY, Shape
from benchmarks.harness import hardware, print_table
from megatron_lite.arguments.parse import parse
from megatron_lite.checkpoint.hf.export import export_huggingface
from megatron_lite.checkpoint.manager import Checkpoints
from megatron_lite.commands.local_ranks import run_on_ranks
from megatron_lite.config import CheckpointConfig, Config
from megatron_lite.data.tokenizers import load_tokenizer
from megatron_lite.kernels.local import LocalKernels
from megatron_lite.model.gpt import GPTModel
from megatron_lite.optim.optimizer import Optimizer
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.parallel.param_store import ParamStore
from megatron_lite.spec.model import count_parameters
from megatron_lite.state import Progress

ROUNDS = 7
WIDE = Shape("wide Llama", 22, 2048, 16, 32000, ffn=5632, groups=2)  # 1.0 billion parameters


def measure_stall(shape: Shape, scratch: Path) -> None:
    """Time blocking and asynchronous saves of a model and its Adam moments, alternately."""
    config = _config(shape)
    state = _random_state(config)
    savers = {
        name: _checkpoints(config, state, str(scratch / name), async_save=name == "async")
        for name in ("blocking", "async")
    }
    stalls: dict[str, list[float]] = {name: [] for name in savers}
    for iteration in range(1, ROUNDS + 2):
        for name, saver in savers.items():
            stalls[name].append(_seconds(partial(saver.save, Progress(iteration), None, None)))
            saver.finish()
    pairs = list(zip(stalls["blocking"], stalls["async"], strict=True))
    rows = []
    for name, saves in (("first", pairs[:1]), (f"later (median of {ROUNDS})", pairs[1:])):
        blocking, background = (statistics.median(times) for times in zip(*saves, strict=True))
        ratio = statistics.median(b / a for a, b in saves)
        rows.append([name, f"{blocking * 1e3:.0f}", f"{background * 1e3:.0f}", f"{ratio:.2f}"])
    print(f"{shape.name}: {12 * count_parameters(config.model) / 1e6:.0f} MB a checkpoint")
    print_table(["save", "blocking (ms)", "--async-save stall (ms)", "ratio"], rows)


def measure_scaling(shape: Shape, scratch: Path) -> None:
    """Save, load and export ever larger models, without moments so that they fit in memory."""
    rows = []
    for divisor in (8, 4, 2, 1):
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            smaller = replace(shape, layers=max(1, shape.layers // divisor))
            rows += run_on_ranks(1, _save_load_export, smaller, Path(folder), timeout=900)
    costs = [f"{verb} ({unit})" for verb in ("save", "load", "export") for unit in ("s/GB", "+MB")]
    print_table(["parameters (M)", *costs], rows)


def _save_load_export(shape: Shape, folder: Path) -> list[str]:
    config = _config(shape)
    config = replace(config, training=replace(config.training, skip_train=True))
    checkpoints = _checkpoints(config, _random_state(config), str(folder / "run"), save_optim=False)
    parameters = count_parameters(config.model)
    row = [f"{parameters / 1e6:.0f}"]
    for work in (
        partial(checkpoints.save, Progress(1), None, None),
        checkpoints.restore,
        partial(export_huggingface, folder / "run" / "iter_0000001", folder / "out", _silent),
    ):
        Path("/proc/self/clear_refs").write_text("5")  # resets the process's peak memory
        before = _peak_megabytes()
        row += [f"{_seconds(work) / (4 * parameters / 1e9):.2f}", f"{_peak_megabytes() - before}"]
    return row


def _config(shape: Shape) -> Config:
    config = parse(shape.flags.split(), world_size=1).config
    return config.with_vocabulary(shape.vocabulary)


def _parallel() -> ParallelContext:
    return ParallelContext(torch.device("cuda" if torch.cuda.is_available() else "cpu"))


def _random_state(config: Config) -> tuple[ParamStore, Optimizer | None]:
    parallel = _parallel()
    model = GPTModel(config, parallel, LocalKernels(config.model, torch.float32, parallel.device))
    store = ParamStore(model.blocks, config.layout, parallel)
    optimizer = None if config.training.skip_train else Optimizer(store, config, parallel)
    for shard in store.sharded_weights() + (optimizer.sharded_moments() if optimizer else []):
        shard.tensor.uniform_()
    return store, optimizer


def _checkpoints(
    config: Config,
    state: tuple[ParamStore, Optimizer | None],
    folder: str,
    async_save: bool = False,
    save_optim: bool = True,
) -> Checkpoints:
    flags = CheckpointConfig(folder, folder, async_save=async_save, save_optim=save_optim)
    config, tokenizer = replace(config, checkpoint=flags), load_tokenizer(config.tokenizer)
    return Checkpoints(config, _parallel(), tokenizer, *state, _silent)


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _peak_megabytes() -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) // 1000


def _silent(_: str) -> None:
    pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", action="store_true", help="up to 1B parameters: 9 GB of disk")
    parser.add_argument("--tiny", action="store_true", help="only try the benchmark out")
    parser.add_argument("--folder", default=".", help="a folder on the disk to measure")
    flags = parser.parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory(dir=flags.folder) as scratch:
        measure, shape = (measure_scaling, WIDE) if flags.scale else (measure_stall, SMALL_LLAMA)
        measure(TINY if flags.tiny else shape, Path(scratch).resolve())


if __name__ == "__main__":
    main()
