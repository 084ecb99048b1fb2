"""The lock that keeps a second job out of a --save folder, from any node. Rank 0 holds it.

`flock` reaches only one node on many network file systems. So the lock is also a lease: a file that
its holder touches every second, and that another job takes over once the touching has stopped.
"""

import fcntl
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from megatron_lite.checkpoint.durable_io import wrap_os_errors
from megatron_lite.errors import InUseError
from megatron_lite.formats.storage import is_folder, with_retries
from megatron_lite.supervision.processes import has_exited, process_identity

LEASE = ".in_use"
RENEW_SECONDS = 1.0
EXPIRY_SECONDS = 20.0


class _Lease(NamedTuple):
    text: str  # three lines: the holder in words, its `process_identity`, and a random id
    renewed: float

    def line(self, number: int) -> str:
        return (self.text.splitlines()[number:] or [""])[0]

    def holder_has_exited(self) -> bool:
        return self.text.count("\n") == 3 and has_exited(self.line(1))


class SaveLock:
    def __init__(self, root: Path, say: Callable[[str], None]) -> None:
        self._root, self._path, self._say = root, root / LEASE, say
        self._text = ""  # of this job's lease, while it holds the lock
        self._cleanup = ExitStack()

    def acquire(self) -> None:
        """Create the folder and lock it, unless that has been done. Raises InUseError."""
        if self._text:
            return
        pid = os.getpid()
        holder = f"process {pid} on {socket.gethostname()}"
        text = f"{holder}\n{process_identity(pid)}\n{uuid.uuid4().hex}\n"
        with wrap_os_errors("write to", self._root), ExitStack() as stack:
            if not is_folder(self._root):
                self._root.mkdir(parents=True, exist_ok=True)
            folder = with_retries(lambda: os.open(self._root, os.O_RDONLY), self._root)
            stack.callback(os.close, folder)
            with suppress(OSError):  # some network file systems have no locks
                try:
                    fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise self._in_use(self._read()) from None
            stack.callback(self._remove, text)
            stack.callback(os.close, descriptor := self._create_lease())
            try:
                os.write(descriptor, text.encode())
                os.fsync(descriptor)
            except OSError:
                self._path.unlink()
                raise
            released = threading.Event()
            renewer = threading.Thread(
                target=_renew, args=(descriptor, released), name="save-lock", daemon=True
            )
            renewer.start()
            stack.callback(renewer.join)
            stack.callback(released.set)
            self._text, self._cleanup = text, stack.pop_all()

    def confirm(self) -> None:
        """Raise if another job has taken over, as it may while this one is suspended."""
        if self._text and (lease := self._read()) and lease.text != self._text:
            raise InUseError(
                f"--save {self._root} has been taken over by {lease.line(0) or 'another job'}, "
                "while this job gave no sign of life. Nothing more is saved there."
            )

    def release(self) -> None:
        self._text = ""
        self._cleanup.close()

    def _create_lease(self) -> int:
        while True:
            with suppress(FileExistsError):
                return os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644)
            if (lease := self._read()) and not lease.holder_has_exited():
                self._await_expiry(lease)
            if self._read() == lease:
                self._path.unlink(missing_ok=True)

    def _await_expiry(self, lease: _Lease) -> None:
        """Return when the lease has run out or is gone. Raise as soon as it is renewed."""
        # The nodes' clocks may differ, so even a lease that looks old is watched for a while.
        remaining = min(EXPIRY_SECONDS, lease.renewed + EXPIRY_SECONDS - time.time())
        seconds = max(remaining, 5 * RENEW_SECONDS)
        self._say(
            f"--save {self._root} is locked by {lease.line(0) or 'another job'}; waiting up to "
            f"{seconds:.0f} s to see whether it is still running"
        )
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 4)
            if (now := self._read()) is None:
                return
            if now != lease:
                raise self._in_use(now)

    def _read(self) -> _Lease | None:
        def read() -> _Lease:
            with self._path.open("rb") as file:  # opening makes NFS ask the server for the time
                text = file.read(1024).decode(errors="replace")
                return _Lease(text, os.fstat(file.fileno()).st_mtime)

        try:
            return with_retries(read, self._path)
        except OSError:
            return None

    def _remove(self, text: str) -> None:
        with suppress(OSError):  # a lease that stays behind expires
            if self._path.read_bytes() == text.encode():
                self._path.unlink()

    def _in_use(self, lease: _Lease | None) -> InUseError:
        holder = f" ({lease.line(0)})" if lease and lease.line(0) else ""
        return InUseError(
            f"--save {self._root} is in use by a job that is still running{holder}; end that job, "
            "or give a new folder. Nothing was changed."
        )


def _renew(descriptor: int, released: threading.Event) -> None:
    while not released.wait(RENEW_SECONDS):
        with suppress(OSError):  # the next try may succeed
            os.utime(descriptor)
