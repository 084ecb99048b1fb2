"""What the log's files have in common: failures that name their flag, and safe rewriting."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from megatron_lite.errors import Error


@contextmanager
def explain_os_error(flag: str, path: str | Path, error_class: type[Error]) -> Iterator[None]:
    """Turn a failure to write under the path that `flag` gave into one message."""
    try:
        yield
    except OSError as error:
        raise error_class(
            f"{flag} {path} cannot be written: {error.strerror or error}. "
            f"Make room there, or give a path that can be written to."
        ) from error


def replace_atomically(path: Path, pieces: Iterable[bytes]) -> None:
    """Replace a file's contents, so that a kill at any moment leaves the old ones or the new."""
    path = path.resolve()  # a link stays a link
    # TensorBoard would load a leftover draft whose name still said "tfevents".
    temporary = path.with_name(f".{path.name.replace('tfevents', 'draft')}.partial")
    try:
        with temporary.open("wb") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        shutil.copymode(path, temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
