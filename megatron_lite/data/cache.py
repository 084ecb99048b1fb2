"""Folders of derived files that are built once, however many processes ask for them at a time.

An entry is built under a temporary name and renamed when it is durable, so that nobody reads half
of one. A lock spares the other processes on that disk the same work; nothing depends on it.
"""

import fcntl
import hashlib
import json
import os
import shutil
import socket
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from megatron_lite.errors import DataError

_MANIFEST = "manifest.json"


def cached_folder(
    root: str | Path | None, name: str, key: object, build: Callable[[Path], None]
) -> Path:
    """The folder that `build` has filled for `key`: JSON that says all that the files depend on.

    It lies under `root`, or in the user's cache folder if `root` is None or cannot be written.
    """
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:32]
    entries = [Path(r) / f"{name}-{digest}" for r in (root, _user_cache()) if r is not None]
    for entry in entries:
        if _is_whole(entry):
            return entry
    failures = []
    for entry in entries:
        try:
            entry.parent.mkdir(parents=True, exist_ok=True)
            with _turn_to_build(entry):
                if not _is_whole(entry):
                    _build(entry, build)
            return entry
        except OSError as error:
            failures.append(f"{entry.parent} ({error.strerror or error})")
    raise DataError(
        f"the data cache cannot be written to {' or '.join(failures)}; give a --data-cache-path "
        "that is writable and has room."
    )


def make_durable(path: Path) -> None:
    """Wait until a file, or the names in a folder, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _user_cache() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(home) / "megatron_lite"


def _is_whole(entry: Path) -> bool:
    try:
        sizes = json.loads((entry / _MANIFEST).read_bytes())
        return all((entry / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError, AttributeError):
        return False


@contextmanager
def _turn_to_build(entry: Path) -> Iterator[None]:
    with entry.with_name(f".{entry.name}.lock").open("a") as lock:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(lock, fcntl.LOCK_EX)
            # Left by builders that were killed. A lock may hold only on this host, so those of
            # other hosts could still be at work.
            for leftover in entry.parent.glob(f".{entry.name}.{socket.gethostname()}~*"):
                shutil.rmtree(leftover, ignore_errors=True)
        yield


def _build(entry: Path, build: Callable[[Path], None]) -> None:
    draft = entry.with_name(f".{entry.name}.{socket.gethostname()}~{uuid.uuid4().hex}")
    draft.mkdir()
    try:
        build(draft)
        sizes = {path.name: path.stat().st_size for path in draft.iterdir()}
        (draft / _MANIFEST).write_text(json.dumps(sizes))
        for path in draft.iterdir():
            make_durable(path)
        if entry.exists() and not _is_whole(entry):
            shutil.rmtree(entry, ignore_errors=True)
        try:
            draft.rename(entry)
        except OSError:
            if not _is_whole(entry):  # else another builder was first, with the same result
                raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
