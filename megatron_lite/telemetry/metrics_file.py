"""The metrics file: one JSON object a line, each with an "event". Needs no torch.

Users keep these files, so events and keys may be added but never changed. A number that is not
known, or not finite, is null.
"""

import json
import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from megatron_lite.errors import ConfigError, Error
from megatron_lite.telemetry.output_files import explain_os_error, replace_atomically

MetricsRecord = Mapping[str, Any]

_METRICS_FLAG = "--metrics-file"
_RECORD_PREFIX = b'{"event"'
_RUN_EVENTS = ("train", "eval", "straggler", "summary")


def append_record(
    path: str | Path, record: MetricsRecord, error_class: type[Error] = ConfigError
) -> None:
    """Append one record, on a new line even if the file does not end with a newline."""
    path = Path(path)
    event_first = {"event": record["event"], **record}
    line = json.dumps(_null_non_finite(event_first), allow_nan=False) + "\n"
    with explain_os_error(_METRICS_FLAG, path, error_class):
        path.parent.mkdir(parents=True, exist_ok=True)
        if _ends_mid_line(path):
            line = "\n" + line
        with path.open("a", encoding="utf-8") as file:
            file.write(line)


def prepare_file(path: str | Path, resumed_at: int = 0) -> None:
    """Create the file if needed. Remove a truncated last line, and what a resume will repeat."""
    path = Path(path)
    with explain_os_error(_METRICS_FLAG, path, ConfigError):
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.is_fifo():  # closing a pipe would tell its reader that we are done
            path.open("a").close()
        if path.is_file() and (resumed_at or _ends_mid_line(path)):
            lines = path.read_bytes().splitlines(keepends=True)
            stale = _lines_beyond(lines, resumed_at) if resumed_at else set()
            if lines and _is_truncated(lines[-1]):
                stale.add(len(lines) - 1)
            _remove_lines(path, lines, stale)


def drop_stale_evals(path: str | Path, iteration: int, split: str, sets: Collection[str]) -> None:
    """Remove these sets' `eval` records at the resumed iteration, which is evaluated again."""
    path = Path(path)
    if not path.is_file():
        return
    with explain_os_error(_METRICS_FLAG, path, ConfigError):
        lines, stale = path.read_bytes().splitlines(keepends=True), set()
        for number in reversed(range(len(lines))):
            record = _parse_run_record(lines[number])
            if record.get("iteration", iteration) != iteration:
                break
            if record.get("split") == split and record.get("dataset") in list(sets):
                stale.add(number)
        _remove_lines(path, lines, stale)


def _lines_beyond(lines: Sequence[bytes], iteration: int) -> set[int]:
    """The numbers of the lines that the file's latest run wrote after `iteration`.

    The file may hold earlier runs too. Reading backwards, an earlier run begins where the iteration
    goes up.
    """
    records = [_parse_run_record(line) for line in lines]
    run_lines = [number for number, record in enumerate(records) if record]
    first, lowest, reaches_checkpoint = len(records), math.inf, False
    for number in reversed(run_lines):
        reached = records[number].get("iteration")
        if isinstance(reached, int | float):
            reaches_checkpoint = reached <= iteration
            if reaches_checkpoint or reached > lowest:
                break
            first, lowest = number, reached
    # A finished run with no line up to the checkpoint is not the one that wrote the checkpoint.
    if not reaches_checkpoint and run_lines and records[run_lines[-1]].get("status") == "finished":
        return set()
    return {number for number in run_lines if number >= first}


def _parse_run_record(line: bytes) -> MetricsRecord:
    """Parse a training run's record. Any other line gives an empty dict, and is never removed."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return record if isinstance(record, dict) and record.get("event") in _RUN_EVENTS else {}


def _is_truncated(line: bytes) -> bool:
    if line.endswith(b"\n") or not _RECORD_PREFIX.startswith(line[: len(_RECORD_PREFIX)]):
        return False
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return True
    return False


def _remove_lines(path: Path, lines: Sequence[bytes], stale: Collection[int]) -> None:
    if stale:
        replace_atomically(path, (line for number, line in enumerate(lines) if number not in stale))


def _ends_mid_line(path: Path) -> bool:
    if not path.is_file() or not (size := path.stat().st_size):
        return False
    with path.open("rb") as file:
        file.seek(size - 1)
        return file.read(1) != b"\n"


def _null_non_finite(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {key: _null_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_null_non_finite(item) for item in value]
    return value
