"""The zero-bubble schedule against 1F1B: two real stages, and simulated pipelines up to PP 16."""

import argparse
import statistics
from dataclasses import replace

from benchmarks import contenders
from benchmarks.contenders import TINY, Shape
from benchmarks.harness import Contender, Turn, interleave, print_table
from benchmarks.pipeline_simulator import simulated_bubble

MICROBATCHES = 4
# The small vocabulary keeps the two stages level.
SHAPE = Shape(
    "Llama, 2 layers of width 768", 2, 768, 12, 256, ffn=2048, groups=4, seq_length=128, batch=8
)
SCHEDULES = ("1f1b", "zero-bubble")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--only-simulate", action="store_true")
    parser.add_argument("--tiny", action="store_true", help="only try the benchmark out")
    args = parser.parse_args()
    if not args.only_simulate:
        measure(replace(TINY, batch=1) if args.tiny else SHAPE, args.rounds)
    simulate()


def measure(shape: Shape, rounds: int) -> None:
    batch = MICROBATCHES * shape.batch
    flags = f"""{shape.flags} --global-batch-size {batch} --untie-embeddings-and-output-weights
        --pipeline-model-parallel-size 2 --pipeline-schedule"""
    jobs = [
        contenders.ours(name, f"{flags} {name}", batch * shape.seq_length, ranks=2, threads=1)
        for name in SCHEDULES
    ]
    # Cores that slow each other down give back some of what a busier pipeline gains.
    cores = [Contender(f"{n} busy", _multiply, ranks=n, threads=1, onednn=True) for n in (1, 2)]
    results = interleave([*jobs, *cores], rounds)
    alone, both = results.pop("1 busy"), results.pop("2 busy")
    print(f"{shape.name}; {MICROBATCHES} microbatches of {shape.tokens} tokens\n")
    print_table(
        ("Schedule", "Tokens/s", "Speed", "Peak resident memory"),
        [
            (
                name,
                f"{r.rate:.0f}",
                f"{r.over(results['1f1b']):.3f}x",
                f"{r.peak_bytes / 2**20:.0f} MiB",
            )
            for name, r in results.items()
        ],
    )
    ratios = [b / a for a, b in zip(*(results[name].rates for name in SCHEDULES), strict=True)]
    low, _, high = statistics.quantiles(ratios * 2)  # twice, since it refuses a single round
    print(f"The middle half of the rounds' ratios is from {low:.2f}x to {high:.2f}x.")
    print(f"A product takes {alone.over(both):.2f}x as long while the other core is busy.\n")


def _multiply(turn: Turn) -> None:
    import torch

    x = torch.randn(1024, 1024)
    while True:
        for _ in range(6):
            x @ x
        turn(1)


def simulate() -> None:
    """Weight gradients are a third of the work, or a fifth where fewer of them are deferred."""
    variants = ((1, 0), (1, 1 / 3), (1, 1 / 5), (2, 0), (2, 1 / 3))
    rows = []
    for pp in (2, 4, 8, 16):
        for count in (pp, 2 * pp, 4 * pp):
            bubbles = (simulated_bubble(pp, v, count, [share] * pp) for v, share in variants)
            rows.append((pp, count, *(f"{bubble:.1%}" for bubble in bubbles)))
    zero_bubble = ("Zero-bubble, 1/3 deferred", "Zero-bubble, 1/5 deferred")
    interleaved = ("1F1B, 2 chunks", "Zero-bubble, 2 chunks, 1/3 deferred")
    print_table(("PP", "Microbatches", "1F1B", *zero_bubble, *interleaved), rows)


if __name__ == "__main__":
    main()
