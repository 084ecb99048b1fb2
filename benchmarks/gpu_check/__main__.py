"""Check everything that needs a GPU: speed first, then the tests.

Each part stops itself within eight minutes. Nothing is downloaded or installed. Whatever lacks a
package, fails or runs out of time is reported as such, and the rest goes on.
"""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch

from benchmarks.contenders import GPT2, LLAMA, QWEN_MOE, TINY, TINY_MOE, Shape
from benchmarks.gpu_check import kernel_profile, nccl, speed, suites
from benchmarks.gpu_check.verdicts import PASSED, Verdicts, exit_code
from benchmarks.harness import hardware, print_table

SECONDS_PER_PART = 450
MEASUREMENTS = ("speed", "profile", "peers")
PARTS = (*MEASUREMENTS, "nccl", *suites.SUITES)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of: {', '.join(PARTS)} (default: all)")
    parser.add_argument("--no-tests", action="store_true", help="only the parts that measure")
    parser.add_argument("--tiny", action="store_true", help="use tiny models, on any device")
    args = parser.parse_args(argv)
    allowed = MEASUREMENTS if args.no_tests else PARTS
    if unknown := [name for name in args.parts if name not in allowed]:
        limit = " under --no-tests" * args.no_tests
        parser.error(f"there is no part {unknown[0]!r}{limit}; choose from {', '.join(allowed)}.")
    gpus = torch.cuda.device_count()
    if not gpus and not args.tiny:
        print(
            f"error: torch {torch.__version__} sees no GPU; nothing was checked.", file=sys.stderr
        )
        return 2
    print(f"{hardware()}; {gpus} GPUs\n")

    parts = parts_for([TINY, TINY_MOE] if args.tiny else [GPT2, LLAMA, QWEN_MOE])
    results = {}
    for name in dict.fromkeys(args.parts or allowed):
        print(f"## {name}\n", flush=True)
        results[name] = parts[name](time.monotonic() + SECONDS_PER_PART)
    print("## Summary\n")
    rows = [(name, *entry) for name, verdicts in results.items() for entry in verdicts.items()]
    print_table(("Part", "Check", "Result"), rows)
    # A peer that fails, or does not finish compiling, is no fault of this project.
    return exit_code(
        verdict for _, check, verdict in rows if verdict == PASSED or speed.PEER not in check
    )


def parts_for(shapes: Sequence[Shape]) -> dict[str, Callable[[float], Verdicts]]:
    """Each part, as a function of its deadline."""
    return {
        "speed": partial(speed.run, speed.local_trials(shapes)),
        "profile": partial(kernel_profile.run, shapes),
        "peers": partial(speed.run, speed.peer_trials(shapes)),
        "nccl": nccl.run,
        **{name: partial(suites.run, suite) for name, suite in suites.SUITES.items()},
    }


if __name__ == "__main__":
    sys.exit(main())
