"""Reads printed logs: ours, and those of old and new Megatron.

Patterns may match anywhere in a line, so a launcher's prefix does no harm.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

from megatron_lite.analysis.history import History, Series, as_float

_ITERATION = re.compile(r"iteration\s+(\d{1,15})/\s*\d+\s*\|")
_VALIDATION = re.compile(
    r"validation loss at iteration (\d{1,15})( on test set)?[^|]{0,500}\| lm loss value: (\S+) \|"
)
_ETPT = re.compile(r"MxEtpt/Rnk: (\S{1,40})TF/")
_LOADED = re.compile(r"successfully loaded checkpoint .{0,5000} at iteration\s+(\d{1,15})")
_OUR_BANNER = re.compile(r"megatron_lite \d")
_NEW_TIMESTAMP = re.compile(r":\d\d\.\d{6}\] iteration")


@dataclass(frozen=True)
class _IterationLine:
    iteration: int
    fields: dict[str, str]
    resumed_from: int | None  # set on the first line of each process


def read_stdout(source: str, lines: Iterable[str]) -> History:
    history, found = History(source), list[_IterationLine]()
    resumed_from: int | None = 0
    ours = new_timestamps = False
    for line in lines:
        if match := _ITERATION.search(line):
            fields = _fields(line[match.end() :])
            if "loss scale" in fields or "lm loss" in fields:  # else it was cut short
                found.append(_IterationLine(int(match[1]), fields, resumed_from))
                new_timestamps |= bool(_NEW_TIMESTAMP.search(line))
                resumed_from = None
        elif match := _ETPT.search(line):
            # This line has no iteration number. Use the last iteration line's, if the log has any.
            iteration = found[-1].iteration if found else history.etpt.last_iteration + 1
            history.etpt.add(iteration - 1, iteration, as_float(match[1]))
        elif match := _VALIDATION.search(line):
            series = history.evaluations.setdefault("test" if match[2] else "valid", Series())
            series.add(int(match[1]), int(match[1]), as_float(match[3]))
        elif match := _LOADED.search(line):
            resumed_from = int(match[1])
        elif _OUR_BANNER.search(line):
            ours = True
    _add_windows(history, found, may_overlap=new_timestamps and not ours)
    return history


def _fields(text: str) -> dict[str, str]:
    """A line's `name: value` fields. Text after the last bar is truncated or from another rank."""
    pairs = (field.rpartition(":") for field in text.split("|")[:-1])
    return {name.strip(): value for name, _, value in pairs}


def _add_windows(history: History, lines: list[_IterationLine], may_overlap: bool) -> None:
    """Work out which iterations each line averages over.

    New Megatron prints an extra line after a process's first iteration, and does not reset its
    sums there. So the line after that one averages over the first iteration again.
    """
    interval = _log_interval(lines)
    previous, process_start, batch_size = 0, 0, None
    for line in lines:
        end, fields = line.iteration, line.fields
        if line.resumed_from is not None:
            previous = process_start = line.resumed_from
        restarted = line.resumed_from is not None or end <= previous
        if restarted or fields.get("global batch size") != batch_size:
            history.breaks.add(end)
        start = max(end - interval, previous if previous < end else 0)
        repeats_first = may_overlap and previous == process_start + 1 and end > previous
        if repeats_first and interval > 1:
            start = process_start
        previous, batch_size = end, fields.get("global batch size")

        # At interval 1, drop that line's loss: this may also be our own log, without its banner.
        if not (repeats_first and interval == 1):
            history.loss.add(start, end, _loss(fields))
        if (text := fields.get("throughput per GPU (TFLOP/s/GPU)")) is not None:
            history.tflops.add(start, end, as_float(text))
        if (text := fields.get("elapsed time per iteration (ms)")) is not None:
            history.step_seconds.add(start, end, as_float(text) / 1000)


def _log_interval(lines: list[_IterationLine]) -> int:
    """The commonest gap between lines. Ties go to the larger: end windows can be short."""
    iterations = [0, *sorted({line.iteration for line in lines})]
    gaps = [b - a for a, b in pairwise(iterations) if b > a]
    if len(gaps) > 2 and iterations[1] > 2 * max(gaps[1:]):
        del gaps[0]  # the log begins in the middle of the run
    if iterations[1:2] == [1] and len(iterations) > 2 and iterations[2] - 1 not in gaps[2:]:
        gaps[:2] = [iterations[2]]  # the extra first line splits a window
    return max(Counter(gaps).items(), key=lambda gap: gap[::-1], default=(1, 0))[0]


def _loss(fields: dict[str, str]) -> float:
    """The line's loss, or NaN. Megatron omits a NaN loss, and prints 0 for a skipped window."""
    loss = as_float(fields.get("lm loss"))
    skipped = as_float(fields.get("number of skipped iterations")) > 0
    return math.nan if loss == 0 and skipped else loss
