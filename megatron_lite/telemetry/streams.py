"""Keeps a closed, full or blocked stdout or stderr from ending a run. Needs no torch."""

import atexit
import os
import select
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TextIO

PATIENCE_SECONDS = 5.0  # for the reader of a full pipe
_DESCRIPTORS = {"stdout": 1, "stderr": 2}
_NAMES = {"stdout": "standard output", "stderr": "standard error"}


class GuardedStream:
    """Stands in for `sys.stdout` or `sys.stderr`. Its writes never raise, nor wait for long."""

    def __init__(self, stream: TextIO, name: str) -> None:
        self._stream, self._name = stream, name
        self._line = ""  # for a pipe: text that waits for the end of its line
        self._dropped = self._stalled = self._warned = False
        self._descriptor, self._may_block = -1, False
        with suppress(OSError, ValueError, AttributeError):
            self._descriptor = stream.fileno()
            self._may_block = not stat.S_ISREG(os.fstat(self._descriptor).st_mode)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        if not self._may_block:
            with self._dropping_on_error():
                self._write(text)
        else:
            self._line += text
            if "\n" in text:
                self.flush()
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        text, self._line = self._line, ""
        with self._dropping_on_error():
            # A pipe that is ready takes PIPE_BUF bytes without blocking.
            size = select.PIPE_BUF if text.isascii() else select.PIPE_BUF // 10
            for start in range(0, len(text), size):
                if not self._is_ready():
                    return
                self._write(text[start : start + size])
                self._stream.flush()
            if not (self._dropped or self._stalled):
                self._stream.flush()

    def release(self) -> None:
        """End its use as a stream of `sys`. A logging handler may keep it, and gets no warning."""
        self.flush()
        self._warned = True

    def _write(self, text: str) -> None:
        if self._dropped:
            return
        try:
            self._stream.write(text)
        except UnicodeEncodeError:
            self._stream.write(text.encode("ascii", "backslashreplace").decode())

    def _is_ready(self) -> bool:
        """Wait for a reader that has fallen behind, but only once until it has caught up."""
        if self._dropped:
            return False
        poller = select.poll()
        poller.register(self._descriptor, select.POLLOUT)
        self._stalled = not poller.poll(0 if self._stalled else 1000 * PATIENCE_SECONDS)
        if self._stalled:
            self._warn("is not being read, so lines are left out until it is")
        return not self._stalled

    @contextmanager
    def _dropping_on_error(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            self._dropped = True
            if isinstance(error, OSError) and self._descriptor >= 0:
                # Python flushes what is left when it exits, and would exit with status 120.
                with suppress(OSError):
                    _point_at_null(self._descriptor)
            reason = getattr(error, "strerror", None) or str(error)
            self._warn(f"cannot be written: {reason.rstrip('.')}")

    def _warn(self, problem: str) -> None:
        if not self._warned:
            self._warned = True
            other = "stdout" if self._name == "stderr" else "stderr"
            print_safely(f"warning: {_NAMES[self._name]} {problem}. The run goes on.", other, True)


def print_safely(text: str, name: str = "stdout", quietly: bool = False) -> None:
    """Print a line with a single write, whether or not the stream is guarded already."""
    if (stream := getattr(sys, name)) is None:
        return
    if not isinstance(stream, GuardedStream):
        stream = GuardedStream(stream, name)
        stream._warned = quietly  # or two broken streams would warn of each other for ever
    stream.write(f"{text}\n")
    stream.flush()


def warn(message: str) -> None:
    print_safely(f"warning: {message}", "stderr")


@contextmanager
def guard_streams(*names: str) -> Iterator[None]:
    """Guard these streams of `sys` in a block, for the prints of hooks and libraries too."""
    _open_closed_descriptors()
    with ExitStack() as stack:
        for name in names:
            if (stream := getattr(sys, name)) is not None and not isinstance(stream, GuardedStream):
                guarded = GuardedStream(stream, name)
                setattr(sys, name, guarded)
                stack.callback(setattr, sys, name, stream)
                stack.callback(guarded.release)
        yield


def flush_safely_at_exit() -> None:
    """Keep the exit status if a stream breaks late. Call it early: those handlers run last."""
    atexit.unregister(_flush_streams)
    atexit.register(_flush_streams)


def _flush_streams() -> None:
    for name in _DESCRIPTORS:
        if (stream := getattr(sys, name)) is not None and not getattr(stream, "closed", False):
            GuardedStream(stream, name).flush()


def _open_closed_descriptors() -> None:
    """After `>&-`, the next file opened would become stdout, and get what libraries print."""
    for name, descriptor in _DESCRIPTORS.items():
        try:
            os.fstat(descriptor)
        except OSError:
            _point_at_null(descriptor)
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_WRONLY), "w", errors="replace"))
            if name == "stdout":
                warn("standard output is closed. The run goes on.")


def _point_at_null(descriptor: int) -> None:
    null = os.open(os.devnull, os.O_WRONLY)
    if null == descriptor:
        os.set_inheritable(null, True)
    else:
        os.dup2(null, descriptor)
        os.close(null)
