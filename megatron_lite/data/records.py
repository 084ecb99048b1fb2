"""One row of a user's file: parsing its JSON, and grouping rows into tasks for workers."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from megatron_lite.errors import DataError

MAX_NESTING = 100
TOO_DEEP = f"the record is nested more than {MAX_NESTING} levels deep."
JSON_DECODER = json.JSONDecoder(strict=False)  # accept literal tabs in strings
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")

T = TypeVar("T")


class Record(NamedTuple):
    """One row of a user's file, not yet parsed."""

    path: str
    line: int  # its first line (in Parquet and Arrow, its row), counted from 1
    content: str | dict[str, Any]  # JSON text, or the fields of a row
    problem: str | None = None  # found while reading, and raised by `parse`
    is_text: bool = False  # it comes from a file of plain text

    @property
    def where(self) -> str:
        return f"{self.path}:{self.line}"

    def parse(self) -> dict[str, Any]:
        try:
            if self.problem:
                raise ValueError(self.problem)
            return parse_object(self.content) if isinstance(self.content, str) else self.content
        except ValueError as error:
            raise DataError(f"{self.where}: {error}") from None


def batch_records(
    records: Iterable[Record], max_records: int, max_characters: int
) -> Iterator[list[Record]]:
    """Group records into tasks for workers. A task ends when it reaches either limit."""
    return in_batches(records, lambda record: _size(record.content), max_records, max_characters)


def in_batches(
    items: Iterable[T], size_of: Callable[[T], int], max_items: int, max_size: int
) -> Iterator[list[T]]:
    batch: list[T] = []
    size = 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if len(batch) == max_items or size >= max_size:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _size(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str | bytes) else 8


def parse_json(text: str) -> Any:
    """Parse JSON. Raises `ValueError`, also for too deep nesting and invalid Unicode."""
    if problem := encoding_problem(text):
        raise ValueError(problem)
    try:
        value = JSON_DECODER.decode(text)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise ValueError(f"not valid JSON: {error.msg} (column {error.colno}).") from None
    if is_too_deep(value):
        raise ValueError(TOO_DEEP)
    if _ESCAPED_SURROGATE.search(text) and encoding_problem(json.dumps(value, ensure_ascii=False)):
        raise ValueError("a \\u escape is half of a surrogate pair, which is not valid text.")
    return value


def parse_object(text: str) -> dict[str, Any]:
    if not text.lstrip().startswith("{"):
        raise ValueError(f"a record must be a JSON object, but this one starts {text[:20]!r}.")
    fields: dict[str, Any] = parse_json(text)
    return fields


def is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        items = (i for part in level for i in (part.values() if isinstance(part, dict) else part))
        if not (level := [item for item in items if isinstance(item, (dict, list))]):
            return False
    return True


def encoding_problem(text: str) -> str | None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return f"character {error.start + 1} is not valid UTF-8; save the file as UTF-8."
    return None
