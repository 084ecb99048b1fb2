"""Run the benchmarks, one after the other. The machine should be otherwise idle.

A part that fails, or lacks its input, does not stop the others. It is listed at the end, and the
exit code is then 1.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from benchmarks.harness import hardware, print_table, uses_onednn

# Each part is a module and its arguments. A word in `INPUTS` stands for that path.
SPEED = (
    "pretrain llama --rounds 9",
    "pretrain gpt2 --rounds 9",
    "pretrain smollm2 --rounds 4",
    "moe --rounds 15",
    "attention --rounds 7",
    "sft CHATS --rounds 5",
    "lora CHATS --rounds 5",
    "dpo COMPLETIONS --rounds 3",
    "generation --rounds 5",
    "parallel --rounds 5",
    "zero_bubble --rounds 21",
    "sharding --rounds 3",
    "data",
    "checkpoint",
    "stragglers --rounds 100",
    "startup",
    "planning",
    "time_to_loss TEXT --rounds 2",
    "expert_balance TEXT",
    "kernel_counts --baseline BASELINE --list",
)
SCALE = ("data --scale", "sft CHATS --scale", "checkpoint --scale", "long_run", "supervision")
INPUTS = {
    "CHATS": "a file of conversations",
    "COMPLETIONS": "a file of prompts and completions",
    "TEXT": "Tiny Shakespeare",
    "BASELINE": "another revision's source tree",
}
MAX_SECONDS = 3600  # of one part, so that a hang does not hold up the rest
DONE = "done"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="PART", help="such as sft (default: all)")
    for name, meaning in INPUTS.items():
        parser.add_argument(f"--{name.lower()}", dest=name, type=Path, help=meaning)
    parser.add_argument("--scale", action="store_true", help="measure how costs grow with size")
    args = parser.parse_args(argv)
    parts = [part.split() for part in (SCALE if args.scale else SPEED)]
    known = list(dict.fromkeys(part[0] for part in parts))
    if unknown := [name for name in args.names if name not in known]:
        parser.error(f"there is no part {unknown[0]}; choose from {', '.join(known)}")

    print(f"{hardware()}; fp32 products go to {'oneDNN' if uses_onednn() else 'the default BLAS'}")
    print("\nEach contender is a process of its own, and they take turns at a step.")
    print("A rate is a median over rounds, and a ratio the median of each round's ratio.\n")
    rows = []
    for part in parts:
        if part[0] in (args.names or known):
            print(f"## python -m benchmarks.{shlex.join(part)}\n", flush=True)
            started = time.perf_counter()
            outcome = run_part(part, vars(args))
            rows.append((shlex.join(part), outcome, f"{time.perf_counter() - started:.0f} s"))
            print(f"({outcome}, in {rows[-1][2]})\n", flush=True)
    print_table(("Part", "Outcome", "Wall time"), rows)
    return int(any(outcome != DONE for _, outcome, _ in rows))


def run_part(part: Sequence[str], paths: Mapping[str, Path | None]) -> str:
    """Returns `DONE`, or what went wrong."""
    name, *words = part
    for word in words:
        if word in INPUTS and not ((path := paths[word]) and path.exists()):
            return f"skipped: give {INPUTS[word]}, as in `make bench {word}=PATH`"
    flags = [str(paths[word]) if word in INPUTS else word for word in words]
    command = [sys.executable, "-u", "-m", f"benchmarks.{name}", *flags]
    with subprocess.Popen(command, process_group=0) as process:
        try:
            code = process.wait(MAX_SECONDS)
        except subprocess.TimeoutExpired:
            return f"failed: not finished within {MAX_SECONDS} s"
        finally:  # contenders that outlive their part would slow the next one
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return f"failed: exit code {code}" if code else DONE


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that `run_part` cleans up
    sys.exit(main())
