"""Tracks this rank's progress, and derives the timeouts of hang detection."""

import os
import socket
import threading
import time
from dataclasses import dataclass
from typing import Self

from megatron_lite.parallel.context import ParallelContext
from megatron_lite.supervision.hang_detection import RankStatus
from megatron_lite.supervision.processes import process_identity

_UNTIMED_PHASES = ("start-up", "checkpoint")
_MAX_HEARTBEATS_PER_SECOND = 4096  # the load on the store, over all ranks


@dataclass(frozen=True)
class Timeouts:
    """`--hang-timeout-seconds`, divided among the steps of detecting a hang. In seconds."""

    heartbeat: float  # between heartbeats
    reply: float  # for every live rank to answer a roll call
    stall: float  # without progress, before the hang check starts

    @classmethod
    def derive(cls, hang_timeout: float, world_size: int) -> Self:
        heartbeat = min(hang_timeout / 30, max(0.5, world_size / _MAX_HEARTBEATS_PER_SECOND))
        reply = min(hang_timeout / 6, 4 + 3 * heartbeat)
        # Four heartbeats spread the failure. The rest is for dumps and exits on a busy host.
        shutdown = min(4 * hang_timeout / 30, 4 * heartbeat + 8)
        return cls(heartbeat, reply, hang_timeout - reply - shutdown)


class Uptime:
    """A monotonic clock that skips long gaps, so that a suspended job does not look hung."""

    def __init__(self, max_gap: float) -> None:
        self._max_gap, self._lock = max_gap, threading.Lock()
        self._read_at, self._seconds = time.monotonic(), 0.0

    def __call__(self) -> float:
        with self._lock:
            now = time.monotonic()
            self._seconds += min(now - self._read_at, self._max_gap)
            self._read_at = now
            return self._seconds


class ProgressTracker:
    """Builds this rank's status. The training thread pays one assignment for each update."""

    def __init__(self, parallel: ParallelContext, uptime: Uptime) -> None:
        self._parallel, self.uptime = parallel, uptime
        self._host, self._process = socket.gethostname(), process_identity(os.getpid())
        self.thread = threading.get_ident()
        self._position = ("start-up", 0, 0)
        self._last_state: object = None
        self._changed_at = 0.0

    def set_phase(self, phase: str, iteration: int) -> None:
        self._position = (phase, iteration, self._position[2] + 1)

    def status(self) -> RankStatus:
        parallel, barrier = self._parallel, self._parallel.barrier
        phase, iteration, updates = self._position
        counts = self._op_counts()
        untimed = phase in _UNTIMED_PHASES or barrier.in_block or barrier.waiting
        completed = [group.completed for group in parallel.groups]
        state = (updates, parallel.recorder.passes, counts, completed, untimed)
        if state != self._last_state:
            self._last_state, self._changed_at = state, self.uptime()
        idle = self.uptime() - self._changed_at
        return RankStatus(
            parallel.rank, self._host, self._process, iteration, phase, counts, untimed, idle
        )

    def _op_counts(self) -> dict[str, int]:
        parallel, pp = self._parallel, self._parallel.pp
        counts = {f"{g.name} {g.ranks[0]}": g.issued for g in parallel.groups if g.size > 1}
        for step in (-1, 1) if pp.size > 1 else ():
            peer = pp.ranks[(pp.rank + step) % pp.size]
            link = f"link {min(peer, parallel.rank)} {max(peer, parallel.rank)}"
            counts[link] = pp.p2p_ops[peer]
        return counts | {"barrier": parallel.barrier.num_waits}
