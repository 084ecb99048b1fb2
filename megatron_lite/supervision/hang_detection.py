"""From every rank's heartbeat to the rank that holds up the job. Pure, and linear in the ranks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

HangKind = Literal["unresponsive", "stuck", "busy", "all_stalled"]


@dataclass(frozen=True)
class RankStatus:
    """What a rank says about itself, from a thread that outlives a stuck main thread."""

    rank: int
    host: str = ""
    process: str = ""  # see `processes.identity`
    iteration: int = 0
    phase: str = "start-up"
    # Operations begun, for each channel: a group, two neighbours of a pipeline, or the meetings.
    # The ranks of a channel all reach the same count in the end.
    counts: Mapping[str, int] = field(default_factory=dict)
    untimed: bool = False  # in work that has no time limit, or waiting for such work
    idle: float = 0.0  # seconds since any of the above changed
    neighbour_silence: float = 0.0  # seconds since the heartbeat of the rank before this one did
    roll_call: int = 0  # the last roll call answered
    sequence: int = 0


@dataclass(frozen=True)
class Hang:
    """`silent` ranks do not answer. `stuck` ones answer, and others wait for them. So do `busy`
    ones, whose work has no time limit. In a `standstill`, no rank is behind the rest."""

    kind: HangKind
    ranks: tuple[int, ...]


def detect_hang(
    statuses: Sequence[RankStatus], roll_call: int, max_stall: float, max_silence: float
) -> Hang | None:
    """Judge the latest beats after roll call number `roll`. None: the job is only slow.

    A rank may go `patience` seconds without progress, and `silence` seconds without a heartbeat.
    """
    if absent := [status for status in statuses if status.roll_call < roll_call]:
        # One missed call proves little: a long call into C can keep every other thread out.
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


def _blocking_ranks(statuses: Sequence[RankStatus]) -> list[RankStatus]:
    """The ends of the chains of waiting: ranks behind a peer somewhere, and ahead of none.

    Being behind is not enough. A rank that waits for the culprit in one group is itself late for
    the next collective of another.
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
