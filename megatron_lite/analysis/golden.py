"""Reads and writes Megatron's golden-values files.

A file maps each scalar's name to `start_step`, `end_step`, `step_interval` and `values` by
iteration. Where a value is a mean over several iterations, we add their number in `averaged_over`.
"""

import json
import math
from collections.abc import Iterable
from typing import Any

from megatron_lite.analysis.history import History, Series, as_count, as_float
from megatron_lite.errors import DataError

MAX_FILE_LENGTH = 2**28  # characters


def read_golden(source: str, lines: Iterable[str]) -> History:
    scalars, history = _load_json(source, lines), History(source)
    for name, series in _named_series(history).items():
        if name not in scalars:
            continue
        try:
            _fill_series(series, scalars[name])
        except ValueError as error:
            raise DataError(f'{source}: "{name}" {error}; record the file again.') from error
    return history


def golden_text(history: History) -> str:
    named = _named_series(history)
    scalars = {name: _golden_entry(series) for name, series in named.items() if series.known}
    if not scalars:
        raise DataError(f"{history.source} holds no loss and no throughput to record.")
    return json.dumps(scalars, indent=2) + "\n"


def _named_series(history: History) -> dict[str, Series]:
    return {
        "lm loss": history.loss,
        "throughput": history.tflops,
        "iteration-time": history.step_seconds,
    }


def _load_json(source: str, lines: Iterable[str]) -> dict[str, Any]:
    kept, size = [], 0
    for line in lines:
        kept.append(line)
        if (size := size + len(line)) > MAX_FILE_LENGTH:
            raise DataError(f"{source} is too large to be a file of golden values.")
    try:
        scalars: dict[str, Any] = json.loads("".join(kept))
    except json.JSONDecodeError as error:
        raise DataError(f"{source}:{error.lineno}: this is not JSON: {error.msg}.") from error
    except (ValueError, RecursionError) as error:
        raise DataError(f"{source} is not a file of golden values: {error}.") from error
    return scalars


def _fill_series(series: Series, entry: Any) -> None:
    values = entry.get("values") if isinstance(entry, dict) else None
    if isinstance(values, list):  # the older form: evenly spaced, and counted from 0
        first, interval = as_count(entry.get("start_step")), as_count(entry.get("step_interval"))
        if first is None or not interval:
            raise ValueError('has a list of values, but no "start_step" and "step_interval"')
        values = {str(first + 1 + i * interval): value for i, value in enumerate(values)}
    if not isinstance(values, dict):
        raise ValueError('has no "values"')
    if all(value == "nan" for value in values.values()):  # Megatron's mark for an unlogged scalar
        return
    spans = entry.get("averaged_over")
    steps = {}
    for key in values:
        if (step := as_count(key)) is None:
            raise ValueError(f"has a value for {key!r}, which is not an iteration number")
        steps[step] = key
    for step, key in sorted(steps.items()):
        span = as_count(spans.get(key)) if isinstance(spans, dict) else None
        series.add(step - (span or 1), step, as_float(values[key]))


def _golden_entry(series: Series) -> dict[str, Any]:
    points = series.points
    entry: dict[str, Any] = {
        "start_step": points[0].end,
        "end_step": points[-1].end,
        "step_interval": points[1].end - points[0].end if len(points) > 1 else 1,
        "values": {p.end: p.value if math.isfinite(p.value) else "nan" for p in points},
    }
    if spans := {p.end: p.end - p.start for p in points if p.end - p.start > 1}:
        entry["averaged_over"] = spans
    return entry
