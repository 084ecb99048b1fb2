"""The parts that run test files. A test with more ranks than there are GPUs runs on the CPU."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec

from benchmarks.gpu_check.verdicts import TRAINING_NEEDS, Verdicts, missing_packages, run_processes


@dataclass(frozen=True)
class Suite:
    paths: Sequence[str]  # under tests/
    compiles: bool = False
    needs: Sequence[str] = ()
    marks: str = ""  # for pytest's -m


SUITES = {
    "kernels": Suite(
        [
            "kernels/triton/test_trials.py",
            "kernels/triton/test_kernels.py",
            "kernels/test_compiled.py",
        ],
        compiles=True,
    ),
    "jobs": Suite(["integration/test_nccl.py", "integration/test_on_a_gpu.py"], compiles=True),
    "layouts": Suite(["integration/test_layouts.py"]),
    "muon": Suite(["kernels/test_newton_schulz.py", "optim/test_muon.py"]),
    "resumes": Suite(["checkpoint/test_resume.py"], needs=["transformers"], marks="not slow"),
    "generation": Suite(
        ["generation/test_families.py"], compiles=True, needs=["transformers"], marks="not slow"
    ),
}


def run(suite: Suite, deadline: float) -> Verdicts:
    command = [sys.executable, "-m", "pytest", "-q", *(f"tests/{path}" for path in suite.paths)]
    if find_spec("xdist"):
        command += ["-n", "4"]
    if suite.marks:
        command += ["-m", suite.marks]
    environment = {}
    if not suite.compiles:  # each of its many jobs would spend longer compiling than training
        environment["TORCHDYNAMO_DISABLE"] = "1"
    skipped = missing_packages([*TRAINING_NEEDS, "pytest", "hypothesis", *suite.needs])
    return {", ".join(suite.paths): skipped or run_processes(command, [environment], deadline)}
