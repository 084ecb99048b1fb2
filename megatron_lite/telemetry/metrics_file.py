"""The metrics file: one JSON object a line, each with an "event". Needs no torch.

Users keep these files, so events and keys may be added but never changed. A number that is not
known, or not finite, is null.
"""

import codecs
import json
import math
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from megatron_lite.telemetry.output_files import explain_os_error, replace_atomically

MetricsRecord = Mapping[str, Any]

_METRICS_FLAG = "--metrics-file"
_RECORD_PREFIX = b'{"event"'
_RUN_EVENTS = ("train", "eval", "routing", "straggler", "generation", "metrics", "summary")
_START_LINE = b'{"event": "start"}\n'


def append_record(path: str | Path, record: MetricsRecord) -> None:
    """Append one record. A path that cannot be written is the user's mistake."""
    with explain_os_error(_METRICS_FLAG, path):
        write_record(Path(path), record)


def write_record(path: Path, record: MetricsRecord) -> None:
    """Append one record, on a new line even if the file does not end with a newline.

    A `start` record stays the last line until the run logs a step or finishes, and then it goes.
    """
    event_first = {"event": record["event"], **record}
    line = json.dumps(_null_non_finite(event_first), allow_nan=False) + "\n"
    path.parent.mkdir(parents=True, exist_ok=True)
    if _ends_mid_line(path):
        line = "\n" + line
    elif _is_marked(path):
        os.truncate(path, path.stat().st_size - len(_START_LINE))
        if record["event"] != "train" and record.get("status") != "finished":
            line += _START_LINE.decode()
    with path.open("a", encoding="utf-8") as file:
        file.write(line)


def mark_start(path: Path) -> bool:
    """Append a `start` record if the file holds anything, and return whether it does."""
    if not path.is_file() or not path.stat().st_size:
        return False
    prepare_file(path)
    if not _is_marked(path):
        append_record(path, json.loads(_START_LINE))
    return True


def prepare_file(path: str | Path, resumed_at: int = 0) -> Path | None:
    """Create the file if needed, and remove a truncated last line.

    What a resume will repeat is moved to another file, which is then returned.
    """
    path = Path(path)
    with explain_os_error(_METRICS_FLAG, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.is_fifo():  # closing a pipe would tell its reader that we are done
            path.open("a").close()
        if not (path.is_file() and (resumed_at or _ends_mid_line(path))):
            return None
        lines = path.read_bytes().splitlines(keepends=True)
        if lines and _is_truncated(lines[-1]):
            os.truncate(path, sum(map(len, lines)) - len(lines.pop()))
        return _set_aside(path, lines, _lines_beyond(lines, resumed_at) if resumed_at else set())


def set_aside_repeated(path: Path, iteration: int, values: Mapping[str, Sequence[str]]) -> None:
    """Move the resumed iteration's records that have one of the `values` for each of its keys."""
    if not path.is_file():
        return
    lines, stale = path.read_bytes().splitlines(keepends=True), set()
    for number in reversed(range(len(lines))):
        record = _parse_run_record(lines[number])
        if record.get("iteration", iteration) != iteration:
            if record["event"] != "generation":
                break
        elif all(record.get(key) in wanted for key, wanted in values.items()):
            stale.add(number)
    _set_aside(path, lines, stale)


def _lines_beyond(lines: Sequence[bytes], iteration: int) -> set[int]:
    """The numbers of the lines that the file's latest run wrote after `iteration`.

    The file may hold earlier runs too. Reading backwards, an earlier run begins where the iteration
    goes up. `generation` records say nothing about that: `generate` adds them for any checkpoint.
    """
    records = [_parse_run_record(line) for line in lines]
    texts = {n for n, record in enumerate(records) if record.get("event") == "generation"}
    run_lines = [number for number, record in enumerate(records) if record and number not in texts]
    first, lowest, reaches_checkpoint, kept = len(records), math.inf, False, -1
    for number in reversed(run_lines):
        reached = records[number].get("iteration")
        if isinstance(reached, int | float):
            reaches_checkpoint = reached <= iteration
            if reaches_checkpoint or reached > lowest:
                kept = number if reaches_checkpoint else first
                break
            first, lowest = number, reached
    # A finished run with no line up to the checkpoint is not the one that wrote the checkpoint.
    if not reaches_checkpoint and run_lines and records[run_lines[-1]].get("status") == "finished":
        return set()
    reached_by = {number: records[number].get("iteration") for number in texts if number > kept}
    later_texts = {n for n, at in reached_by.items() if isinstance(at, int) and at > iteration}
    return {number for number in run_lines if number >= first} | later_texts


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


def _set_aside(path: Path, lines: Sequence[bytes], stale: Collection[int]) -> Path | None:
    """Move lines to the end of `FILE.set-aside`. They are on disk there before they go here."""
    if not stale:
        return None
    target = path.resolve() if path.is_symlink() else path
    aside = target.with_name(f"{target.name}.set-aside")
    moved = [lines[n].removeprefix(codecs.BOM_UTF8).rstrip() + b"\n" for n in sorted(stale)]
    separator = b"\n" * _ends_mid_line(aside)
    with aside.open("ab") as file:
        file.writelines([separator, *moved])
        file.flush()
        os.fsync(file.fileno())
    replace_atomically(path, (line for number, line in enumerate(lines) if number not in stale))
    return aside


def _is_marked(path: Path) -> bool:
    return path.is_file() and _tail(path, len(_START_LINE)) == _START_LINE


def _ends_mid_line(path: Path) -> bool:
    return path.is_file() and _tail(path, 1) not in (b"", b"\n")


def _tail(path: Path, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - size))
        return file.read(size)


def _null_non_finite(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {key: _null_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_null_non_finite(item) for item in value]
    return value
