"""Reading checkpoints from a file system that fails now and then, as NFS and Lustre do."""

import os
import stat
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from megatron_lite.errors import CheckpointError, StorageError

T = TypeVar("T")

RETRY_DELAYS = (0.1, 0.2, 0.5, 1.0, 2.0, 4.0)  # in seconds
# These describe what is stored. Any other error, such as ESTALE or EIO, says nothing about it.
_NOT_THERE = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


def with_retries(read: Callable[[], T], path: Path) -> T:
    """Call `read` until the file system answers. Raises an OSError only for a missing `path`."""
    tries = 0
    while True:
        try:
            return read()
        except _NOT_THERE:
            raise
        except OSError as error:
            cause, tries = f"cannot read {path}: {error.strerror or error}", tries + 1
            if tries > len(RETRY_DELAYS):
                raise StorageError(
                    f"{cause} (tried {tries} times). That does not show it to be "
                    "damaged, so no older checkpoint is used. Check the file system and the "
                    "permissions, and run the command again."
                ) from error
        if tries == 1:
            with suppress(OSError, ValueError):
                sys.stderr.write(f"warning: {cause}; trying again\n")
        time.sleep(RETRY_DELAYS[tries - 1])


def read_stored(read: Callable[[], T], path: Path) -> T:
    """`with_retries` for a file that a checkpoint must have, so that its absence is damage."""
    try:
        return with_retries(read, path)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror or error}") from error


def read_range(path: Path, position: int, length: int) -> bytearray:
    """Read `length` bytes, or fewer at the file's end. Each attempt opens the file anew."""

    def read() -> bytearray:
        with path.open("rb") as file:
            available = max(0, os.fstat(file.fileno()).st_size - position)
            content = bytearray(min(length, available))
            file.seek(position)
            del content[file.readinto(content) :]
        return content

    return read_stored(read, path)


def is_file(path: Path) -> bool:
    """`Path.is_file`, but a failing file system is retried and raises, and never gives False."""
    return stat.S_ISREG(_mode_of(path))


def is_folder(path: Path) -> bool:
    return stat.S_ISDIR(_mode_of(path))


def real_path(path: str) -> str:
    """`os.path.realpath`, but a link that cannot be read is retried, not left unresolved."""
    try:
        return with_retries(lambda: os.path.realpath(path, strict=True), Path(path))
    except _NOT_THERE:
        return os.path.realpath(path)


def _mode_of(path: Path) -> int:
    try:
        return with_retries(path.stat, path).st_mode
    except _NOT_THERE:
        return 0
