"""`--exit-status-file`: one word that tells a batch script how the run ended."""

import fcntl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from megatron_lite.errors import ConfigError, Error, InUseError
from megatron_lite.parallel.barrier import StoreBarrier
from megatron_lite.parallel.failure import print_stderr
from megatron_lite.supervision.processes import run_with_timeout

_WRITE_SECONDS = 3  # a job may be failing because this very file system is dead


class StatusFile:
    """Writes the status, but never over that of a running job of which this one is a duplicate.

    A running job locks its file. Locks do not reach other nodes on every file system, so a file
    that says `running` is also left alone by a job that finds its --save folder in use.
    """

    def __init__(self, name: str | None, barrier: StoreBarrier) -> None:
        self._path, self._barrier = Path(name) if name else None, barrier
        self._found = "locked"  # or "running" or "free": the state in which rank 0 found the file
        self._lock = ExitStack()

    def open(self) -> None:
        """All ranks call this, since any of them may have to write `failed`."""
        with self._barrier.sync_errors():
            if self._path and self._barrier.rank == 0:
                self._found = self._lock_file(self._path)
        self._found = self._barrier.from_rank_0(self._found)

    def claim(self) -> None:
        """Write `running`. Call this once --save is locked, which shows the job is no duplicate."""
        if self._path and self._barrier.rank == 0:
            if self._found == "locked" and self._lock_file(self._path) == "locked":
                print_stderr(
                    f"warning: another running job writes --exit-status-file {self._path} too; "
                    "give each job its own."
                )
            self.write("running")
        self._found = "free"

    def write(self, status: str) -> None:
        if self._path:
            with _explain_os_error(self._path):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._path.write_text(f"{status}\n")

    def write_failure(self, error: BaseException) -> None:
        def write() -> None:
            with suppress(Error):
                self.write("failed")

        if self._found == "free" or (
            self._found == "running" and not isinstance(error, InUseError)
        ):
            run_with_timeout(write, _WRITE_SECONDS)

    def close(self) -> None:
        self._lock.close()

    def _lock_file(self, path: Path) -> str:
        """Lock the file and write `running`, if it is free. Returns the state it was found in."""
        with _explain_os_error(path):
            if not path.is_file():
                self.write("")
            if path.is_file():  # and not a device or a pipe
                file = self._lock.enter_context(path.open("r+b"))
                with suppress(OSError):  # some network file systems have no locks
                    try:
                        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    except BlockingIOError:
                        return "locked"
                if file.read(64).strip() == b"running":
                    return "running"
        self.write("running")
        return "free"


@contextmanager
def _explain_os_error(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(
            f"cannot write --exit-status-file {path}: {error.strerror}. Give a path that the "
            "first node can write to."
        ) from None
