"""The signals that ask a run to stop. No torch here: they are caught before it is imported."""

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
    """The signals that end in a checkpoint, in the same order on every rank."""
    if not cluster.exit_signal_handler:
        return (SIGINT,)
    return tuple(dict.fromkeys((SIGINT, SIGTERM, SIGUSR1, Signals[cluster.exit_signal])))


class SignalHandler:
    """A handler that takes note and no more, until a second Ctrl-C."""

    def __init__(self) -> None:
        self.received: set[int] = set()
        self.started = time.monotonic()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if number == SIGINT and SIGINT in self.received:
            raise KeyboardInterrupt
        self.received.add(number)

    @staticmethod
    def installed() -> SignalHandler | None:
        """The log that the command began, if this run is a command's."""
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
    """Python lets no other thread handle signals."""
    return threading.current_thread() is threading.main_thread()
