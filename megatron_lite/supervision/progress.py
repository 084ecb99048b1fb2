"""Tracks this rank's progress, and derives the timeouts of hang detection."""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import torch.distributed as dist

from megatron_lite.config import ClusterConfig
from megatron_lite.parallel.barrier import StoreBarrier
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.supervision.hang_detection import RankStatus
from megatron_lite.supervision.processes import process_identity

CONNECTING = "connecting over "  # with the backend's name, the phase that makes process groups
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


@dataclass(frozen=True)
class Limit:
    """The time limit of start-up or of a save."""

    work: str  # its name in messages
    flag: str
    seconds: float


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


class _Age:
    """Measures the seconds since a polled value last changed."""

    def __init__(self, uptime: Uptime) -> None:
        self._uptime, self._since = uptime, 0.0
        self._value: object = None

    def of(self, value: object) -> float:
        if value != self._value:
            self._value, self._since = value, self._uptime()
        return self._uptime() - self._since


class ProgressTracker:
    """Builds this rank's status. The training thread pays one assignment for each update."""

    def __init__(self, cluster: ClusterConfig, barrier: StoreBarrier, uptime: Uptime) -> None:
        self.parallel, self.uptime = ParallelContext(barrier=barrier), uptime  # until connected
        self.pending_write: Callable[[], object] = lambda: None
        self._host, self._process = socket.gethostname(), process_identity(os.getpid())
        self.thread = threading.get_ident()
        self._position = ("start-up", 0, 0)
        self._unlimited = False
        self._idle, self._phase_age, self._write_age = (_Age(uptime) for _ in range(3))
        # These phases are long work. Each has a limit of its own, in place of hang detection.
        self._limits = {
            "start-up": Limit(
                "start-up", "--startup-timeout-seconds", cluster.startup_timeout_seconds
            ),
            "checkpoint": Limit("a save", "--save-timeout-seconds", cluster.save_timeout_seconds),
        }

    def set_phase(self, phase: str, iteration: int) -> None:
        self._position = (phase, iteration, self._position[2] + 1)

    @contextmanager
    def unlimited(self) -> Iterator[None]:
        """Lift the phase's time limit during a block. It starts anew afterwards."""
        outer, self._unlimited = self._unlimited, True
        try:
            yield
        finally:
            self.set_phase(*self._position[:2])
            self._unlimited = outer

    def exceeded_limit(self) -> Limit | None:
        """The limit, if any, that this rank's phase or background save has exceeded."""
        unlimited, position, write = self._unlimited, self._position, self.pending_write()
        phase_age, write_age = self._phase_age.of(position), self._write_age.of(write)
        if (limit := self._limits.get(position[0])) and not unlimited and phase_age > limit.seconds:
            return limit
        limit = self._limits["checkpoint"]
        return limit if write and write_age > limit.seconds else None

    def status(self) -> RankStatus:
        parallel, barrier = self.parallel, self.parallel.barrier
        phase, iteration, updates = self._position
        counts = self._op_counts()
        if phase.startswith(CONNECTING):  # every rank makes every group, so these are comparable
            counts["process groups"] = dist.get_pg_count()
        untimed = phase in self._limits or barrier.in_block or barrier.waiting
        completed = [group.completed for group in parallel.groups]
        idle = self._idle.of((updates, parallel.recorder.passes, counts, completed, untimed))
        where = (barrier.rank, self._host, self._process, iteration, phase)
        return RankStatus(*where, counts, untimed, idle, writing=bool(self.pending_write()))

    def _op_counts(self) -> dict[str, int]:
        parallel, pp = self.parallel, self.parallel.pp
        counts = {f"{g.name} {g.ranks[0]}": g.issued for g in parallel.groups if g.size > 1}
        for step in (-1, 1) if pp.size > 1 else ():
            peer = pp.ranks[(pp.rank + step) % pp.size]
            link = f"link {min(peer, parallel.rank)} {max(peer, parallel.rank)}"
            counts[link] = pp.p2p_ops[peer]
        return counts | {"barrier": parallel.barrier.num_waits}
