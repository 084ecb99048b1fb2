"""Timestamps for timing spans: clock readings on the CPU, and CUDA events on a GPU."""

import torch

from megatron_lite.clock import Clock


class CpuTimestamps:
    """Readings of the run's clock."""

    cheap = True  # whether every collective of every layer can afford two timestamps

    def __init__(self, clock: Clock) -> None:
        self._clock = clock

    def record(self) -> float:
        return self._clock()

    def seconds(self, start: float, end: float) -> float:
        return end - start


class CudaTimestamps:
    """A pool of CUDA events. `record` never blocks; `seconds` does, and frees both events."""

    cheap = False

    def __init__(self) -> None:
        self._free: list[torch.cuda.Event] = []

    def record(self) -> torch.cuda.Event:
        event = self._free.pop() if self._free else torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def seconds(self, start: torch.cuda.Event, end: torch.cuda.Event) -> float:
        end.synchronize()
        milliseconds = start.elapsed_time(end)
        self._free += (start, end)
        return milliseconds / 1000
