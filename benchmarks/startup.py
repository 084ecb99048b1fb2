"""Start-up time to the first step of a tiny model, beside that of a minimal torch program."""

import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks.contenders import TINY
from benchmarks.harness import ROOT, print_table

ROUNDS = 5
PRETRAIN = [str(ROOT / "pretrain_gpt.py")]
BASELINE = "import torch; torch.optim.AdamW([torch.zeros(1, requires_grad=True)]); print('built')"

# Each command, and the text in its output at which the clock stops.
COMMANDS = {
    "import torch and build an optimizer": (["-c", BASELINE], "built"),
    "pretrain, to the first step": (
        [*PRETRAIN, *TINY.flags.split(), "--train-iters", "1", "--log-interval", "1"],
        "lm loss:",
    ),
}


def main() -> None:
    rounds = [[seconds_until(*command) for command in COMMANDS.values()] for _ in range(ROUNDS)]
    medians = (f"{statistics.median(times):.2f}" for times in zip(*rounds, strict=True))
    print_table(("Command", "Seconds"), zip(COMMANDS, medians, strict=True))


def seconds_until(arguments: list[str], marker: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        command = [sys.executable, "-u", *arguments]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=folder) as process:
            assert process.stdout is not None
            seen = [time.perf_counter() for line in process.stdout if marker in line]
        if process.returncode:
            raise SystemExit(f"{' '.join(command)} failed")
        return seen[0] - started


if __name__ == "__main__":
    main()
