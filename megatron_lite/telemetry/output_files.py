"""Helpers for the log's files: write errors that name their flag, and atomic rewrites."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from megatron_lite.errors import ConfigError


@contextmanager
def explain_os_error(flag: str, path: str | Path) -> Iterator[None]:
    """Turn an OSError in the block into a ConfigError that names the flag and its path."""
    try:
        yield
    except OSError as error:
        raise ConfigError(
            f"{flag} {path} cannot be written: {error.strerror or error}. "
            f"Make room there, or give a path that can be written to."
        ) from error


def replace_atomically(path: Path, pieces: Iterable[bytes]) -> None:
    """Replace a file's contents. A kill at any moment leaves either the old or the new ones."""
    path = path.resolve()  # replace a symlink's target, not the symlink
    temporary = path.with_name(f".{path.name}.partial")
    try:
        with temporary.open("wb") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        shutil.copymode(path, temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
