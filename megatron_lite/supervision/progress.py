"""This rank's progress, and the times by which it is judged."""

from __future__ import annotations

import os
import socket
import threading
import time
from dataclasses import dataclass

from megatron_lite.parallel.context import ParallelContext
from megatron_lite.supervision.blame import RankStatus
from megatron_lite.supervision.processes import process_identity

_UNBOUNDED_PHASES = ("start-up", "checkpoint")
_BEATS_PER_SECOND = 4096  # what one store is asked to take, over all ranks


@dataclass(frozen=True)
class Timing:
    period: float  # between heartbeats
    grace: float  # for every live rank to answer
    patience: float  # without progress. What is left of the timeout is for naming the culprit

    @staticmethod
    def of(hang_timeout: float, world_size: int) -> Timing:
        period = min(hang_timeout / 30, max(0.5, world_size / _BEATS_PER_SECOND))
        grace = min(hang_timeout / 6, 4 + 3 * period)
        # Four periods pass the word around. The rest is for dumps and exits on a busy host.
        winding_up = min(4 * hang_timeout / 30, 4 * period + 8)
        return Timing(period, grace, hang_timeout - grace - winding_up)


class Uptime:
    """Seconds for which this process has been running. A suspended job must not wake up hung."""

    def __init__(self, longest_gap: float) -> None:
        self._longest_gap, self._lock = longest_gap, threading.Lock()
        self._read_at, self._seconds = time.monotonic(), 0.0

    def __call__(self) -> float:
        with self._lock:
            now = time.monotonic()
            self._seconds += min(now - self._read_at, self._longest_gap)
            self._read_at = now
            return self._seconds


class ProgressTracker:
    """Written by the training thread, at the cost of one assignment; read by the heartbeat's."""

    def __init__(self, parallel: ParallelContext, uptime: Uptime) -> None:
        self._parallel, self._uptime = parallel, uptime
        self._host, self._process = socket.gethostname(), process_identity(os.getpid())
        self.thread = threading.get_ident()
        self._position = ("start-up", 0, 0)
        self._seen: object = None
        self._changed_at = 0.0

    def enter(self, phase: str, iteration: int) -> None:
        self._position = (phase, iteration, self._position[2] + 1)

    def read(self) -> RankStatus:
        parallel, meeting = self._parallel, self._parallel.barrier
        phase, iteration, entries = self._position
        counts = self._counts()
        unbounded = phase in _UNBOUNDED_PHASES or meeting.working or meeting.waiting
        completed = [group.completed for group in parallel.groups]
        state = (entries, parallel.recorder.passes, counts, completed, unbounded)
        if state != self._seen:
            self._seen, self._changed_at = state, self._uptime()
        idle = self._uptime() - self._changed_at
        return RankStatus(
            parallel.rank, self._host, self._process, iteration, phase, counts, unbounded, idle
        )

    def _counts(self) -> dict[str, int]:
        parallel, pp = self._parallel, self._parallel.pp
        counts = {f"{g.name} {g.ranks[0]}": g.issued for g in parallel.groups if g.size > 1}
        for step in (-1, 1) if pp.size > 1 else ():
            peer = pp.ranks[(pp.rank + step) % pp.size]
            link = f"link {min(peer, parallel.rank)} {max(peer, parallel.rank)}"
            counts[link] = pp.messages[peer]
        return counts | {"meetings": parallel.barrier.arrivals}
