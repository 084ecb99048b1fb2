"""What a run returns: try two learning rates, and name the better checkpoint.

    python examples/lr_sweep.py FOLDER FLAGS...

It takes pretraining's flags, without --lr and --save. Run it again to resume.
"""

import sys
from pathlib import Path

import megatron_lite


def main(folder: str, *flags: str) -> None:
    results: list[megatron_lite.RunResult] = []
    for lr in (1e-3, 1e-2):
        save = Path(folder, f"lr-{lr}")
        result = megatron_lite.pretrain([*flags, "--lr", lr, "--save", save])
        if result.status != "finished":
            print(f"stopped at iteration {result.iteration}, with {result.checkpoint}")
            return
        results.append(result)
    best = min(results, key=lambda result: result.scores["valid"]["loss"])
    print(f"best: {best.checkpoint}, with a validation loss of {best.scores['valid']['loss']:.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
