"""`python -m benchmarks.tracing TREE FLAGS...` prints each job's kernels, as a line of JSON.

Each FLAGS is one pretraining job. Its second step is traced: the first one has start-up in it.
"""

import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from io import StringIO
from pathlib import Path

import torch

from benchmarks.tracing import Kernel, fake_cuda
from benchmarks.tracing.tracer import tracing
from benchmarks.tracing.triton_kernels import tracing_triton


def trace_step(flags: str) -> list[Kernel]:
    import megatron_lite

    step_ends = []

    class MarkSteps(megatron_lite.TrainingHooks):
        def on_train_step_end(self, step: int, loss: float | None, step_time: float = 0.0) -> None:
            step_ends.append(len(tracer.kernels))

    torch.compiler.reset()  # as in a process of its own
    with tracing() as tracer, tracing_triton(tracer), redirect_stdout(StringIO()) as log:
        megatron_lite.pretrain(f"{flags} --exit-interval 2", hooks=[MarkSteps()])
    # A job that fell back to slower kernels would be counted under the wrong name.
    if "is not used" in log.getvalue():
        sys.exit(f"error: the traced job did not take the CUDA path:\n{log.getvalue()}")
    return tracer.kernels[step_ends[0] : step_ends[1]]


if __name__ == "__main__":
    fake_cuda.install(Path(sys.argv[1]))
    for job in sys.argv[2:]:
        print(json.dumps([asdict(kernel) for kernel in trace_step(job)]), flush=True)
