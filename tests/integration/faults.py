"""The real command, with something going wrong on a chosen rank at a chosen moment.

`python -m tests.integration.faults FAULT COMMAND FLAGS` does the same under a real launcher.
"""

import json
import os
import random
import signal
import socket
import sys
import time
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from megatron_lite import cli
from megatron_lite.arguments.environment import read_launch
from megatron_lite.errors import DataError
from megatron_lite.supervision.processes import process_identity
from megatron_lite.supervision.signals import SignalHandler

ITERATION = 3

# For each moment, the function that the fault comes before, and the calls that count.
MOMENTS = {
    "flags": ("commands.job", "parse", lambda *_: True),
    "index": ("recipes.pretrain", "open_splits", lambda *_: True),
    "step": (
        "model.forward_step",
        "ForwardStep.forward",
        lambda self, *_: self.iteration == ITERATION,
    ),
    "eval": ("model.forward_step", "ForwardStep.forward", lambda self, *_: self.forward_only),
    "save": ("checkpoint.writer", "write_rank_file", lambda *_: True),
}


@dataclass(frozen=True)
class Fault:
    action: str  # the name of a signal, or of a method below
    rank: int | None = 1  # None: every rank
    moment: str = "step"
    seconds: float = 3600
    times: int = 1
    port: int | None = None  # meet as under srun, through a store in rank 0's process

    def __call__(self, argv):
        if self.port:
            meet_over_tcp(self.port)
        if self.rank in (None, read_launch().rank):
            self.arm()
        return cli.main(argv)

    def doze(self):
        time.sleep(self.seconds)

    def crash(self):
        raise ZeroDivisionError("a bug")

    def mistake(self):
        raise DataError("corpus.bin is missing here")

    def exhaust_memory(self):
        import torch

        torch.empty(1 << 60, dtype=torch.uint8)

    def interrupt_twice(self):
        """From a thread, as from a terminal, while the main thread runs no Python."""
        import ctypes
        import threading

        def press():
            time.sleep(0.2)  # lets the main thread enter its call; the outcome is the same if not
            for _ in range(2):
                signal.raise_signal(signal.SIGINT)  # unlike `os.kill`, two never merge into one

        threading.Thread(target=press).start()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        ctypes.CDLL(None).sleep(3600)

    def hold_the_gil(self):
        """As a long call into C does, here until some rank has printed a warning about it."""
        import ctypes

        wait = b"while grep -q '^warning: rank' /proc/$PPID/fd/2; [ $? = 1 ]; do sleep 0.2; done"
        ctypes.PyDLL(None).system(wait)

    def await_signal(self):
        print("awaiting a signal", flush=True)
        await_signal()

    def doze_after_a_signal(self):
        self.await_signal()
        print("dozing after a signal", flush=True)
        self.doze()

    def _strike(self):
        if self.action.startswith("SIG"):
            signal.raise_signal(signal.Signals[self.action])
        else:
            getattr(self, self.action)()

    def arm(self):
        module, path, counts = MOMENTS[self.moment]
        owner, (*classes, name) = import_module(f"megatron_lite.{module}"), path.split(".")
        for class_name in classes:
            owner = getattr(owner, class_name)
        original, left = getattr(owner, name), iter(range(self.times))

        def wrapper(*args, **kwargs):
            if counts(*args) and next(left, None) is not None:
                self._strike()
            return original(*args, **kwargs)

        setattr(owner, name, wrapper)


def with_sigterm(fault, argv):
    """The ranks that get past the fault, or that it spares, receive SIGTERM in the same step."""
    Fault("SIGTERM").arm()
    return fault(argv)


class AwaitWarning:
    """A hook that holds a SLURM job's first attempt until it is signalled.

    The save that follows outlasts the 30 seconds that launchers give a rank after SIGTERM.
    """

    def on_train_step_end(self, step, loss, step_time):
        if step == ITERATION and "SLURM_RESTART_COUNT" not in os.environ:
            Path(os.environ["OUT"], "waiting").touch()
            await_signal()
            Fault("doze", moment="save", seconds=32).arm()


class Freeze:
    """A hook that stops rank 1 dead."""

    def on_train_start(self, step):
        if read_launch().rank == 1:
            Path(os.environ["OUT"], "frozen").write_text(process_identity(os.getpid()))
            Fault("SIGSTOP").arm()


def await_signal():
    while not SignalHandler.installed().received:
        time.sleep(0.02)


def meet_over_tcp(port):
    """Leave the group that the tests' launcher made, so that the run must make its own."""
    import torch.distributed as dist

    dist.barrier()
    dist.destroy_process_group()
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))


def free_port():
    """Below the range from which the kernel picks, so that no connection takes it meanwhile."""
    while True:
        port = random.SystemRandom().randrange(15000, 20000)
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port


if __name__ == "__main__":
    sys.exit(Fault(**json.loads(sys.argv[1]))(sys.argv[2:]))
