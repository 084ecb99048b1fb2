"""Shell patterns of file names, in which `**` matches folders at any depth.

`glob`'s own recursion passes over a folder that it cannot list, and goes round a loop of symbolic
links 40 times.
"""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from megatron_lite.errors import ConfigError


def matching_files(flag: str, pattern: str) -> list[str]:
    """The matches in order of name. As in a shell, no wildcard matches a leading dot."""
    try:
        return sorted(set(_matches(pattern)))
    except OSError as error:
        raise ConfigError(
            f"{flag} {pattern}: {error.filename} cannot be listed: {error.strerror}."
        ) from None


def _matches(pattern: str) -> Iterator[str]:
    if not (found := re.fullmatch(r"(|.*?/)\*\*+(.*)", pattern, re.DOTALL)):
        yield from glob.glob(pattern)  # noqa: PTH207 (`Path.glob` takes no absolute pattern)
        return
    head, tail = found.groups()
    tail = (tail[1:] or "*") if tail.startswith("/") else f"*{tail}"  # `**.txt` is `**/*.txt`
    for top in glob.glob(head or "./"):  # noqa: PTH207
        for folder in _folders(top):
            names = _matches(f"{glob.escape(folder.rstrip('/'))}/{tail}")
            yield from (str(Path(name)) for name in names if not Path(name).is_dir())


def _folders(top: str) -> Iterator[str]:
    """`top` and the folders under it, each once however many links lead to it."""
    seen = set()
    for folder, below, _ in os.walk(top, onerror=_raise, followlinks=True):
        is_new = (real := os.path.realpath(folder)) not in seen
        seen.add(real)
        below[:] = sorted(name for name in below if is_new and not name.startswith("."))
        if is_new:
            yield folder


def _raise(error: OSError) -> NoReturn:
    raise error
