"""Reads printed logs: ours, and those of old and new Megatron.

Patterns may match anywhere in a line, so a launcher's prefix does no harm.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

from megatron_lite.analysis.history import History, as_float

_ITERATION = re.compile(r"iteration\s+(\d{1,15})/\s*\d+\s*\|")
_VALIDATION = re.compile(
    r"validation loss at iteration (\d{1,15})( on test set| on validation set)?[^|]{0,500}\| "
    r"lm loss value: (\S+) \|"
)
_NAMED_SET = re.compile(r" (valid|test)(?:ation)? set (.{1,500}) \| step (\d{1,15}) \| loss (\S+) ")
_MEMORY = re.compile(r" iterations\) memory \(MB\) .{0,100}\| max allocated: (\S{1,40}) \|")
_SUMMARY = re.compile(r"\| goodput \S{1,10} \| peak memory (\S{1,40}) GiB")
_WORLD_SIZE = re.compile(r"  world_size \.+ (\d{1,9})\s*$")  # in the listing of the arguments
_ETPT = re.compile(r"MxEtpt/Rnk: (\S{1,40})TF/")
_LOADED = re.compile(r"successfully loaded checkpoint .{0,5000} at iteration\s+(\d{1,15})")
_OUR_START = re.compile(r"megatron_lite \d|running on (?:CPU|CUDA).{1,300}; kernels: ")
_OUR_ERROR = re.compile(r"\s*(?:\d+: )?error: ")
_NEW_TIMESTAMP = re.compile(r":\d\d\.\d{6}\] iteration")


@dataclass(frozen=True)
class _IterationLine:
    iteration: int
    fields: dict[str, str]
    resumed_from: int | None  # set on the first line of each process
    world_size: int | None


def read_stdout(source: str, lines: Iterable[str]) -> History:
    reader = _LogReader(History(source, "log"))
    for line in lines:
        reader.add(line)
    history = reader.history
    _add_windows(history, reader.found, reader.new_timestamps and not history.written_by)
    return history


class _LogReader:
    """Collects the iteration lines, whose windows are known only at the end, and reads the rest."""

    def __init__(self, history: History) -> None:
        self.history = history
        self.found: list[_IterationLine] = []
        self.new_timestamps = False
        self._resumed_from: int | None = 0
        self._ended = False

    def add(self, line: str) -> None:
        history = self.history
        latest = self.found[-1].iteration if self.found else 0
        if match := _ITERATION.search(line):
            self._iteration(int(match[1]), _fields(line[match.end() :]), latest)
            self.new_timestamps |= bool(_NEW_TIMESTAMP.search(line))
        elif match := _ETPT.search(line):
            # This line has no iteration number. Use the last iteration line's, if the log has any.
            iteration = latest if self.found else history.etpt.last_iteration + 1
            history.etpt.add(iteration - 1, iteration, as_float(match[1]))
        elif match := _VALIDATION.search(line):
            self._validation(int(match[1]), match[2], as_float(match[3]))
            name, at = "test" if match[2] == " on test set" else "valid", int(match[1])
            history.add_rewards(name, at, at, _fields(line[match.end() :]))
        elif match := _NAMED_SET.search(line):
            history.add_evaluation(f"{match[1]}: {match[2]}", int(match[3]), as_float(match[4]))
        elif match := _MEMORY.search(line):
            history.add_peak_memory(latest, as_float(match[1]) * 2**20)
        elif match := _SUMMARY.search(line):
            history.add_peak_memory(latest, as_float(match[1]) * 2**30)
            history.written_by = "trainer"  # --logging-level may have left the banner out
            history.is_stale, self._ended = False, True
        elif match := _LOADED.search(line):
            self._resumed_from = int(match[1])
        elif match := _WORLD_SIZE.search(line):
            history.world_size, history.is_stale = int(match[1]), bool(self.found)
        elif _OUR_START.search(line):
            history.written_by, history.is_stale = "trainer", bool(self.found)
        elif "[before the start of training step]" in line:  # --logging-level keeps this line
            history.is_stale = bool(self.found)
        elif "[after training is done]" in line:  # a finished run that is restarted has no step
            history.is_stale = False
        elif self._ended and _OUR_ERROR.match(line):
            history.is_stale = True

    def _iteration(self, iteration: int, fields: dict[str, str], latest: int) -> None:
        history = self.history
        if "loss scale" not in fields and "lm loss" not in fields:  # it was cut short
            return
        if history.is_stale and self._resumed_from is None:
            self._resumed_from = 0
        if history.is_stale or iteration <= latest:
            history.rewind(iteration - 1 if self._resumed_from is None else self._resumed_from)
        self.found.append(_IterationLine(iteration, fields, self._resumed_from, history.world_size))
        self._resumed_from, history.is_stale, self._ended = None, False, False

    def _validation(self, iteration: int, final: str | None, loss: float) -> None:
        history = self.history
        if final == " on test set":
            history.add_evaluation("test", iteration, loss)
            return
        if final:
            history.final_validation.add(iteration, iteration, loss)
        # Megatron's last score is of new samples, so it must not replace the one before it.
        earlier = history.evaluations.get("valid")
        if not (final and earlier and earlier.get(iteration)):
            history.add_evaluation("valid", iteration, loss)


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
        history.nan_steps.add(start, end, _nan_steps(fields))
        history.add_rewards("train", start, end, fields)
        for series, name, unit in (
            (history.tflops, "throughput per GPU (TFLOP/s/GPU)", 1),
            (history.step_seconds, "elapsed time per iteration (ms)", 1000),
            (history.grad_norm, "grad norm", 1),
            (history.lr, "learning rate", 1),
        ):
            if name in fields:
                series.add(start, end, as_float(fields[name]) / unit)
        tflops, seconds = history.tflops.get(end), history.step_seconds.get(end)
        if history.written_by and line.world_size and tflops and seconds and seconds.value:
            history.flops.add(start, end, 1e12 * tflops.value * seconds.value * line.world_size)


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


def _nan_steps(fields: dict[str, str]) -> float:
    """How many of the window's losses were NaN or infinite."""
    counted = as_float(fields.get("number of nan iterations", 0))
    skipped = as_float(fields.get("number of skipped iterations")) > 0
    has_no_update = skipped and as_float(fields.get("lm loss", 0)) == 0
    return counted if has_no_update or math.isfinite(_loss(fields)) else max(1, counted)
