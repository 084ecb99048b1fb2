"""Wall time to the Shakespeare recipe's loss, with Muon and with a tuned Adam.

Each run is the whole of `examples/tiny_shakespeare.py`: preprocessing, start-up, training and
validation. Only optimizer and schedule flags differ. The runs take turns, and each round is
compared with its own run of the recipe.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import ROOT, print_table

RECIPE = "The recipe's Adam"
WSD = "--lr-decay-style WSD --lr-wsd-decay-style linear --min-lr 0"
CONTENDERS = {  # the recipe runs in the middle, so that both others are close to it in time
    "Muon": f"""--optimizer muon --muon-nesterov --muon-extra-scale-factor 0.2 --lr 1e-2
        --adam-beta1 0.8 --adam-beta2 0.95 --weight-decay 0.01
        --train-iters 350 --lr-warmup-iters 10 --lr-wsd-decay-iters 200 {WSD}""",
    RECIPE: "",
    "Tuned Adam": f"--lr 4e-3 --adam-beta1 0.8 --train-iters 1000 --lr-wsd-decay-iters 500 {WSD}",
}


class Outcome(NamedTuple):
    steps: int
    loss: float
    seconds: float


def run(text: Path, flags: str) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        script = ROOT / "examples" / "tiny_shakespeare.py"
        command = [sys.executable, str(script), str(text), "--output", folder, *flags.split()]
        started = time.perf_counter()
        if status := subprocess.run(command, stdout=subprocess.DEVNULL).returncode:
            sys.exit(status)
        seconds = time.perf_counter() - started
        records = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    score = [record for record in records if record["event"] == "eval"][-1]
    return Outcome(score["iteration"], score["loss"], seconds)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.time_to_loss", description=__doc__)
    parser.add_argument("text", type=Path, help="Tiny Shakespeare, as a text file or .jsonl")
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=3, metavar="N")
    args = parser.parse_args()

    outcomes: dict[str, list[Outcome]] = {name: [] for name in CONTENDERS}
    for _ in range(args.rounds):
        for name, flags in CONTENDERS.items():
            outcomes[name].append(outcome := run(args.text, flags))
            print(f"{name}: {outcome.loss:.4f} in {outcome.seconds:.1f} s", file=sys.stderr)

    def row(name: str) -> tuple[object, ...]:
        own, pairs = outcomes[name], zip(outcomes[name], outcomes[RECIPE], strict=True)
        share = statistics.median(ours.seconds / recipe.seconds for ours, recipe in pairs)
        seconds = statistics.median(each.seconds for each in own)
        return name, own[0].steps, f"{own[0].loss:.3f}", f"{seconds:.1f}", f"{share:.0%}"

    header = ("Optimizer", "Steps", "Validation loss", "Seconds", "Of the recipe's time")
    print_table(header, map(row, CONTENDERS))


if __name__ == "__main__":
    main()
