"""Step time and memory over 10,000 iterations, with every log on and evaluations along the way."""

import contextlib
import os
import resource
import statistics
import sys
import tempfile

from benchmarks.contenders import TINY
from benchmarks.harness import print_table
from megatron_lite import api
from megatron_lite.commands.process import tune_allocator
from megatron_lite.hooks import TrainingHooks

INTERVAL = 1000
LOGS = """
    --log-interval 10 --log-straggler --timing-log-level 2 --eval-interval 100 --eval-iters 2
    --metrics-file metrics.jsonl --tensorboard-dir tensorboard
"""


class IntervalStats(TrainingHooks):
    """The mean step time and the peak memory of each `INTERVAL` iterations."""

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self.rows: list[tuple[str, str, int]] = []

    def on_train_step_end(self, step: int, loss: float | None, step_time: float = 0.0) -> None:
        self.seconds.append(step_time)
        if step % INTERVAL == 0:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            mib = peak >> (20 if sys.platform == "darwin" else 10)
            milliseconds = f"{1e3 * statistics.mean(self.seconds):.1f}"
            self.rows.append((f"{step - INTERVAL + 1} to {step}", milliseconds, mib))
            self.seconds.clear()


def main() -> None:
    tune_allocator()
    stats = IntervalStats()
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        open(os.devnull, "w") as devnull,  # noqa: PTH123
        contextlib.redirect_stdout(devnull),
    ):
        api.pretrain(TINY.flags + LOGS, hooks=[stats])
    rows = stats.rows
    print_table(("Iterations", "ms a step", "Peak MiB"), [rows[1], rows[4], rows[-1]])


if __name__ == "__main__":
    main()
