"""Finds the ranks that block a job from every rank's status. Pure, and linear in the ranks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

HangKind = Literal["unresponsive", "stuck", "busy", "all_stalled", "overdue"]


@dataclass(frozen=True)
class RankStatus:
    """A rank's heartbeat. A background thread sends it, so it goes on if training is stuck."""

    rank: int
    host: str = ""
    process: str = ""  # see `process_identity`
    iteration: int = 0
    phase: str = "start-up"
    # Operations issued on each channel: a group, a pair of pipeline neighbours, or the store
    # barrier. In a healthy job, all ranks of a channel reach the same count.
    counts: Mapping[str, int] = field(default_factory=dict)
    untimed: bool = False  # in long work that makes no visible progress, or waiting for such work
    idle: float = 0.0  # seconds since any of the above changed
    neighbour_silence: float = 0.0  # seconds since the previous rank's last heartbeat
    roll_call: int = 0  # the last roll call answered
    writing: bool = False  # a checkpoint, perhaps in the background
    sequence: int = 0  # makes each heartbeat differ from the last


@dataclass(frozen=True)
class Hang:
    """The ranks that block the job, and how.

    `unresponsive` ranks send no heartbeat. `stuck` ranks send one, but make no progress while
    others wait. `busy` ranks do the same in long work. With `all_stalled`, no rank is behind the
    rest. `overdue` ranks hold up a start-up or a save that has passed its own time limit.
    """

    kind: HangKind
    ranks: tuple[int, ...]


def detect_hang(
    statuses: Sequence[RankStatus], roll_call: int, max_stall: float, max_silence: float
) -> Hang | None:
    """Classify the statuses read after roll call `roll_call`. None means that the job is only slow.

    A rank may go `max_stall` seconds without progress, and `max_silence` without a heartbeat.
    """
    if absent := [status for status in statuses if status.roll_call < roll_call]:
        # One missed roll call proves little: a long C call can hold the GIL.
        present = (status for status in statuses if status.roll_call >= roll_call)
        overdue = any(status.neighbour_silence >= max_silence for status in present)
        return _hang_of("unresponsive", absent) if overdue else None

    blocking = _blocking_ranks(statuses)
    if not blocking:
        still = all(status.idle >= max_stall for status in statuses)
        timed = [status for status in statuses if not status.untimed]
        return _hang_of("all_stalled", timed) if still and timed else None
    late = [status for status in blocking if status.idle >= max_stall]
    if stuck := [status for status in late if not status.untimed]:
        return _hang_of("stuck", stuck)
    return _hang_of("busy", late) if late else None


def find_overdue(statuses: Sequence[RankStatus], roll_call: int) -> Hang:
    """The ranks to name when start-up or a save has taken too long."""
    if absent := [status for status in statuses if status.roll_call < roll_call]:
        return _hang_of("unresponsive", absent)
    writing = [status for status in statuses if status.writing]
    return _hang_of("overdue", writing or _blocking_ranks(statuses) or statuses)


def _blocking_ranks(statuses: Sequence[RankStatus]) -> list[RankStatus]:
    """The ranks that have issued fewer operations than a peer on some channel, and more on none.

    Being behind is not enough: a rank that waits for a stuck one in one group is itself late for
    the next collective of another group.
    """
    lowest: dict[str, int] = {}
    highest: dict[str, int] = {}
    for status in statuses:
        for channel, count in status.counts.items():
            lowest[channel] = min(count, lowest.get(channel, count))
            highest[channel] = max(count, highest.get(channel, count))
    return [
        status
        for status in statuses
        if any(count < highest[channel] for channel, count in status.counts.items())
        and all(count == lowest[channel] for channel, count in status.counts.items())
    ]


def _hang_of(kind: HangKind, statuses: Sequence[RankStatus]) -> Hang:
    return Hang(kind, tuple(status.rank for status in statuses))
