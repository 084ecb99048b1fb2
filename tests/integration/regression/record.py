"""Runs the cases. As a module, with the names of cases, it renews their golden values."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import ROOT, words

FOLDER = Path(__file__).parent / "cases"
CASES = sorted(script.stem for script in FOLDER.glob("*.sh"))


def golden_file(case):
    return FOLDER / f"{case}.golden.json"


def run_case(case, folder, *flags):
    """Leaves `metrics.jsonl`, `stdout.log` and `tensorboard` in `folder`."""
    outputs = words(
        *("--metrics-file", folder / "metrics.jsonl", "--data-cache-path", folder / "cache"),
        *("--log-timers-to-tensorboard --tensorboard-dir", folder / "tensorboard"),
    )
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        ["bash", FOLDER / f"{case}.sh", *outputs, *words(*flags)],
        cwd=ROOT,
        env={**os.environ, "PATH": path, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    (folder / "stdout.log").write_text(done.stdout)


def compare_runs(*flags):
    """The script's exit code and what it printed."""
    command = [sys.executable, ROOT / "tools" / "compare_runs.py", *words(*flags)]
    done = subprocess.run(command, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def main(cases):
    for case in cases:
        with tempfile.TemporaryDirectory() as name:
            run_case(case, Path(name))
            code, output = compare_runs(
                Path(name, "metrics.jsonl"), "--write-golden", golden_file(case)
            )
        print(output, end="")
        if code:
            sys.exit(code)


if __name__ == "__main__":
    main(sys.argv[1:] or CASES)
