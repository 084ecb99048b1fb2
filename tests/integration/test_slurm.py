"""The sbatch scripts themselves, scaled down, on a real SLURM of two nodes on loopback."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from megatron_lite.supervision.processes import process_identity
from tests.data.sft.chats import build_model, conversations, write_rows
from tests.integration.launchers import SCRIPT_ENVIRON
from tests.support import GOLDEN, ROOT, words

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "ss")
SEARCH_PATH = f"{os.environ['PATH']}{os.pathsep}/usr/sbin"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not all(shutil.which(program, path=SEARCH_PATH) for program in PROGRAMS),
        reason="needs the Debian packages slurm-wlm, munge and iproute2",
    ),
]

SMALL = """
    --seq-length 32 --global-batch-size 4 --log-interval 1 --distributed-backend gloo
    --tensor-model-parallel-size 2 --eval-iters 0
"""
SMALL_LLAMA = """
    --num-layers 2 --hidden-size 32 --ffn-hidden-size 64 --num-attention-heads 4
    --num-query-groups 2 --pipeline-model-parallel-size 2 --train-iters 6 --lr-warmup-iters 2
    --tokenizer-type NullTokenizer --vocab-size 1000 --padded-vocab-size 1024
"""
WARNED = "--hooks tests.integration.faults:AwaitWarning"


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


@pytest.fixture
def slurm():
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


def test_warned_jobs_requeue_and_resume_and_failing_ones_give_up(slurm, tmp_path):
    """All in one test, since most of the time is spent waiting, which the jobs can do together."""
    model, chats = tmp_path / "model", write_rows(tmp_path / "chats.jsonl", conversations(12))
    build_model(model)

    def pretrain(name, *flags, tasks=2, **environ):
        options = f"--ntasks-per-node {tasks} --gpus-per-node 1"
        script = "examples/llama3_70b.sbatch", SMALL, SMALL_LLAMA, *flags
        data = GOLDEN / "data" / "a_u16"
        return slurm.submit(tmp_path / name, options, *script, DATA=data, **environ)

    def finetune(name, *flags):
        script = "examples/sft.sbatch", SMALL, "--seq-length 128", *flags
        return slurm.submit(tmp_path / name, "--gpus-per-node 1", *script, MODEL=model, DATA=chats)

    warned = [pretrain("srun", WARNED), finetune("torchrun", WARNED)]
    for job in warned:
        slurm.warn(job)
    failing = pretrain("failing", "--pipeline-model-parallel-size 3", tasks=1, MAX_RETRIES=1)
    unbroken = [pretrain("srun-unbroken"), finetune("torchrun-unbroken")]
    freezing = "--pipeline-model-parallel-size 1 --hooks tests.integration.faults:Freeze"
    frozen = pretrain("frozen", freezing, "--hang-timeout-seconds 20", tasks=1, MAX_RETRIES=0)

    for job, whole in zip(warned, unbroken, strict=True):
        assert slurm.outcome(whole) == ("COMPLETED", 0), whole.log
        assert slurm.outcome(job) == ("COMPLETED", 1), job.log
        assert job.log.count("[exiting program after receiving SIGUSR1.]") == 1
        assert job.field("summary", "status") == ["stopped", "finished"]
        assert job.field("train", "iteration") == [1, 2, 3, 4, 5, 6]
        assert job.field("train", "loss") == whole.field("train", "loss")

    assert slurm.outcome(failing) == ("FAILED", 1), failing.log
    assert sum(line.startswith("error: ") for line in failing.log.splitlines()) == 2
    assert "has failed 2 times in a row" in failing.log

    assert slurm.outcome(frozen) == ("FAILED", 0), frozen.log
    assert f"error: rank 1 on {socket.gethostname()} at iteration 3 (training)" in frozen.log
    process = (frozen.folder / "frozen").read_text()
    assert process_identity(int(process.split()[0])) != process
