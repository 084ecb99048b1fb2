"""Run every benchmark, one after the other. The machine should be otherwise idle."""

import argparse
import subprocess
import sys
from importlib import import_module
from pathlib import Path

from benchmarks.harness import hardware

SPEED = (
    "pretrain",
    "moe",
    "attention",
    "sft",
    "lora",
    "dpo",
    "generation",
    "parallel",
    "zero_bubble",
    "sharding",
    "data",
    "checkpoint",
    "stragglers",
    "startup",
    "planning",
    "time_to_loss",
)
COUNTS = ("kernel_counts",)
SCALE = ("data", "sft", "checkpoint", "long_run", "supervision")
HAVE_SCALE_FLAG = ("data", "sft", "checkpoint")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--chats", type=Path, help="conversations, for the fine-tuning benchmarks")
    parser.add_argument("--text", type=Path, help="Tiny Shakespeare, for the time to a loss")
    parser.add_argument("--scale", action="store_true", help="measure how costs grow with size")
    args = parser.parse_args()

    print(f"{hardware()}\n\nEach contender is a process of its own, and they take turns at a step.")
    print("A rate is a median over rounds, and a ratio the median of each round's ratio.\n")
    for name in SCALE if args.scale else (*SPEED, *COUNTS):
        module = f"benchmarks.{name}"
        print(f"## {str(import_module(module).__doc__).splitlines()[0]}\n", flush=True)
        flags = ["--scale"] if args.scale and name in HAVE_SCALE_FLAG else []
        if name in ("sft", "lora", "dpo"):
            if not (args.chats and args.chats.is_file()):
                print("Skipped: give a file of conversations, as in `make bench CHATS=FILE`.\n")
                continue
            flags.append(str(args.chats))
        if name == "time_to_loss":
            if not (args.text and args.text.is_file()):
                print("Skipped: give Tiny Shakespeare, as in `make bench TEXT=FILE`.\n")
                continue
            flags.append(str(args.text))
        subprocess.run([sys.executable, "-m", module, *flags], check=True)


if __name__ == "__main__":
    main()
