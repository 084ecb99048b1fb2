"""Reads a Parquet file's rows as records, a few at a time. pyarrow is optional."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from megatron_lite.data.records import TOO_DEEP, Record, is_too_deep
from megatron_lite.errors import DataError

UNREAD = "<a Parquet column that was not read>"

_READ_SIZE = 2**16
_BATCH_ROWS, _BATCH_BYTES = 256, 2**22


def parquet_rows(
    path: str, on_read: Callable[[int], object], is_read: Callable[[str], bool]
) -> Iterator[Record]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise DataError(f"{path} is Parquet, which needs pyarrow: pip install pyarrow") from None
    row = 0
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=_READ_SIZE, pre_buffer=False) as table:
            columns = list(filter(is_read, table.schema_arrow.names))
            blank = dict.fromkeys(table.schema_arrow.names, UNREAD)
            for group in range(table.num_row_groups):
                about = table.metadata.row_group(group)
                size = _BATCH_BYTES * about.num_rows // max(1, about.total_byte_size)
                size = max(1, min(size, _BATCH_ROWS))
                for batch in table.iter_batches(size, [group], columns):
                    on_read(Path(path).stat().st_size * len(batch) // table.metadata.num_rows)
                    for fields in _python_rows(batch):
                        row += 1
                        if is_too_deep(fields):
                            yield Record(path, row, {}, TOO_DEEP)
                        else:
                            yield Record(path, row, _without_nulls(blank | fields))
    except (pyarrow.ArrowException, ValueError, OverflowError) as error:
        raise DataError(f"{path}:{row + 1}: not valid Parquet: {error}") from None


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


def _without_nulls(value: Any) -> Any:
    """Remove null fields, which Parquet adds to a row for every key that only other rows have."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
