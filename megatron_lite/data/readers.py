"""Streaming readers for users' files: JSON lines, JSON arrays, CSV, plain text and Parquet.

Splitting a file into records is separate from parsing them, so that workers can do the parsing and
a caller can skip a bad row. The iterator itself raises only errors that hide the next record, such
as a truncated gzip stream.
"""

import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from megatron_lite.data.parquet import parquet_rows
from megatron_lite.data.records import (
    JSON_DECODER,
    TOO_DEEP,
    Record,
    encoding_problem,
    parse_object,
)
from megatron_lite.errors import DataError

MAX_RECORD_CHARACTERS = 2**26
MAX_BLANK_LINES, MAX_BLANK_BYTES = 2**20, 2**27  # in a stretch that has next to nothing else


READ_SIZE = 2**16
_BLANKS = " \t\n\ufeff\x1a"  # concatenated files contain BOMs, and DOS files end with ^Z
_BETWEEN_VALUES = re.compile(f"[{_BLANKS},]*")
_FILLER_BYTES = b' \t\r\n\0\x1a,;|"\xef\xbb\xbf\xfe\xff'  # all that the readers skip
_FILLER_BYTES += "\v\f\x85\xa0\u200b\u3000".encode()  # and other lines that look blank
_OTHER_FORMATS = {
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
    b"PK\x03\x04": "a zip archive or a spreadsheet",
}


def read_records(
    path: str | Path,
    on_read: Callable[[int], object] = int,
    is_read: Callable[[str], bool] = lambda column: True,
) -> Iterator[Record]:
    """Yield a file's records, skipping blank lines. A plain text line becomes `{"text": line}`.

    `on_read` is called with the byte count of each read, for a progress bar. A Parquet column that
    `is_read` rejects is not read, and has the value `parquet.UNREAD`.
    """
    name, line = str(path), 0
    try:
        with io.BufferedReader(_ProgressFile(name, on_read), READ_SIZE) as file:
            is_parquet = file.peek(4).startswith(b"PAR1")
            for record in (
                parquet_rows(name, on_read, is_read) if is_parquet else _text_records(name, file)
            ):
                line = record.line
                yield record
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
        raise DataError(f"{name}:{line + 1}: the file is cut short or damaged: {error}") from None
    except OSError as error:
        raise DataError(f"{name} cannot be read: {error.strerror or error}.") from None


class _ProgressFile(io.FileIO):
    def __init__(self, path: str, on_read: Callable[[int], object]) -> None:
        super().__init__(path)
        self._on_read = on_read

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer)
        self._on_read(count)
        return count


class _BlankLimit(io.RawIOBase):
    """Refuses a stream that goes on and on without content, as a few MB of gzip can for hours."""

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


def _text_records(path: str, file: Any) -> Iterator[Record]:
    if file.peek(2).startswith(b"\x1f\x8b"):
        file = gzip.GzipFile(fileobj=file)
    head = file.peek(8)
    for magic, what in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise DataError(f"{path} is {what}; give JSON lines, plain or gzipped.")
    # Undecodable bytes become lone surrogates, so that the error can name their record.
    encoding = json.detect_encoding(head)
    errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    text = io.TextIOWrapper(io.BufferedReader(_BlankLimit(path, file), READ_SIZE), encoding, errors)
    suffix = Path(path.lower().removesuffix(".gz")).suffix
    if suffix in (".csv", ".tsv"):
        return _csv_rows(path, text)
    if suffix in (".txt", ".text"):
        return _text_lines(path, text)
    return _json_records(path, text)


def _numbered_lines(
    path: str, file: TextIO, number: int = 1, start: str = ""
) -> Iterator[tuple[int, str]]:
    """Yield (number, line). `start` is the part of the first line that was already read."""
    while (
        line := start if start.endswith("\n") else start + file.readline(MAX_RECORD_CHARACTERS + 1)
    ):
        if len(line) - line.endswith("\n") > MAX_RECORD_CHARACTERS:
            raise _too_long(path, number)
        yield number, line
        number, start = number + 1, ""


def _text_lines(path: str, file: TextIO) -> Iterator[Record]:
    is_json = None  # Megatron reads JSON lines under any name, so the first line decides
    for number, line in _numbered_lines(path, file):
        if stripped := line.strip(_BLANKS):
            if is_json is None:
                is_json = False
                with suppress(ValueError):
                    is_json = bool(parse_object(stripped))
            if is_json:
                yield Record(path, number, stripped)
            else:
                text = line.removesuffix("\n").removeprefix("\ufeff")
                yield Record(path, number, {"text": text}, encoding_problem(text))


