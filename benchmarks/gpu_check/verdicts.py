"""What a check can come to, and running the processes of one within a deadline."""

from __future__ import annotations

import os
import signal
import subprocess
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec

from benchmarks.harness import ROOT

Verdicts = dict[str, str]
"""By the name of the check. Each starts with one of the four words below, and may give a reason."""

PASSED, FAILED, SKIPPED, UNFINISHED = "passed", "failed", "skipped", "unfinished"
OUT_OF_TIME = f"{UNFINISHED}: out of time"
TRAINING_NEEDS = ("numpy", "safetensors", "tqdm")


def exit_code(verdicts: Iterable[str]) -> int:
    """0 only if something passed, and everything else was skipped."""
    words = {verdict.partition(":")[0] for verdict in verdicts}
    return int(words - {SKIPPED} != {PASSED})


def missing_packages(packages: Iterable[str]) -> str | None:
    """The verdict for a check that cannot run, if any of `packages` is absent."""
    absent = [name for name in packages if find_spec(name) is None]
    return f"{SKIPPED}: {', '.join(absent)} not installed" if absent else None


def run_processes(
    command: Sequence[str],
    environments: Sequence[Mapping[str, str]],
    deadline: float,
    quiet: bool = False,
) -> str:
    """Run `command` once for each set of extra variables, all at once, and give one verdict.

    The first failure ends the others. No child outlives the call: it would hold on to the GPU.
    """
    if time.monotonic() >= deadline:
        return OUT_OF_TIME
    processes = [
        subprocess.Popen(
            command,
            cwd=ROOT,
            env={**os.environ, "HF_HUB_OFFLINE": "1", **environment},
            stdout=subprocess.DEVNULL if quiet else None,
            start_new_session=True,
        )
        for environment in environments
    ]
    try:
        while time.monotonic() < deadline:
            codes = [process.poll() for process in processes]
            if any(codes):
                return f"{FAILED}: see the output above"
            if None not in codes:
                return PASSED
            time.sleep(0.1)
        processes[0].send_signal(signal.SIGINT)  # so that it prints how far it got
        with suppress(subprocess.TimeoutExpired):
            processes[0].wait(5)
        return OUT_OF_TIME
    finally:
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
