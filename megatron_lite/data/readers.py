"""Opens a user's data file, finds its compression, encoding and format, and streams its records.

Splitting a file into records is separate from parsing them, so that workers can do the parsing and
a caller can skip a bad row. The iterator itself raises only errors that hide the next record, such
as a truncated gzip stream.
"""

import io
import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from megatron_lite.data import arrow
from megatron_lite.data.compression import DAMAGE, decompressed, format_suffix
from megatron_lite.data.records import Record
from megatron_lite.data.text_formats import (
    BLANKS,
    READ_SIZE,
    TextDocuments,
    csv_rows,
    json_records,
    plain_text,
)
from megatron_lite.errors import DataError

MAX_BLANK_LINES, MAX_BLANK_BYTES = 2**20, 2**27  # in a stretch that has next to nothing else

STDIN = "-"
JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
CSV_SUFFIXES = (".csv", ".tsv")
TEXT_SUFFIXES = (".txt", ".text")

_HEAD_BYTES = 512  # enough to recognise every format
_FILLER_BYTES = b' \t\r\n\0\x1a,;|"\xef\xbb\xbf\xfe\xff'  # all that the readers skip
_FILLER_BYTES += "\v\f\x85\xa0\u200b\u3000".encode()  # and other lines that look blank
_JSON_START = re.compile(rf"[{BLANKS}\r]*(\{{\s*[\"}}]|\[\s*[{{\]])")
_OTHER_FORMATS = {
    rb"PK\x03\x04": "a zip archive or a spreadsheet; unpack it, or save it as CSV",
    rb"(?s).{257}ustar(\x0000|  \0)": "a tar archive; unpack it, and give its folder",
    rb"7z\xbc\xaf|\x04\x22\x4d\x18": "compressed with 7-Zip or LZ4; unpack it",
    rb"\x1f\x8b|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY&SY": "compressed twice; unpack it once",
    rb"version \S+git-lfs\S+\s+oid ": "a Git LFS pointer, not the data; run `git lfs pull`",
}


def read_records(
    path: str | Path,
    on_read: Callable[[int], object] = int,
    is_read: Callable[[str], bool] = lambda column: True,
    text_documents: TextDocuments | None = None,
) -> Iterator[Record]:
    """Yield the records of a file, or of `STDIN`. A document of plain text is `{"text": ...}`.

    `on_read` is called with the byte count of each read, for a progress bar. A table's column that
    `is_read` rejects is not read, and has the value `arrow.UNREAD`. With `text_documents`, a file
    of any name may be plain text.
    """
    is_stdin = path == STDIN
    name, line = "<stdin>" if is_stdin else str(path), 0
    try:
        with nullcontext(sys.stdin.buffer) if is_stdin else Path(path).open("rb") as source:
            raw = io.BufferedReader(_ProgressFile(source, on_read), READ_SIZE)
            file = decompressed(name, raw)
            if file.peek(8).startswith(arrow.MAGIC_NUMBERS):
                on_disk = file is raw and not is_stdin and source.seekable()
                records = arrow.table_rows(name, file, name if on_disk else None, on_read, is_read)
            else:
                records = _text_records(name, file, text_documents, is_read if is_stdin else None)
            for record in records:
                line = record.line
                yield record
    except (*DAMAGE, UnicodeError) as error:
        raise DataError(
            f"{name}:{line + 1}: the file is cut short or damaged: {error}. Copy or download it "
            "again."
        ) from None
    except OSError as error:
        raise DataError(f"{name} cannot be read: {error.strerror or error}.") from None


class _ProgressFile(io.RawIOBase):
    """Reports each read. The first is long enough to show the format, however slow a pipe is."""

    def __init__(self, file: Any, on_read: Callable[[int], object]) -> None:
        self._file, self._on_read, self._has_begun = file, on_read, False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._has_begun:
            count: int = self._file.readinto1(buffer)
        else:
            count = self._file.readinto(buffer[:_HEAD_BYTES])
        self._has_begun = True
        self._on_read(count)
        return count


class _BlankLimit(io.RawIOBase):
    """Refuses a stream that goes on and on without content, as a compressed one can for hours."""

    def __init__(self, path: str, file: Any) -> None:
        self._path, self._file = path, file
        self._line, self._blank_lines, self._blank_bytes = 1, 0, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._file.read1(len(buffer))
        content = len(chunk.translate(None, _FILLER_BYTES))
        lines = chunk.count(b"\n") or chunk.count(b"\r")
        self._line += lines
        # Each byte of content makes up for a few blanks, so no ordinary file adds up to a limit.
        self._blank_lines = max(0, self._blank_lines + lines - 4 * content)
        self._blank_bytes = max(0, self._blank_bytes + len(chunk) - 64 * content)
        if self._blank_lines > MAX_BLANK_LINES or self._blank_bytes > MAX_BLANK_BYTES:
            raise DataError(
                f"{self._path}:{self._line}: the file has over {MAX_BLANK_LINES:,} blank lines or "
                f"{MAX_BLANK_BYTES:,} blank bytes here, with next to no text; remove them."
            )
        buffer[: len(chunk)] = chunk
        return len(chunk)


def _text_records(
    path: str, file: Any, documents: TextDocuments | None, is_column: Callable[[str], bool] | None
) -> Iterator[Record]:
    """`is_column` is given for standard input, whose format must be told from its start."""
    head, suffix = file.peek(_HEAD_BYTES), format_suffix(path)
    for magic, what in _OTHER_FORMATS.items():
        if re.match(magic, head):
            raise DataError(f"{path} is {what}.")
    is_empty = suffix == ".parquet" and not head  # it has no rows, as in the first release
    if suffix in arrow.SUFFIXES and not (is_empty or head.lstrip().startswith((b"{", b"["))):
        raise EOFError(f"it does not start as a {suffix} file does")
    # Undecodable bytes become lone surrogates, so that the error can name their record.
    encoding = json.detect_encoding(head)
    errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    text = io.TextIOWrapper(io.BufferedReader(_BlankLimit(path, file), READ_SIZE), encoding, errors)
    if is_column:
        suffix = _guess_suffix(head.decode(encoding, "ignore"), None if documents else is_column)
    if suffix in CSV_SUFFIXES:
        return csv_rows(path, text)
    if suffix in TEXT_SUFFIXES or (documents and suffix not in JSON_SUFFIXES):
        return plain_text(path, text, documents or "line")
    return json_records(path, text)


def _guess_suffix(start: str, is_column: Callable[[str], bool] | None) -> str:
    """JSON by its brackets, CSV by a header that names a wanted column, or else plain text."""
    if _JSON_START.match(start):
        return ".json"
    header, *_ = start.lstrip(BLANKS + "\r").splitlines() or [""]
    cells = [cell.strip(' "') for cell in re.split("[,\t;|]", header)]
    return ".csv" if is_column and any(map(is_column, cells)) else ".txt"
