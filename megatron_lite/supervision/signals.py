"""The signals that stop a run. Imports no torch, since they are caught before torch loads."""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from signal import SIGINT, SIGTERM, SIGUSR1, Signals
from types import FrameType

from megatron_lite.config import ClusterConfig


def stop_signals(cluster: ClusterConfig) -> tuple[Signals, ...]:
    """The signals that cause a checkpoint and an exit, in the same order on every rank."""
    if not cluster.exit_signal_handler:
        return (SIGINT,)
    return tuple(dict.fromkeys((SIGINT, SIGTERM, SIGUSR1, Signals[cluster.exit_signal])))


class SignalHandler:
    """Records the signals received. Only a second Ctrl-C interrupts the program."""

    def __init__(self) -> None:
        self.received: set[int] = set()
        self.started = time.monotonic()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if number == SIGINT and SIGINT in self.received:
            raise KeyboardInterrupt
        self.received.add(number)

    @staticmethod
    def installed() -> SignalHandler | None:
        """The handler that the command line installed, or None under the Python API."""
        handler = signal.getsignal(SIGINT)
        return handler if isinstance(handler, SignalHandler) else None

    @contextmanager
    def catching(self, numbers: Iterable[Signals]) -> Iterator[None]:
        _reset_in_forked_children()
        with ExitStack() as stack:
            for number in numbers if on_main_thread() else ():
                previous = signal.signal(number, self)
                # None stands for a handler installed from C, which Python cannot put back.
                stack.callback(signal.signal, number, previous or signal.SIG_DFL)
            yield


@cache
def _reset_in_forked_children() -> None:
    """Keep the signals of a forked child, such as a hook's worker, from reaching this process.

    The child inherits the watchdog's wakeup pipe, and the handlers. Its SIGTERM must end it, as
    `Pool.terminate` expects. It goes on ignoring the others, which are meant for the ranks but
    which SLURM and terminals send to their children too.
    """
    forking = threading.local()

    def block() -> None:  # or a signal could arrive before the child has been reset
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def reset() -> None:
        if isinstance(signal.getsignal(SIGINT), SignalHandler):  # a run is under way
            signal.set_wakeup_fd(-1)
        if isinstance(signal.getsignal(SIGTERM), SignalHandler):
            signal.signal(SIGTERM, signal.SIG_DFL)
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=reset)


def on_main_thread() -> bool:
    """Python allows only the main thread to install signal handlers."""
    return threading.current_thread() is threading.main_thread()
