"""Notices when a data file changes under a running job, and names it.

Reads are system calls, not a memory map, whose pages past the end of a truncated file kill the
process with SIGBUS.
"""

import hashlib
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from megatron_lite.arguments.environment import read_launch
from megatron_lite.errors import DataError, Error

_SAMPLED_BLOCKS, _SAMPLED_BLOCK_BYTES = 64, 2**16  # checkpoints store hashes of these


class WatchedFile:
    """An open file that must keep the contents that it was opened with. Opening raises OSError."""

    def __init__(self, path: str) -> None:
        self.path, self.descriptor = path, os.open(path, os.O_RDONLY)
        self.close = weakref.finalize(self, os.close, self.descriptor)
        self._status = os.fstat(self.descriptor)
        self.size = self._status.st_size
        self._digest = self._sample_digest()
        self._is_replaced = False

    @classmethod
    def by_path(cls, path: str) -> "WatchedFile":
        """Watch a file that its reader reopens each time. Only `check_path` can be called."""
        try:
            file = cls(path)
        except OSError as error:
            raise DataError(f"{path} cannot be read: {error.strerror}.") from None
        file.close()
        return file

    def read(self, start: int, count: int) -> bytes:
        try:
            data = os.pread(self.descriptor, count, start)
        except OSError as error:
            raise self._unreadable(error) from None
        if not data and count:
            raise self._changed("was cut short")
        return (
            data if len(data) == count else data + self.read(start + len(data), count - len(data))
        )

    def sample(self) -> Iterator[bytes]:
        """4 MiB spread over the file, which cover a file that is no larger."""
        last = max(0, self.size - _SAMPLED_BLOCK_BYTES)
        for block in range(_SAMPLED_BLOCKS if last else 1):
            start = last * block // (_SAMPLED_BLOCKS - 1)
            yield self.read(start, min(self.size, _SAMPLED_BLOCK_BYTES))

    def check(self) -> None:
        """Raise if the open file has been written to. It costs one `fstat` until then."""
        try:
            status = os.fstat(self.descriptor)
        except OSError as error:
            raise self._unreadable(error) from None
        if _stamp(status) != _stamp(self._status):
            self._check_same(status, self._sample_digest() if status.st_size == self.size else b"")
            self._warn_if_replaced()
            self._status = status

    def check_path(self) -> None:
        """Raise if opening the path again would give other contents, or none."""
        try:
            status = Path(self.path).stat()
            if _stamp(status) != _stamp(self._status):
                self._check_same(status, WatchedFile(self.path)._digest)
        except FileNotFoundError:
            raise self._changed("was removed") from None
        except OSError as error:
            raise self._unreadable(error) from None

    def _warn_if_replaced(self) -> None:
        """The open file outlives its name, so the run is sound. Only a resume would not be."""
        try:
            self.check_path()
        except DataError:
            if not self._is_replaced and read_launch().local_rank == 0:
                with suppress(OSError, ValueError):
                    sys.stderr.write(
                        f"WARNING: {self.path} was replaced, moved or removed. This job goes on "
                        "reading the file that it opened, and a resume will need that file too\n"
                    )
            self._is_replaced = True

    def _check_same(self, status: os.stat_result, digest: bytes) -> None:
        if status.st_size != self.size:
            raise self._changed(f"went from {self.size:,} to {status.st_size:,} bytes")
        if digest != self._digest:
            raise self._changed("got other contents")
        # A new mode or link is harmless. So is a `touch`, but only the contents can prove one.
        is_covered = self.size <= _SAMPLED_BLOCKS * _SAMPLED_BLOCK_BYTES
        if not is_covered and status.st_mtime_ns != self._status.st_mtime_ns:
            raise self._changed("was written to or touched")

    def _sample_digest(self) -> bytes:
        return hashlib.sha256(b"".join(self.sample())).digest()

    def _changed(self, how: str) -> DataError:
        return DataError(
            f"{self.path} {how} while it was in use. Put the original back if its contents have "
            "changed, and run the command again; give new data a new name."
        )

    def _unreadable(self, error: OSError) -> DataError:
        return DataError(f"{self.path} cannot be read: {error.strerror}.")


@contextmanager
def unchanged(
    files: Iterable[WatchedFile], check: Callable[[WatchedFile], None] = WatchedFile.check
) -> Iterator[None]:
    """Raise unless the files stay the same from before a block that reads them until after it."""
    files = list(files)

    def check_all() -> None:
        for file in files:
            check(file)

    check_all()
    try:
        yield
    except (Error, IndexError, ValueError):  # a changed file can explain any of these
        check_all()
        raise
    check_all()


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    # The ctime is included because, unlike the mtime, no program can set it back.
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
