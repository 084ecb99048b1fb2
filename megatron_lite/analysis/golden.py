"""Reads and writes Megatron's golden-values files.

A file maps each scalar's name to `start_step`, `end_step`, `step_interval` and `values` by
iteration. Where a value is a mean over several iterations, we add their number in `averaged_over`.
`written_by` and `read_from` name the program and the kind of file that the values came from.
"""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from ctypes import c_float
from typing import Any, get_args

from megatron_lite.analysis.history import (
    Format,
    History,
    Point,
    Series,
    Writer,
    as_count,
    as_float,
)
from megatron_lite.analysis.tensorboard import evaluation_of_tag, tag_of_evaluation
from megatron_lite.errors import DataError

MAX_FILE_LENGTH = 2**28  # characters
_MISSING = "nan"  # Megatron's mark for a step that was not logged, and for a NaN


def read_golden(source: str, lines: Iterable[str]) -> History:
    scalars, history = _load_json(source, lines), History(source, is_golden=True)
    sets = {tag: name for tag in scalars if (name := evaluation_of_tag(tag))}
    history.evaluations = {name: Series() for name in sets.values()}
    sizes, not_finite = Series(), []
    named = _named_series(history) | {"world-size": sizes}
    named |= {tag: history.evaluations[name] for tag, name in sets.items()}
    for tag in filter(scalars.__contains__, named):
        try:
            values = _read_values(scalars[tag])
        except ValueError as error:
            raise DataError(f'{source}: "{tag}" {error}; record the file again.') from error
        if tag != "lm loss" and tag not in sets and all(value == _MISSING for _, value in values):
            continue
        # Megatron's files have a place for a validation loss at every step that they keep.
        sparse = tag in sets and "written_by" not in scalars[tag]
        for point, value in values:
            if not (sparse and value == _MISSING):
                named[tag].add(*point)
            if tag == "lm loss" and value != _MISSING and not math.isfinite(point.value):
                not_finite.append(point)
    for start, end, _ in not_finite:
        history.nan_steps.add(start, end, 1)
    history.evaluations = {name: s for name, s in history.evaluations.items() if s.points}
    history.world_size = as_count(sizes.points[-1].value) if sizes.points else None
    history.written_by, history.format = _origin(scalars, history)
    return history


def golden_text(history: History) -> str:
    named = {tag: s.points for tag, s in _named_series(history).items() if s.known}
    if not named.keys() & {"lm loss", "throughput", "iteration-time"}:
        raise DataError(f"{history.source} holds no loss and no throughput to record.")
    if history.loss.points:  # or a run whose losses are all NaN would check no loss
        named["lm loss"] = history.loss.points
    finite = {point.end for point in history.loss.known}
    named["nan-steps"] = [p for p in history.nan_steps.known if p.value or p.end not in finite]
    if (size := history.world_size) and (last := history.step_seconds.last_iteration):
        named["world-size"] = [Point(last, last, size)]
    named |= {tag_of_evaluation(name): s.points for name, s in history.evaluations_by_set.items()}
    origin = {"written_by": history.written_by, "read_from": history.format}
    scalars = {tag: origin | _golden_entry(points) for tag, points in named.items() if points}
    return json.dumps(scalars, indent=2) + "\n"


def _named_series(history: History) -> dict[str, Series]:
    return {
        "lm loss": history.loss,
        "throughput": history.tflops,
        "iteration-time": history.step_seconds,
        "grad-norm": history.grad_norm,
        "mem-max-allocated-bytes": history.peak_memory,
        "nan-steps": history.nan_steps,
        "flops": history.flops,
        "vocab-row-flops": history.vocab_row_flops,
        "tokens": history.tokens,
        "loss-tokens": history.loss_tokens,
        "consumed-samples": history.consumed_samples,
    }


def _origin(scalars: Mapping[str, Any], history: History) -> tuple[Writer | None, Format]:
    """Where the values came from. A file that does not say so tells by its digits."""
    entries = [entry for entry in scalars.values() if isinstance(entry, dict)]
    for entry in entries:
        writer: Any = entry.get("written_by")
        kind: Any = entry.get("read_from")
        if writer in (None, *get_args(Writer)) and kind in get_args(Format):
            return writer, kind
    curves = (history.loss, history.tflops, history.step_seconds)
    values = [point.value for series in curves for point in series.known]
    recorded_here = "throughput" in scalars or any("averaged_over" in entry for entry in entries)
    if not recorded_here and all(round(value, 5) == value for value in values):
        return None, "tensorboard"
    if all(math.isclose(float(f"{value:.6E}"), value, rel_tol=1e-15) for value in values):
        return "unknown", "log"
    if all(c_float(value).value == value for value in values):
        return "unknown", "tensorboard"
    return "trainer", "metrics"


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


def _read_values(entry: Any) -> list[tuple[Point, Any]]:
    """A scalar's points in order, each with its value as the file has it."""
    values = entry.get("values") if isinstance(entry, dict) else None
    if isinstance(values, list):  # the older form: evenly spaced, and counted from 0
        first, interval = as_count(entry.get("start_step")), as_count(entry.get("step_interval"))
        if first is None or not interval:
            raise ValueError('has a list of values, but no "start_step" and "step_interval"')
        values = {str(first + 1 + i * interval): value for i, value in enumerate(values)}
    if not isinstance(values, dict):
        raise ValueError('has no "values"')
    spans = entry.get("averaged_over")
    steps = {}
    for key in values:
        if (step := as_count(key)) is None:
            raise ValueError(f"has a value for {key!r}, which is not an iteration number")
        steps[step] = key
    points = []
    for step, key in sorted(steps.items()):
        span = as_count(spans.get(key)) if isinstance(spans, dict) else None
        points.append((Point(step - (span or 1), step, as_float(values[key])), values[key]))
    return points


def _golden_entry(points: Sequence[Point]) -> dict[str, Any]:
    entry: dict[str, Any] = {
        "start_step": points[0].end,
        "end_step": points[-1].end,
        "step_interval": points[1].end - points[0].end if len(points) > 1 else 1,
        "values": {p.end: p.value if math.isfinite(p.value) else _MISSING for p in points},
    }
    if spans := {p.end: p.end - p.start for p in points if p.end - p.start > 1}:
        entry["averaged_over"] = spans
    return entry
