"""The signals that stop a run. Imports no torch, since they are caught before torch loads."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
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
        with ExitStack() as stack:
            for number in numbers if on_main_thread() else ():
                previous = signal.signal(number, self)
                # None stands for a handler installed from C, which Python cannot put back.
                stack.callback(signal.signal, number, previous or signal.SIG_DFL)
            yield


def on_main_thread() -> bool:
    """Python allows only the main thread to install signal handlers."""
    return threading.current_thread() is threading.main_thread()
