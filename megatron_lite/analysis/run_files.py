"""Opens a run's output, detecting its format from its content, and writes result files."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path
from typing import Any

from megatron_lite.analysis.golden import read_golden
from megatron_lite.analysis.history import History
from megatron_lite.analysis.metrics import read_metrics
from megatron_lite.analysis.stdout import read_stdout
from megatron_lite.analysis.tensorboard import read_tensorboard
from megatron_lite.errors import ConfigError, DataError

MAX_LINE_LENGTH = 2**26  # characters; a straggler record takes about 200 for each rank

_TITLE_LINES = 5  # how far to look for JSON after a title or a comment
_METRICS = re.compile(r'\s*\{.*"event"\s*:')
_GOLDEN = re.compile(r'\s*\{\s*($|"[^"]*"\s*:\s*\{)')


def read_history(path: Path) -> History:
    """Read a metrics file, a stdout log, a TensorBoard folder or a file of golden values.

    It prints a warning about whatever the reader left out.
    """
    try:
        if path.is_dir() or ".tfevents." in path.name:
            history = read_tensorboard(path)
        else:
            history = _read_text(path)
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"cannot read {path}: {getattr(error, 'strerror', 0) or error}.") from error
    for note in history.notes:
        print(f"warning: {note}")
    if history.is_empty:
        raise DataError(
            f"{path} holds no loss and no rate. Give a --metrics-file, a log with iteration lines, "
            "a --tensorboard-dir or a file of golden values."
        )
    return history


def refuse_to_overwrite(inputs: Iterable[Path], flag: str, output: Path | None) -> None:
    if output and output.exists() and any(p.exists() and p.samefile(output) for p in inputs):
        raise ConfigError(f"{flag} {output} would overwrite a run that is being read; rename it.")


def write_text(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}.") from error


def _read_text(path: Path) -> History:
    lines, head = _read_lines(path), []
    for line in lines:
        head.append(line)
        if line.strip():
            break
    first = head[-1] if head else ""
    if _METRICS.match(first):
        return read_metrics(str(path), chain(head, lines))
    if _GOLDEN.match(first):
        return read_golden(str(path), chain(head, lines))
    following = list(islice(lines, _TITLE_LINES))
    history = read_stdout(str(path), chain(head, following, lines))
    if history.is_empty and any(_METRICS.match(line) or _GOLDEN.match(line) for line in following):
        raise DataError(
            f"{path}:{len(head)}: this line is not like the JSON records after it; remove it."
        )
    return history


def _read_lines(path: Path) -> Iterator[str]:
    """A text file's lines, gzipped or not. Bad bytes are replaced: a log can hold anything."""
    with ExitStack() as stack:
        stream: Any = stack.enter_context(path.open("rb"))
        if stream.peek(2).startswith(b"\x1f\x8b"):
            stream = stack.enter_context(gzip.GzipFile(fileobj=stream))
        text = io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), errors="replace")
        while line := text.readline(MAX_LINE_LENGTH + 1):
            if len(line) > MAX_LINE_LENGTH:
                raise DataError(
                    f"{path} has a line of over {MAX_LINE_LENGTH:,} characters, so it is not the "
                    "output of a run."
                )
            # Concatenated files hold byte-order marks, and pasted text holds no-break spaces.
            yield line.strip("\ufeff\x1a").replace("\xa0", " ")
