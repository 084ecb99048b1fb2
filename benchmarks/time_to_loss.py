"""Wall time to the Shakespeare recipe's loss, with Muon and with a tuned Adam.

Each run is `examples/tiny_shakespeare.py`, and only optimizer and schedule flags differ. The job's
time is the trainer's own wall clock: start-up, training and validation. The script's adds
preprocessing and imports. The runs take turns, and each round has its own run of the recipe.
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
    "Muon": f"""--optimizer muon --muon-nesterov --muon-extra-scale-factor 0.2 --lr 1.3e-2
        --muon-num-ns-steps 3 --muon-coefficient-type polar_express
        --adam-beta1 0.8 --adam-beta2 0.95 --weight-decay 0.01
        --train-iters 335 --lr-warmup-iters 0 --lr-wsd-decay-iters 180 {WSD}""",
    RECIPE: "",
    "Tuned Adam": f"--lr 4e-3 --adam-beta1 0.8 --train-iters 1000 --lr-wsd-decay-iters 500 {WSD}",
}


class Outcome(NamedTuple):
    steps: int
    loss: float
    job_seconds: float
    script_seconds: float
    max_expert_load: float | None  # over the last log interval


def run(text: Path, flags: str) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        script = ROOT / "examples" / "tiny_shakespeare.py"
        command = [sys.executable, str(script), str(text), "--output", folder, *flags.split()]
        started = time.perf_counter()
        if status := subprocess.run(command, stdout=subprocess.DEVNULL).returncode:
            sys.exit(status)
        seconds = time.perf_counter() - started
        records = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    last = {record["event"]: record for record in records}
    score, load = last["eval"], last["train"].get("max_expert_load")
    return Outcome(score["iteration"], score["loss"], last["summary"]["wall_s"], seconds, load)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.time_to_loss", description=__doc__)
    parser.add_argument("text", type=Path, help="Tiny Shakespeare, as a text file or .jsonl")
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=2, metavar="N")
    args = parser.parse_args()

    run(args.text, "--train-iters 2 --lr-warmup-iters 0")  # or the first would find the disk cold
    outcomes: dict[str, list[Outcome]] = {name: [] for name in CONTENDERS}
    for _ in range(args.rounds):
        for name, flags in CONTENDERS.items():
            outcomes[name].append(outcome := run(args.text, flags))
            print(f"{name}: {outcome}", file=sys.stderr)

    def cell(name: str, clock: str) -> str:
        own, recipe = ([getattr(each, clock) for each in outcomes[n]] for n in (name, RECIPE))
        share = statistics.median(a / b for a, b in zip(own, recipe, strict=True))
        return f"{statistics.median(own):.1f} s, {share:.0%}"

    def row(name: str) -> tuple[object, ...]:
        first, times = outcomes[name][0], (cell(name, c) for c in ("job_seconds", "script_seconds"))
        return name, first.steps, f"{first.loss:.3f}", *times

    header = ("Optimizer", "Steps", "Validation loss", "The job", "The whole script")
    print_table(header, map(row, CONTENDERS))


if __name__ == "__main__":
    main()
