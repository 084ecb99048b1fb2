"""Process helpers for failures: thread stacks, killing a frozen rank, and a hard exit."""

import linecache
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import NoReturn

from megatron_lite.parallel.failure import print_stderr

THREAD_NAME = "supervision"
_MAX_FRAMES = 30
_SOURCE_SECONDS = 2
_GRACE_SECONDS = 5  # for rank 0 to report alone what is likely to have stopped every rank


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
    stacks = {
        ident: [
            (frame.f_code.co_filename, line, frame.f_code.co_name)
            for frame, line in islice(traceback.walk_stack(top), _MAX_FRAMES)
        ][::-1]
        for ident, top in frames
        if names.get(ident) != THREAD_NAME
    }
    source: dict[tuple[str, int], str] = {}

    def read_source() -> None:
        for file, line, _ in chain(*stacks.values()):
            source[file, line] = linecache.getline(file, line or 0)

    run_with_timeout(read_source, _SOURCE_SECONDS)  # the code may be on a dead file system
    return "".join(
        f"Thread {names.get(ident, ident)} (most recent call last):\n"
        + "".join(traceback.format_list([(*f, source.get(f[:2], "")) for f in stack]))
        for ident, stack in stacks.items()
    ).rstrip()


def run_with_timeout(function: Callable[[], object], seconds: float) -> None:
    """Call `function` on a daemon thread, and stop waiting for it after `seconds`."""
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    thread.join(seconds)


@contextmanager
def startup_deadline(rank: int) -> Iterator[Callable[[float], None]]:
    """Yield a function that limits the block to some seconds, after which the process exits.

    It covers what precedes the rendezvous: reading the files that flags name, and importing torch.
    """
    thread, done = threading.get_ident(), threading.Event()

    def watch(seconds: float) -> None:
        if not done.wait(seconds + _GRACE_SECONDS * (rank > 0)):
            message = (
                f"error: rank {rank} on {socket.gethostname()} has not finished start-up within "
                f"{seconds:g} s. Suspect a file system that does not answer. If it is only slow, "
                "raise --startup-timeout-seconds."
            )
            run_with_timeout(lambda: print_stderr(f"{message}\n{format_stacks(thread)}"), 10)
            exit_now(1)

    try:
        yield lambda seconds: threading.Thread(
            None, watch, THREAD_NAME, [seconds], daemon=True
        ).start()
    finally:
        done.set()


def exit_now(code: int) -> NoReturn:
    """Exit without interpreter shutdown, which would wait for stuck threads and collectives."""

    def flush() -> None:
        with suppress(OSError, ValueError):
            sys.stdout.flush()

    # The flush can block: the stuck thread may be in a write, holding the stream's lock.
    with suppress(RuntimeError):  # no thread can start once the interpreter is shutting down
        run_with_timeout(flush, 1)
    os._exit(code)
