"""Process helpers for failures: thread stacks, killing a frozen rank, and a hard exit."""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

THREAD_NAME = "supervision"
_MAX_FRAMES = 30


def process_identity(pid: int) -> str:
    """An id that, unlike a pid, is unique across hosts and over time. Empty without /proc."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        started = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19]
        namespace = Path(f"/proc/{pid}/ns/pid").readlink()
    except (OSError, IndexError):
        return ""
    return f"{pid} {int(started)} {namespace} {boot}"


def has_exited(process: str) -> bool:
    """Whether the process is known to have ended. Only a process on the same host can tell."""
    if not process:
        return False
    pid, _, *place = process.split()
    return place == process_identity(os.getpid()).split()[2:] and not Path(f"/proc/{pid}").exists()


def kill_if_local(process: str) -> None:
    """SIGKILL a frozen rank on this host. It would ignore SIGTERM and keep holding its GPU."""
    if not process:
        return
    pid = int(process.split()[0])
    if pid != os.getpid() and process_identity(pid) == process:
        with suppress(OSError):
            os.kill(pid, signal.SIGKILL)


def format_stacks(first: int) -> str:
    """The stack of thread `first`, then those of the other threads, which it may be waiting for."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    frames = sorted(sys._current_frames().items(), key=lambda item: item[0] != first)
    return "".join(
        f"Thread {names.get(ident, ident)} (most recent call last):\n"
        + "".join(traceback.format_stack(frame, _MAX_FRAMES))
        for ident, frame in frames
        if names.get(ident) != THREAD_NAME
    ).rstrip()


def run_with_timeout(function: Callable[[], object], seconds: float) -> None:
    """Call `function` on a daemon thread, and stop waiting for it after `seconds`."""
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    thread.join(seconds)


def exit_now(code: int) -> NoReturn:
    """Exit without interpreter shutdown, which would wait for stuck threads and collectives."""

    def flush() -> None:
        with suppress(OSError, ValueError):
            sys.stdout.flush()

    # The flush can block: the stuck thread may be in a write, holding the stream's lock.
    with suppress(RuntimeError):  # no thread can start once the interpreter is shutting down
        run_with_timeout(flush, 1)
    os._exit(code)
