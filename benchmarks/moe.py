"""A sparse model against transformers' Qwen3-MoE, and expert parallelism against one rank."""

import argparse
from dataclasses import replace

from benchmarks import contenders
from benchmarks.contenders import SMALL_QWEN_MOE, TINY_MOE, Shape
from benchmarks.harness import Contender, interleave, print_table, uses_onednn

EP = "--expert-model-parallel-size 2"  # with no spare core, overlapping the all-reduce only costs
WARMUP = 8  # steps, in which oneDNN meets most of the shapes that routing gives


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument(
        "--no-compile", action="store_true", help="leave out the slowly compiled peer"
    )
    parser.add_argument("--tiny", action="store_true", help="only try the benchmark out")
    args = parser.parse_args()
    shape = TINY_MOE if args.tiny else SMALL_QWEN_MOE
    against_transformers(shape, args.rounds, compiled=not args.no_compile)
    against_one_rank(shape, args.rounds)


def against_transformers(shape: Shape, rounds: int, compiled: bool) -> None:
    def peer(name: str, experts: str, compiles: bool = False, onednn: bool = False) -> Contender:
        its_shape = replace(shape, peer_experts=experts)
        tuned = contenders.transformers(f"transformers, {name}", its_shape, compiles, tuned=True)
        return replace(tuned, onednn=onednn)

    peers = [
        peer("eager experts", "eager"),
        peer("grouped_mm", "grouped_mm"),
        *[peer("grouped_mm, oneDNN", "grouped_mm", onednn=True)] * uses_onednn(),
        *[peer("grouped_mm, compiled", "grouped_mm", compiles=True)] * compiled,
    ]
    trainers = [contenders.ours("megatron_lite", shape.flags, shape.tokens), *peers]
    results = interleave([contenders.matmul_ceiling("ceiling"), *trainers], rounds, WARMUP)
    contenders.print_comparison(shape, [trainer.name for trainer in trainers], results)


def against_one_rank(shape: Shape, rounds: int) -> None:
    """The global batch is two microbatches, whatever the layout."""
    flags, work = f"{shape.flags} --global-batch-size {2 * shape.batch}", 2 * shape.tokens
    jobs = [
        contenders.ours("one rank", flags, work, threads=1),
        contenders.ours("EP 2", f"{flags} {EP}", work, ranks=2, threads=1),
    ]
    results = interleave(jobs, rounds, WARMUP)
    rows = (
        (
            name,
            f"{r.rate:.0f}",
            f"{r.peak_bytes / 2**20:.0f}",
            f"{r.over(results['one rank']):.2f}x",
        )
        for name, r in results.items()
    )
    print_table(("Layout", "Tokens/s", "Peak MiB of a rank", "Speed"), rows)


if __name__ == "__main__":
    main()
