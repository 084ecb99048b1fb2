"""Reads the small text files that flags name: UTF-8, or UTF-16 with a byte-order mark."""

import codecs
from pathlib import Path

from megatron_lite.errors import ConfigError


def read_text(flag: str, path: str, max_bytes: int) -> str:
    try:
        with Path(path).open("rb") as file:
            raw = file.read(max_bytes + 1)
    except OSError as error:
        raise ConfigError(f"{flag} {path} cannot be read: {error.strerror}.") from None
    if len(raw) > max_bytes:
        raise ConfigError(f"{flag} {path} is over the limit of {max_bytes // 1024} KiB.")
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        position = error.start
    else:
        position = raw.find(b"\0") if "\0" in text else -1
    if position >= 0:
        line = raw.count(b"\n", 0, position) + 1
        raise ConfigError(f"{path}:{line}: this is not UTF-8 text; save the file as UTF-8.")
    return text
