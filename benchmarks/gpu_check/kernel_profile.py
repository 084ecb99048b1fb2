"""Where a step's time goes: the kernels that take the most, by torch's profiler."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stdout
from io import StringIO

import torch
from torch.autograd import DeviceType

import megatron_lite
from benchmarks.contenders import Shape
from benchmarks.gpu_check.verdicts import TRAINING_NEEDS, Verdicts, missing_packages, run_processes
from benchmarks.harness import print_table

WARMUP_STEPS, PROFILED_STEPS = 4, 3
LISTED_KERNELS = 30


def run(shapes: Sequence[Shape], deadline: float) -> Verdicts:
    verdicts = {}
    for shape in shapes:
        print(shape.name, end="\n\n", flush=True)
        command = [sys.executable, "-m", __name__, f"{shape.flags} --bf16 --transformer-impl local"]
        skipped = missing_packages(TRAINING_NEEDS)
        verdicts[shape.name] = skipped or run_processes(command, [{}], deadline)
    return verdicts


class ProfileSteps(megatron_lite.TrainingHooks):
    def __init__(self) -> None:
        self.profile = torch.profiler.profile()
        self.step_seconds: list[float] = []

    def on_train_step_end(self, step: int, loss: float | None, step_time: float = 0.0) -> None:
        self.step_seconds.append(step_time)
        if step == WARMUP_STEPS:
            self.profile.start()
        elif step == WARMUP_STEPS + PROFILED_STEPS:
            self.profile.stop()


def print_profile(flags: str) -> None:
    """Train for a few steps, and list the GPU's kernels. On a CPU, list torch's operators."""
    hook = ProfileSteps()
    with tempfile.TemporaryDirectory() as cache, redirect_stdout(StringIO()) as log:
        more = ["--train-iters", WARMUP_STEPS + PROFILED_STEPS, "--data-cache-path", cache]
        megatron_lite.pretrain([*flags.split(), *more], hooks=[hook])
    print(*(line for line in log.getvalue().splitlines() if "kernels:" in line), end="\n\n")

    on_gpu = torch.cuda.is_available()
    kernels = [
        (e.self_device_time_total if on_gpu else e.self_cpu_time_total, e.count, e.key)
        for e in hook.profile.key_averages()
        if e.device_type == (DeviceType.CUDA if on_gpu else DeviceType.CPU)
        and not e.is_user_annotation
    ]
    microseconds = sum(time for time, _, _ in kernels)
    if not microseconds:
        sys.exit("error: torch's profiler recorded no kernel; it needs CUPTI, and access to it.")
    rows = [
        (
            f"`{name[:100]}`",
            f"{calls / PROFILED_STEPS:.0f}",
            f"{time / PROFILED_STEPS / 1000:.2f}",
            f"{time / microseconds:.1%}",
        )
        for time, calls, name in sorted(kernels, reverse=True)[:LISTED_KERNELS]
    ]
    print_table(("Kernel", "Calls in a step", "ms in a step", "Share"), rows)
    print(
        f"All kernels take {microseconds / PROFILED_STEPS / 1000:.1f} ms a step. The last step "
        f"before the profile took {hook.step_seconds[WARMUP_STEPS - 1] * 1000:.1f} ms.\n"
    )


if __name__ == "__main__":
    print_profile(sys.argv[1])
