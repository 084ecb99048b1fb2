"""The speed-up of two single-threaded ranks over one, and of balanced pipeline stages."""

import argparse
from dataclasses import replace

from benchmarks import contenders
from benchmarks.contenders import SMALL_LLAMA, SMOLLM2, TINY, Shape
from benchmarks.harness import Contender, interleave, print_table

DP = "--overlap-grad-reduce"
PP = "--pipeline-model-parallel-size 2"
BALANCED = f"{PP} --balance-pipeline-stages"
TP = "--tensor-model-parallel-size 2"

# In both models the output layer has the FLOPs of four transformer layers. Narrow layers run less
# efficiently than the output layer, so in the second model it takes the time of fewer than four.
HEAVY_OUTPUT = [
    Shape("Llama, 4 wide layers", 4, 768, 12, 33792, ffn=2048, groups=4),
    replace(SMALL_LLAMA, name="Llama, 8 narrow layers", layers=8, vocabulary=17408),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="a part of a model's name")
    parser.add_argument("--tiny", action="store_true", help="only try the benchmark out")
    args = parser.parse_args()

    rows = []
    for shape, baseline, layouts in (
        (SMOLLM2, None, {"DP2": DP, "PP2, balanced": BALANCED}),
        (SMALL_LLAMA, None, {"TP2": TP}),
        *((shape, PP, {"PP2, balanced": BALANCED}) for shape in HEAVY_OUTPUT),
    ):
        if args.only not in shape.name:
            continue
        shape = TINY if args.tiny else shape
        against = "PP2, even" if baseline else "one rank"
        runs = [_job(name, shape, flags) for name, flags in {against: baseline, **layouts}.items()]
        results = interleave(runs, args.rounds, warmup=1)
        for name in layouts:
            result, base = results[name], results[against]
            rows.append(
                (shape.name, name, f"{result.rate:.0f}", against, f"{result.over(base):.2f}x")
            )
    print_table(("Model", "Layout", "Tokens/s", "Against", "Speed"), rows)


def _job(name: str, shape: Shape, layout: str | None) -> Contender:
    """Eight microbatches of one sequence make the global batch, whatever the layout."""
    flags = f"{shape.flags} --micro-batch-size 1 --global-batch-size 8 {layout or ''}"
    return contenders.ours(name, flags, 8 * shape.seq_length, ranks=2 if layout else 1, threads=1)


if __name__ == "__main__":
    main()
