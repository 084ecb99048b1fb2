"""The Shakespeare recipe with experts: its loss and load under each way of balancing them.

Two of eight experts of width 256 have the FLOPs of the recipe's dense MLP, whose loss
`benchmarks.time_to_loss` gives.
"""

import argparse
from pathlib import Path

from benchmarks.harness import print_table
from benchmarks.time_to_loss import run

EXPERTS = "--num-experts 8 --moe-router-topk 2 --moe-ffn-hidden-size 256"
BALANCING = (
    "",
    "--moe-aux-loss-coeff 0.01",
    "--moe-router-score-function sigmoid --moe-router-enable-expert-bias",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="Tiny Shakespeare, as a text file or .jsonl")
    text = parser.parse_args().text

    def row(flags: str) -> tuple[str, str, str]:
        outcome = run(text, f"{EXPERTS} {flags}")
        return flags or "nothing", f"{outcome.loss:.3f}", f"{outcome.max_expert_load:.2f}"

    header = ("Balanced by", "Validation loss", "max_expert_load, last 100 steps")
    print_table(header, map(row, BALANCING))


if __name__ == "__main__":
    main()
