"""A real SLURM of two nodes on loopback, and its jobs."""

import json
import os
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.integration.launchers import SCRIPT_ENVIRON
from tests.support import ROOT, words

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "ss")
SEARCH_PATH = f"{os.environ['PATH']}{os.pathsep}/usr/sbin"


@dataclass(frozen=True)
class Job:
    id: str
    folder: Path

    @property
    def log(self):
        path = self.folder / "log"
        return path.read_text() if path.exists() else ""

    def field(self, event, key):
        records = map(json.loads, (self.folder / "metrics.jsonl").read_text().splitlines())
        return [record[key] for record in records if record["event"] == event]


@dataclass(frozen=True)
class Slurm:
    environ: dict

    def __call__(self, *command, **environ):
        environ = self.environ | {name: str(value) for name, value in environ.items()}
        return subprocess.check_output(words(*command), cwd=ROOT, env=environ, text=True).strip()

    def submit(self, folder, options, script, *flags, **environ):
        folder.mkdir()
        sbatch = "sbatch --parsable --nodes 2 --cpus-per-task 1 --output", folder / "log", options
        flags = (*flags, "--data-cache-path", folder / "cache")
        return Job(self(*sbatch, script, *flags, OUT=folder, **environ), folder)

    def wait(self, condition, job):
        deadline = time.monotonic() + 600
        while not condition():
            assert time.monotonic() < deadline, job.log
            time.sleep(0.5)

    def is_over(self, job):
        return job.id not in self("squeue --noheader --format %A").split()

    def warn(self, job):
        self.wait(lambda: (job.folder / "waiting").exists() or "error" in job.log, job)
        self("scancel --signal USR1", job.id)

    def outcome(self, job):
        self.wait(lambda: self.is_over(job), job)
        facts = dict(w.partition("=")[::2] for w in self("scontrol show job", job.id).split())
        return facts["JobState"], int(facts["Restarts"])


@contextmanager
def local_slurm():
    if not all(shutil.which(program, path=SEARCH_PATH) for program in PROGRAMS):
        pytest.skip("needs the Debian packages slurm-wlm, munge and iproute2")
    script = ROOT / "tests" / "local-slurm"
    # Its sockets need a short path.
    with tempfile.TemporaryDirectory(prefix="slurm", dir="/tmp") as folder:
        exports = subprocess.check_output(["bash", script, "up", folder], text=True)
        try:
            lines = exports.replace("export ", "").splitlines()
            yield Slurm(
                SCRIPT_ENVIRON | {"OMP_NUM_THREADS": "1"} | dict(s.split("=", 1) for s in lines)
            )
        finally:
            subprocess.run(["bash", script, "down", folder], check=True)
