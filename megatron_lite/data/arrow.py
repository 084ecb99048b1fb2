"""Reads the rows of Parquet and Arrow files as records, a few at a time. pyarrow is optional."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from megatron_lite.data.records import TOO_DEEP, Record, is_too_deep, parse_json
from megatron_lite.errors import DataError

UNREAD = "<a column that was not read>"
SUFFIXES = (".parquet", ".arrow", ".arrows", ".feather")

_PARQUET, _ARROW_FILE, _ARROW_STREAM = b"PAR1", b"ARROW1\0\0", b"\xff\xff\xff\xff"
MAGIC_NUMBERS = (_PARQUET, _ARROW_FILE, _ARROW_STREAM)

_READ_SIZE = 2**16
_BATCH_ROWS, _BATCH_BYTES = 256, 2**22

_Batches = Iterator[tuple[list[str], Any]]  # the names of all columns, and a batch of those read


def table_rows(
    name: str,
    file: Any,
    path: str | None,
    on_read: Callable[[int], object],
    is_read: Callable[[str], bool],
) -> Iterator[Record]:
    """Yield the rows of an open file. `path` has the same bytes, unless it is piped or unpacked."""
    head = file.peek(8)
    kind = "Parquet" if head.startswith(_PARQUET) else "Arrow"
    try:
        import pyarrow
    except ImportError:
        raise DataError(f"{name} is {kind}, which needs pyarrow: pip install pyarrow") from None
    if head.startswith(_ARROW_STREAM):
        batches = _arrow_stream_batches(file, is_read)
    else:
        read = _parquet_batches if kind == "Parquet" else _arrow_file_batches
        batches = _by_path(read, file, path, on_read if path else int, is_read)
    row = 0
    try:
        for columns, batch in batches:
            blank = dict.fromkeys(columns, UNREAD)
            with_json = [field for field in batch.schema if "arrow.json" in str(field.type)]
            for fields in _python_rows(batch):
                for field in with_json:
                    fields[field.name] = _parse_json_parts(fields[field.name], field.type)
                row += 1
                if is_too_deep(fields):
                    yield Record(name, row, {}, TOO_DEEP)
                else:
                    yield Record(name, row, _without_nulls(blank | fields))
    except (pyarrow.ArrowException, ValueError, OverflowError, MemoryError, OSError) as error:
        if getattr(error, "errno", None):  # the system's; pyarrow raises OSError for bad data too
            raise
        cause = " ".join(str(error).split()).rstrip(".")
        raise DataError(
            f"{name}:{row + 1}: not valid {kind}: {cause}. If the file is cut short or damaged, "
            "copy or download it again."
        ) from None


def _by_path(
    read: Callable[..., _Batches],
    file: Any,
    path: str | None,
    on_read: Callable[[int], object],
    is_read: Callable[[str], bool],
) -> _Batches:
    """These formats are read from their end, so a stream is first copied to a temporary file."""
    if path:
        yield from read(path, on_read, is_read)
        return
    with tempfile.NamedTemporaryFile() as copy:
        shutil.copyfileobj(file, copy)
        copy.flush()
        yield from read(copy.name, on_read, is_read)


def _parquet_batches(
    path: str, on_read: Callable[[int], object], is_read: Callable[[str], bool]
) -> _Batches:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path, buffer_size=_READ_SIZE, pre_buffer=False) as table:
        names = table.schema_arrow.names
        for group in range(table.num_row_groups):
            about = table.metadata.row_group(group)
            size = _batch_rows(about.num_rows, about.total_byte_size)
            for batch in table.iter_batches(size, [group], list(filter(is_read, names))):
                on_read(Path(path).stat().st_size * len(batch) // table.metadata.num_rows)
                yield names, batch


def _arrow_file_batches(
    path: str, on_read: Callable[[int], object], is_read: Callable[[str], bool]
) -> _Batches:
    import pyarrow

    with pyarrow.OSFile(path) as file, pyarrow.ipc.open_file(file) as table:
        for number in range(table.num_record_batches):
            on_read(file.size() // table.num_record_batches)
            yield from _slices(table.get_batch(number), is_read)


def _arrow_stream_batches(file: Any, is_read: Callable[[str], bool]) -> _Batches:
    import pyarrow

    while file.peek(1):  # `cat` joins streams
        with pyarrow.ipc.open_stream(_WholeReads(file)) as stream:
            for batch in stream:
                yield from _slices(batch, is_read)


class _WholeReads:
    """A file that must not end. pyarrow would accept a stream that is cut between two batches."""

    closed = False

    def __init__(self, file: Any) -> None:
        self._file = file

    def read(self, size: int) -> bytes:
        data: bytes = self._file.read(size)
        if len(data) < size:
            raise ValueError("it ends before its end-of-stream marker")
        return data


def _slices(batch: Any, is_read: Callable[[str], bool]) -> _Batches:
    names = batch.schema.names
    batch = batch.select([number for number, name in enumerate(names) if is_read(name)])
    batch.validate(full=True)  # a damaged offset would otherwise be followed out of the buffer
    size = _batch_rows(len(batch), batch.nbytes)
    return ((names, batch.slice(start, size)) for start in range(0, len(batch), size))


def _batch_rows(rows: int, size: int) -> int:
    return max(1, min(_BATCH_BYTES * rows // max(1, size), _BATCH_ROWS))


def _python_rows(batch: Any) -> list[dict[str, Any]]:
    try:
        rows: list[dict[str, Any]] = batch.to_pylist()
    except (ValueError, OverflowError):  # Python has no nanoseconds, and no year past 9999
        import pyarrow

        fields = [field.with_type(_times_as_text(field.type)) for field in batch.schema]
        rows = batch.cast(pyarrow.schema(fields)).to_pylist()
    return rows


def _times_as_text(kind: Any) -> Any:
    import pyarrow

    if pyarrow.types.is_struct(kind):
        return pyarrow.struct([field.with_type(_times_as_text(field.type)) for field in kind])
    if pyarrow.types.is_list(kind) or pyarrow.types.is_large_list(kind):
        return pyarrow.large_list(_times_as_text(kind.value_type))
    return pyarrow.string() if pyarrow.types.is_temporal(kind) else kind


def _parse_json_parts(value: Any, kind: Any) -> Any:
    """Parse what has Arrow's JSON type, in which `datasets` stores values of mixed shapes."""
    import pyarrow

    if value is not None and getattr(kind, "extension_name", None) == "arrow.json":
        return parse_json(value)
    if isinstance(value, dict) and pyarrow.types.is_struct(kind):
        return {field.name: _parse_json_parts(value[field.name], field.type) for field in kind}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_parse_json_parts(item, kind.value_type) for item in value]
    return value


def _without_nulls(value: Any) -> Any:
    """Remove null fields, which a table adds to a row for every key that only other rows have."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
