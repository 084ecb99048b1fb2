"""Times the parts of each step, for Megatron's timers and for the straggler detector.

A span leaves two marks on the device's time line. They are read at the next log event, so that
timing never makes the host wait for the device.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from megatron_lite.clock import Clock, Recorder
from megatron_lite.config import Config
from megatron_lite.telemetry.timeline import CudaTimeline, HostTimeline, Timeline

# Past this many unread spans, each new one reads the oldest, which the device passed long ago.
MAX_UNREAD = 16384

_NOTHING = nullcontext()
_FIRST_SPAN = "batch-generator"  # every step begins by fetching its batch
_LAYER_GROUPS = ("tp", "cp", "kv")  # these communicate in every layer
# Host groups serve logs, checkpoints and the loader's thread: no part of a step on the device.
_HOST_GROUPS = ("world-gloo", "dp")

_Total = tuple[defaultdict[str, float], str]  # where a span's seconds are added


@dataclass(frozen=True)
class StepTimes:
    """How one rank spent one step, in seconds."""

    compute: float  # forward and backward, less the waits inside them
    data: float
    waits: dict[str, float]  # by group


def _seconds() -> defaultdict[str, float]:
    return defaultdict(float)


@dataclass
class _Tally:
    """The running sums of one step.

    Where marks are dear, the waits inside layers are timed on the first microbatch (the one that
    every step has), and the others are taken to wait for the same share of their time. The first
    wait of each pass is always timed, and is no part of that share: it is where a rank waits for
    a peer that set out late.
    """

    parts: defaultdict[str, float] = field(default_factory=_seconds)
    waits: defaultdict[str, float] = field(default_factory=_seconds)
    sampled_waits: defaultdict[str, float] = field(default_factory=_seconds)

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
    """With neither timers nor the detector on, every span is one test and a shared no-op."""

    def __init__(self, config: Config, device: torch.device, clock: Clock) -> None:
        logging = config.logging
        self._timeline: Timeline = CudaTimeline() if device.type == "cuda" else HostTimeline(clock)
        self._timing = logging.timing_log_level > 0
        self.detecting = logging.log_straggler and not logging.disable_straggler_on_startup
        self._suspended = False
        self._unread: deque[tuple[Any, Any, tuple[_Total, ...]]] = deque()
        self._timers = _seconds()
        self._steps: list[_Tally] = []
        self._step: _Tally | None = None
        self._pass: str | None = None  # inside a forward or backward pass: "sampled" or "others"
        self._pass_has_waited = False

    def span(self, name: str) -> AbstractContextManager[None]:
        if self._suspended or not (self._timing or self.detecting):
            return _NOTHING
        if name == _FIRST_SPAN and self.detecting:
            self._step = _Tally()
            self._steps.append(self._step)
            return self._timed((self._timers, name), (self._step.parts, "data"))
        return self._timed((self._timers, name)) if self._timing else _NOTHING

    def compute(self, name: str, microbatch: int) -> AbstractContextManager[None]:
        self.passes += 1
        if self._step is None or self._suspended:
            return self.span(name)
        return self._timed_pass(self._step, name, microbatch)

    def wait(self, group: str) -> AbstractContextManager[None]:
        step = self._step
        if step is None or self._suspended or group in _HOST_GROUPS:
            return _NOTHING
        if self._pass is None:
            return self._timed((step.waits, group))
        if group in _LAYER_GROUPS and not self._timeline.cheap:
            if self._pass_has_waited:
                sampled = self._pass == "sampled"
                return self._timed((step.sampled_waits, group)) if sampled else _NOTHING
            self._pass_has_waited = True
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
        timers, self._timers = self._timers, _seconds()
        return dict(timers)

    def take_steps(self) -> list[StepTimes]:
        """The steps since the last call, if the detector was on."""
        self._read()
        steps, self._steps, self._step = self._steps, [], None
        return [step.times() for step in steps]

    @contextmanager
    def _timed_pass(self, step: _Tally, name: str, microbatch: int) -> Iterator[None]:
        self._pass = "sampled" if microbatch == 0 else "others"
        self._pass_has_waited = False
        with self._timed((self._timers, name), (step.parts, self._pass)):
            yield
        self._pass = None

    @contextmanager
    def _timed(self, *totals: _Total) -> Iterator[None]:
        start = self._timeline.mark()
        yield
        self._unread.append((start, self._timeline.mark(), totals))
        if len(self._unread) > MAX_UNREAD:
            self._read(leave=MAX_UNREAD)

    def _read(self, leave: int = 0) -> None:
        while len(self._unread) > leave:
            start, end, totals = self._unread.popleft()
            seconds = self._timeline.seconds(start, end)
            for sums, key in totals:
                sums[key] += seconds
