"""What the straggler detector costs a step, and how long a diagnosis of a large job takes.

The detector reports at every step here, which is its worst case.
"""

import argparse
import math
import statistics
import time

import numpy as np

from benchmarks.contenders import TINY, Shape, ours
from benchmarks.harness import hardware, interleave, print_table
from benchmarks.simulated_job import SimulatedJob
from megatron_lite.config import ParallelConfig
from megatron_lite.telemetry.stragglers.detector import WARM_UP_STEPS
from megatron_lite.telemetry.stragglers.diagnosis import MIN_STEPS, diagnose

SHAPE = Shape("GPT-2", layers=4, hidden=256, heads=4, vocabulary=4096, ffn=1024, batch=2)
LAYOUTS = {"one process": 1, "TP 2": 2}


def overhead(shape: Shape, tp: int, rounds: int) -> tuple[str, str]:
    """The step's time without the detector, and what the detector adds to it."""
    flags = f"{shape.flags} --tensor-model-parallel-size {tp} --log-interval 1"
    flags += " --metrics-file metrics.jsonl"
    contenders = [
        ours(name, flags + more, work=1, ranks=tp, threads=2 // tp)
        for name, more in (("off", ""), ("on", " --log-straggler"))
    ]
    results = interleave(contenders, rounds, warmup=WARM_UP_STEPS + MIN_STEPS)
    off, on = results["off"], results["on"]
    low, _, high = statistics.quantiles(a / b for a, b in zip(off.rates, on.rates, strict=True))
    margin = 1.57 * (high - low) / math.sqrt(rounds)  # the 95% interval of a median
    return f"{1000 / off.rate:.0f} ms", f"{off.over(on) - 1:+.1%} ± {margin:.1%}"


def diagnosis_seconds(layout: ParallelConfig) -> float:
    job = SimulatedJob(layout, slow_devices={5: 1.1})
    timings, hosts, times = job.run(40, np.random.default_rng(0)), job.hosts, []
    for _ in range(5):
        started = time.perf_counter()
        findings = diagnose(timings, layout, hosts)
        times.append(time.perf_counter() - started)
        assert [finding.ranks for finding in findings] == [(5,)]
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100, help="more of them narrow the interval")
    parser.add_argument(
        "--tiny", action="store_true", help="a trial run whose figures mean nothing"
    )
    options = parser.parse_args()
    shape, rounds = (TINY, 4) if options.tiny else (SHAPE, options.rounds)
    print(hardware(), end="\n\n")
    print_table(
        ["Layout", "Step", "Overhead of --log-straggler"],
        ([name, *overhead(shape, tp, rounds)] for name, tp in LAYOUTS.items()),
    )
    layouts = [
        ParallelConfig(tp=8, dp=dp, pp=16) for dp in ((2,) if options.tiny else (8, 32, 128))
    ]
    print_table(
        ["Ranks", "Diagnosis of 40 steps"],
        ([f"{x.world_size:,}", f"{1000 * diagnosis_seconds(x):.0f} ms"] for x in layouts),
    )


if __name__ == "__main__":
    main()
