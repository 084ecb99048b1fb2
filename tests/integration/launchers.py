"""Starting jobs in fresh interpreters, under the real torchrun or from the example scripts."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.integration.faults import free_port
from tests.support import ROOT, TINY_JOB, words

ENVIRON = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
# The example scripts call `python` and `torchrun` by name.
SCRIPT_ENVIRON = {
    name: value for name, value in os.environ.items() if not name.startswith("SLURM_")
} | {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "HF_HUB_OFFLINE": "1",
}


def torchrun(*script, ranks=2):
    place = f"--nproc-per-node {ranks} --master-addr 127.0.0.1 --master-port {free_port()}"
    return [sys.executable, "-m", "torch.distributed.run", *place.split(), *script]


def processes_of(folder):
    """Those whose command line names this test's own folder."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if os.fsencode(folder / "cache") in path.read_bytes().split(b"\0"):
                found.append(int(path.parent.name))
    return found


@contextmanager
def started(command, folder, *flags, **environ):
    flags = words(
        TINY_JOB, "--distributed-backend gloo --data-cache-path", folder / "cache", *flags
    )
    with (folder / "output").open("w") as output:
        process = subprocess.Popen(
            [*command, *flags], cwd=ROOT, env=ENVIRON | environ, stdout=output, stderr=output
        )
    try:
        yield process
        process.wait(180)
        assert processes_of(folder) == []
    finally:
        for pid in processes_of(folder):
            os.kill(pid, signal.SIGKILL)
        process.wait()


def run(command, folder, *flags, **environ):
    with started(command, folder, *flags, **environ) as process:
        pass
    return process.returncode, (folder / "output").read_text()