def _json_records(path: str, file: TextIO) -> Iterator[Record]:
    number = 1
    while (start := file.readline(READ_SIZE)) and not start.strip(_BLANKS):
        number += start.endswith("\n")
    start = start.lstrip(_BLANKS)
    if start.startswith("["):
        yield from _json_values(path, file, number, start[1:], closing="]")
        return
    if start.strip() == "{":  # indented objects one after another, as jq writes
        yield from _json_values(path, file, number, start, closing="")
        return
    for number, line in _numbered_lines(path, file, number, start):  # noqa: B020
        if text := line.strip(_BLANKS):
            yield Record(path, number, text)


def _json_values(path: str, file: TextIO, line: int, buffer: str, closing: str) -> Iterator[Record]:
    """Yield consecutive JSON values up to `closing`, or to the end of the file if it is empty."""
    at, ended = 0, False
    while True:
        gap = _BETWEEN_VALUES.match(buffer, at)
        assert gap is not None
        line, at = line + gap.group().count("\n"), gap.end()
        if buffer[at : at + 1] == closing and (closing or ended):
            break
        try:
            end = JSON_DECODER.raw_decode(buffer, at)[1]
        except RecursionError:
            raise DataError(f"{path}:{line}: {TOO_DEEP}") from None
        except ValueError as error:
            # Reading more helps only if the error is at the very end of the buffer.
            error_at, message = getattr(error, "pos", at), getattr(error, "msg", str(error))
            if ended or not (error_at > len(buffer) - 16 or message.startswith("Unterminated")):
                line += buffer.count("\n", at, error_at)
                message = "the file ends before its array does" if at == len(buffer) else message
                raise DataError(f"{path}:{line}: not valid JSON: {message}.") from None
            if (buffered := len(buffer) - at) >= MAX_RECORD_CHARACTERS:
                raise _too_long(path, line) from None
            more = file.read(min(max(buffered, READ_SIZE), MAX_RECORD_CHARACTERS - buffered))
            buffer, at, ended = buffer[at:] + more, 0, not more
        else:
            yield Record(path, line, buffer[at:end])
            line, at = line + buffer.count("\n", at, end), end
    rest = itertools.chain([buffer[at + 1 :]], iter(lambda: file.read(READ_SIZE), ""))
    if any(chunk.strip(_BLANKS) for chunk in rest):
        raise DataError(
            f"{path}:{line}: the file goes on after its JSON array; give one array of objects, or "
            "one object on each line."
        )


def _csv_rows(path: str, file: TextIO) -> Iterator[Record]:
    lines = _numbered_lines(path, file)
    lines = itertools.dropwhile(lambda item: not item[1].strip(_BLANKS + ",;"), lines)
    first, header = next(lines, (1, ""))
    delimiter = max(",\t;|", key=re.sub('"[^"]*"', "", header).count)
    if declared := re.fullmatch("sep=(.)\n", header):  # Excel's way of naming the delimiter
        delimiter, (first, header) = declared[1], next(lines, (1, ""))
    # The csv module's limit is process-wide, and its default of 128 kB is too small.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    texts = itertools.chain([header], (text for _, text in lines))
    line = first
    try:
        spaced = f"{delimiter} " in header  # typed by hand, as in "a, b"
        reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=spaced, strict=True)
        names = [name.strip() for name in next(reader, [])]
        if problem := encoding_problem("".join(names)):
            raise DataError(f"{path}:{first}: {problem}")
        if len(set(filter(None, names))) < len(list(filter(None, names))):
            raise csv.Error(f"the header names a column twice: {header.strip()[:200]}")
        line = first + reader.line_num
        for cells in reader:
            if (joined := "".join(cells)).strip(_BLANKS):
                problem = encoding_problem(joined)
                if len(cells) < len(names) or any(cells[len(names) :]):
                    problem = f"the row has {len(cells)} cells, but the header has {len(names)}."
                fields = {name: cell for name, cell in zip(names, cells, strict=False) if name}
                yield Record(path, line, fields, problem)
            line = first + reader.line_num
    except (csv.Error, ValueError) as error:
        raise DataError(f"{path}:{line}: not valid CSV: {error}.") from None


def _too_long(path: str, line: int) -> DataError:
    return DataError(
        f"{path}:{line}: the record is longer than {MAX_RECORD_CHARACTERS:,} characters; cut it "
        "into several."
    )
