"""Splits decoded text into records: plain text, JSON lines and arrays, and CSV."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal, TextIO

from megatron_lite.data.records import (
    JSON_DECODER,
    TOO_DEEP,
    Record,
    encoding_problem,
    parse_object,
)
from megatron_lite.errors import DataError

TextDocuments = Literal["line", "paragraph", "file"]

MAX_RECORD_CHARACTERS = 2**26
READ_SIZE = 2**16
BLANKS = " \t\n\ufeff\x1a"  # concatenated files contain BOMs, and DOS files end with ^Z
_BETWEEN_VALUES = re.compile(f"[{BLANKS},]*")


def plain_text(path: str, file: TextIO, documents: TextDocuments) -> Iterator[Record]:
    lines, start = _numbered_lines(path, file), []
    for number, line in lines:
        start.append((number, line))
        if line.strip(BLANKS):
            break
    lines = itertools.chain(start, lines)
    if start and _is_json_object(start[-1][1]):  # Megatron reads JSON lines under any name
        yield from _json_lines(path, lines)
    elif documents == "line":
        for number, line in lines:
            if line.strip(BLANKS):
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
        return bool(parse_object(line.strip(BLANKS)))
    return False


def _looks_blank(line: str) -> bool:
    return not line.strip().strip(BLANKS + "\u200b")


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
    return Record(path, first or 1, {"text": text if text.strip(BLANKS) else ""}, is_text=True)


def json_records(path: str, file: TextIO) -> Iterator[Record]:
    number = 1
    while (start := file.readline(READ_SIZE)) and not start.strip(BLANKS):
        number += start.endswith("\n")
    start = start.lstrip(BLANKS)
    if start.startswith("["):
        yield from _json_values(path, file, number, start[1:], closing="]")
        return
    if start.strip() == "{":  # indented objects one after another, as jq writes
        yield from _json_values(path, file, number, start, closing="")
        return
    yield from _json_lines(path, _numbered_lines(path, file, number, start))


def _json_lines(path: str, lines: Iterator[tuple[int, str]]) -> Iterator[Record]:
    for number, line in lines:
        if text := line.strip(BLANKS):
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
    if any(chunk.strip(BLANKS) for chunk in rest):
        raise DataError(
            f"{path}:{line}: the file goes on after its JSON array; give one array of objects, or "
            "one object on each line."
        )


def csv_rows(path: str, file: TextIO) -> Iterator[Record]:
    lines = _numbered_lines(path, file)
    lines = itertools.dropwhile(lambda item: not item[1].strip(BLANKS + ",;"), lines)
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
            if (joined := "".join(cells)).strip(BLANKS):
                problem = encoding_problem(joined)
                if len(cells) < len(names) or any(cells[len(names) :]):
                    problem = f"the row has {len(cells)} cells, but the header has {len(names)}."
                fields = {name: cell for name, cell in zip(names, cells, strict=False) if name}
                yield Record(path, line, fields, problem)
            line = first + reader.line_num
    except (csv.Error, ValueError) as error:
        raise DataError(f"{path}:{line}: not valid CSV: {error}.") from None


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


def _too_long(path: str, line: int, fix: str = "cut it into several") -> DataError:
    return DataError(
        f"{path}:{line}: the record is longer than {MAX_RECORD_CHARACTERS:,} characters; {fix}."
    )
