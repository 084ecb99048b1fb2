"""Opens gzip, zstd, xz and bzip2 streams, which are recognised by their first bytes.

`lzma.open` and `bz2.open` take a damaged second stream for trailing garbage, and end there without
an error. Parallel compressors write many streams to a file, so this module joins them itself.
"""

import bz2
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from megatron_lite.errors import DataError

SUFFIXES = (".gz", ".zst", ".zstd", ".xz", ".bz2")
DAMAGE = (EOFError, zlib.error, gzip.BadGzipFile)
"""What reading a stream from `decompressed` raises if it is cut short or damaged."""

_CHUNK_BYTES = 2**16
# A checksum follows its data. Staying a bzip2 block ahead reports damage as such, not as a bad row.
_READ_AHEAD_BYTES = 2**21
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # or a skippable frame (pzstd)
_BZIP2 = re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)")  # a block, or the end of an empty stream


def format_suffix(path: str) -> str:
    """The suffix before any of compression, in lower case: `.csv` for `a.CSV.gz`."""
    name = Path(path.lower())
    return Path(name.stem).suffix if name.suffix in SUFFIXES else name.suffix


def decompressed(path: str, file: Any) -> Any:
    """A buffered binary file of `file`'s contents: `file` itself, if it is not compressed."""
    head = file.peek(10)
    if head.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file)
    if _ZSTD.match(head):
        chunks = _decompress(file, *_zstd_decompressor(path))
    elif head.startswith(b"\xfd7zXZ"):
        chunks = _decompress(file, lzma.LZMADecompressor, lzma.LZMAError, padding=b"\0")
    elif _BZIP2.match(head):
        chunks = _decompress(file, bz2.BZ2Decompressor, OSError)
    elif path.lower().endswith(SUFFIXES) and not _may_be_uncompressed(path, head):
        raise EOFError("it does not start as a compressed file does")
    else:
        return file
    return io.BufferedReader(_ReadAhead(chunks), _CHUNK_BYTES)


def _may_be_uncompressed(path: str, head: bytes) -> bool:
    """Browsers unpack a download and keep its name. A failed one is empty, or starts with noise.

    An empty .gz has no rows, as in the first release, and its reader warns of that.
    """
    least = 0 if path.lower().endswith(".gz") else 10
    is_text = not re.search(b"[\x01-\x08\x0e-\x19]|\0{4}", head[:64])
    return head.startswith((b"PAR1", b"ARROW1")) or (is_text and len(head) >= least)


def _zstd_decompressor(path: str) -> tuple[Callable[[], Any], type[Exception]]:
    try:
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd
    except ImportError:
        raise DataError(
            f"{path} is compressed with zstd, which needs a package: pip install backports.zstd"
        ) from None
    window = zstd.DecompressionParameter.window_log_max  # by default too small for `zstd --long`
    return lambda: zstd.ZstdDecompressor(options={window: window.bounds()[1]}), zstd.ZstdError


def _decompress(
    file: Any, new_decompressor: Callable[[], Any], failure: type[Exception], padding: bytes = b""
) -> Iterator[bytes]:
    """Yield the contents of all streams. Any other byte is damage, but for `padding` after one."""
    data = b""
    while data := data or file.read1(_CHUNK_BYTES):
        if not (data := data.lstrip(padding)):
            continue
        decompressor = new_decompressor()
        while not decompressor.eof:
            if decompressor.needs_input and not (data := data or file.read1(_CHUNK_BYTES)):
                raise EOFError("it ends inside a compressed stream")
            try:
                chunk, data = decompressor.decompress(data, _CHUNK_BYTES), b""
            except failure as error:
                raise EOFError(str(error)) from None
            if chunk:
                yield chunk
        data = decompressor.unused_data


class _ReadAhead(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._ready = chunks, bytearray()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while len(self._ready) < _READ_AHEAD_BYTES and (chunk := next(self._chunks, b"")):
            self._ready += chunk
        count = min(len(buffer), len(self._ready))
        buffer[:count] = self._ready[:count]
        del self._ready[:count]
        return count
