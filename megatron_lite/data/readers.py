"""Streaming readers for users' files: JSON lines, JSON arrays, CSV, plain text, Parquet and Arrow.

Splitting a file into records is separate from parsing them, so that workers can do the parsing and
a caller can skip a bad row. The iterator itself raises only errors that hide the next record, such
as a truncated gzip stream.
"""

import csv
import io
import itertools
import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, Literal, TextIO

from megatron_lite.data import arrow
from megatron_lite.data.compression import DAMAGE, decompressed, format_suffix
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

STDIN = "-"
JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
CSV_SUFFIXES = (".csv", ".tsv")
TEXT_SUFFIXES = (".txt", ".text")
TextDocuments = Literal["line", "paragraph", "file"]

READ_SIZE = 2**16
_HEAD_BYTES = 512  # enough to recognise every format
_BLANKS = " \t\n\ufeff\x1a"  # concatenated files contain BOMs, and DOS files end with ^Z
_BETWEEN_VALUES = re.compile(f"[{_BLANKS},]*")
_FILLER_BYTES = b' \t\r\n\0\x1a,;|"\xef\xbb\xbf\xfe\xff'  # all that the readers skip
_FILLER_BYTES += "\v\f\x85\xa0\u200b\u3000".encode()  # and other lines that look blank
_JSON_START = re.compile(rf"[{_BLANKS}\r]*(\{{\s*[\"}}]|\[\s*[{{\]])")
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
    if suffix in arrow.SUFFIXES and not head.lstrip().startswith((b"{", b"[")):
        raise EOFError(f"it does not start as a {suffix} file does")
    # Undecodable bytes become lone surrogates, so that the error can name their record.
    encoding = json.detect_encoding(head)
    errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    text = io.TextIOWrapper(io.BufferedReader(_BlankLimit(path, file), READ_SIZE), encoding, errors)
    if is_column:
        suffix = _guess_suffix(head.decode(encoding, "ignore"), None if documents else is_column)
    if suffix in CSV_SUFFIXES:
        return _csv_rows(path, text)
    if suffix in TEXT_SUFFIXES or (documents and suffix not in JSON_SUFFIXES):
        return _plain_text(path, text, documents or "line")
    return _json_records(path, text)


def _guess_suffix(start: str, is_column: Callable[[str], bool] | None) -> str:
    """JSON by its brackets, CSV by a header that names a wanted column, or else plain text."""
    if _JSON_START.match(start):
        return ".json"
    header, *_ = start.lstrip(_BLANKS + "\r").splitlines() or [""]
    cells = [cell.strip(' "') for cell in re.split("[,\t;|]", header)]
    return ".csv" if is_column and any(map(is_column, cells)) else ".txt"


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


def _plain_text(path: str, file: TextIO, documents: TextDocuments) -> Iterator[Record]:
    lines, start = _numbered_lines(path, file), []
    for number, line in lines:
        start.append((number, line))
        if line.strip(_BLANKS):
            break
    lines = itertools.chain(start, lines)
    if start and _is_json_object(start[-1][1]):  # Megatron reads JSON lines under any name
        yield from _json_lines(path, lines)
    elif documents == "line":
        for number, line in lines:
            if line.strip(_BLANKS):
                text = line.removesuffix("\n").removeprefix("\ufeff")
                yield Record(path, number, {"text": text}, encoding_problem(text), is_text=True)
    elif documents == "paragraph":
        for is_blank, paragraph in itertools.groupby(lines, lambda item: _looks_blank(item[1])):
            if not is_blank:
                yield _document(path, paragraph, documents)
    else:
        yield _document(path, lines, documents)


def _is_json_object(line: str) -> bool:
    with suppress(ValueError):
        return bool(parse_object(line.strip(_BLANKS)))
    return False


def _looks_blank(line: str) -> bool:
    return not line.strip().strip(_BLANKS + "\u200b")


def _document(path: str, lines: Iterator[tuple[int, str]], kind: TextDocuments) -> Record:
    """Join the lines of a paragraph, without its last line break, or those of a whole file."""
    joined, first = io.StringIO(), 0
    for number, line in lines:
        first = first or number
        if problem := encoding_problem(line):
            return Record(path, number, {}, problem, is_text=True)
        joined.write(line.removeprefix("\ufeff"))
        if joined.tell() > MAX_RECORD_CHARACTERS:
            smaller = "paragraph" if kind == "file" else "line"
            raise _too_long(path, first, f"cut it up, or give --text-documents {smaller}")
    text = joined.getvalue().removesuffix("\n" if kind == "paragraph" else "\x1a")
    return Record(path, first or 1, {"text": text if text.strip(_BLANKS) else ""}, is_text=True)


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
    yield from _json_lines(path, _numbered_lines(path, file, number, start))


def _json_lines(path: str, lines: Iterator[tuple[int, str]]) -> Iterator[Record]:
    for number, line in lines:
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


def _too_long(path: str, line: int, fix: str = "cut it into several") -> DataError:
    return DataError(
        f"{path}:{line}: the record is longer than {MAX_RECORD_CHARACTERS:,} characters; {fix}."
    )
