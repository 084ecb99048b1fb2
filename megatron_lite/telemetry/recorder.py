"""Times the parts of each step, for Megatron's timers and for the straggler detector.

A span records two timestamps, which on a GPU are CUDA events. They are read at the next log event,
so that timing never makes the host wait for the device.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from megatron_lite.clock import Clock, Recorder
from megatron_lite.config import Config
from megatron_lite.telemetry.timestamps import CpuTimestamps, CudaTimestamps

# Beyond this many unread spans, each new one reads the oldest, whose events finished long ago.
MAX_PENDING = 16384

_NO_OP = nullcontext()
_FIRST_SPAN = "batch-generator"  # every step begins by fetching its batch
_LAYER_GROUPS = ("tp", "cp", "kv", "ep")  # these communicate in every layer

_Accumulator = tuple[defaultdict[str, float], str]  # a dict of totals, and the key to add to


@dataclass(frozen=True)
class StepTimes:
    """How one rank spent one step, in seconds."""

    compute: float  # forward and backward, minus the waits inside them
    data: float
    waits: dict[str, float]  # by group


def _zero_totals() -> defaultdict[str, float]:
    return defaultdict(float)


@dataclass
class _StepTotals:
    """The running totals of one step.

    CUDA events are too costly for every collective. So waits inside layers are timed on the first
    microbatch only, and the others are assumed to wait for the same share of their time. A pass's
    first wait in each group is always timed and is not part of that share, because it is where a
    rank waits for a peer that started late.
    """

    parts: defaultdict[str, float] = field(default_factory=_zero_totals)
    waits: defaultdict[str, float] = field(default_factory=_zero_totals)
    sampled_waits: defaultdict[str, float] = field(default_factory=_zero_totals)

    def times(self) -> StepTimes:
        parts, waits = self.parts, dict(self.waits)
        sampled = parts["sampled"] - parts["wait in sampled"]
        busy = sampled + parts["others"] - parts["wait in others"]
        compute = busy
        for group, seconds in self.sampled_waits.items():
            estimate = seconds * busy / sampled if sampled > 0 else 0.0
            waits[group] = waits.get(group, 0.0) + estimate
            compute -= estimate
        return StepTimes(max(compute, 0.0), parts["data"], waits)


class SpanRecorder(Recorder):
    """The real `Recorder`. With timers and the detector off, each span is a shared no-op."""

    def __init__(self, config: Config, device: torch.device, clock: Clock) -> None:
        logging = config.logging
        self._timestamps = CudaTimestamps() if device.type == "cuda" else CpuTimestamps(clock)
        self._timers_on = logging.timing_log_level > 0
        self.detector_on = logging.log_straggler and not logging.disable_straggler_on_startup
        self._suspended = False
        self._pending: deque[tuple[Any, Any, tuple[_Accumulator, ...]]] = deque()
        self._timers = _zero_totals()
        self._steps: list[_StepTotals] = []
        self._step: _StepTotals | None = None
        self._pass: str | None = None  # inside a forward or backward pass: "sampled" or "others"
        self._waited_in_pass: set[str] = set()  # by group

    def span(self, name: str) -> AbstractContextManager[None]:
        if self._suspended or not (self._timers_on or self.detector_on):
            return _NO_OP
        if name == _FIRST_SPAN and self.detector_on:
            self._step = _StepTotals()
            self._steps.append(self._step)
            return self._timed((self._timers, name), (self._step.parts, "data"))
        return self._timed((self._timers, name)) if self._timers_on else _NO_OP

    def compute(self, name: str, microbatch: int) -> AbstractContextManager[None]:
        self.passes += 1
        if self._step is None or self._suspended:
            return self.span(name)
        return self._timed_pass(self._step, name, microbatch)

    def wait(self, group: str) -> AbstractContextManager[None]:
        step = self._step
        if step is None or self._suspended:
            return _NO_OP
        if self._pass is None:
            return self._timed((step.waits, group))
        if group in _LAYER_GROUPS and not self._timestamps.cheap:
            if group in self._waited_in_pass:
                sampled = self._pass == "sampled"
                return self._timed((step.sampled_waits, group)) if sampled else _NO_OP
            self._waited_in_pass.add(group)
        return self._timed((step.waits, group), (step.parts, f"wait in {self._pass}"))

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Record nothing: evaluation and saves use the same layers and groups as training."""
        before, self._suspended = self._suspended, True
        try:
            yield
        finally:
            self._suspended = before

    def take_timers(self) -> dict[str, float]:
        """Seconds under each of Megatron's timer names since the last call."""
        self._read()
        timers, self._timers = self._timers, _zero_totals()
        return dict(timers)

    def take_steps(self) -> list[StepTimes]:
        """The steps since the last call, if the detector was on."""
        self._read()
        steps, self._steps, self._step = self._steps, [], None
        return [step.times() for step in steps]

    @contextmanager
    def _timed_pass(self, step: _StepTotals, name: str, microbatch: int) -> Iterator[None]:
        self._pass = "sampled" if microbatch == 0 else "others"
        self._waited_in_pass.clear()
        with self._timed((self._timers, name), (step.parts, self._pass)):
            yield
        self._pass = None

    @contextmanager
    def _timed(self, *totals: _Accumulator) -> Iterator[None]:
        start = self._timestamps.record()
        yield
        self._pending.append((start, self._timestamps.record(), totals))
        if len(self._pending) > MAX_PENDING:
            self._read(leave=MAX_PENDING)

    def _read(self, leave: int = 0) -> None:
        while len(self._pending) > leave:
            start, end, totals = self._pending.popleft()
            seconds = self._timestamps.seconds(start, end)
            for sums, key in totals:
                sums[key] += seconds
