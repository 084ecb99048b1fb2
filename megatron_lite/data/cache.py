"""A disk cache whose entries are folders, each built once however many processes ask for it.

An entry is built under a temporary name, synced and then renamed, so no reader sees a partial one.
A file lock keeps other processes from repeating the work, but correctness does not need it.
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

_FILE_SIZES = "manifest.json"


def cached_folder(
    root: str | Path | None, name: str, key: object, build: Callable[[Path], None]
) -> Path:
    """Return the cache entry for `key`, calling `build` to fill its folder if it is missing.

    `key` is a JSON value that holds everything the files depend on. The entry is under `root`, or
    in the user's cache folder if `root` is None or not writable.
    """
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:32]
    entries = [Path(r) / f"{name}-{digest}" for r in (root, _user_cache()) if r is not None]
    for entry in entries:
        if _is_complete(entry):
            return entry
    failures = []
    for entry in entries:
        try:
            entry.parent.mkdir(parents=True, exist_ok=True)
            with _build_lock(entry):
                if not _is_complete(entry):
                    _build_entry(entry, build)
            return entry
        except OSError as error:
            failures.append(f"{entry.parent} ({error.strerror or error})")
    raise DataError(
        f"the data cache cannot be written to {' or '.join(failures)}; give a --data-cache-path "
        "that is writable and has room."
    )


def fsync_path(path: Path) -> None:
    """Flush a file's contents, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _user_cache() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(home) / "megatron_lite"


def _is_complete(entry: Path) -> bool:
    try:
        sizes = json.loads((entry / _FILE_SIZES).read_bytes())
        return all((entry / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError, AttributeError):
        return False


@contextmanager
def _build_lock(entry: Path) -> Iterator[None]:
    with entry.with_name(f".{entry.name}.lock").open("a") as lock:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(lock, fcntl.LOCK_EX)
            # Remove what killed builders left on this host. The lock may not reach other hosts,
            # whose builders could still be running.
            for leftover in entry.parent.glob(f".{entry.name}.{socket.gethostname()}~*"):
                shutil.rmtree(leftover, ignore_errors=True)
        yield


def _build_entry(entry: Path, build: Callable[[Path], None]) -> None:
    staging = entry.with_name(f".{entry.name}.{socket.gethostname()}~{uuid.uuid4().hex}")
    staging.mkdir()
    try:
        build(staging)
        sizes = {path.name: path.stat().st_size for path in staging.iterdir()}
        (staging / _FILE_SIZES).write_text(json.dumps(sizes))
        for path in staging.iterdir():
            fsync_path(path)
        if entry.exists() and not _is_complete(entry):
            shutil.rmtree(entry, ignore_errors=True)
        try:
            staging.rename(entry)
        except OSError:
            if not _is_complete(entry):  # otherwise another builder finished first
                raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)
