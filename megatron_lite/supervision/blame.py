"""From every rank's heartbeat to the rank that holds up the job. Pure, and linear in the ranks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal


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
    unbounded: bool = False  # in work that has no time limit, or waiting for such work
    idle: float = 0.0  # seconds since any of the above changed
    neighbour_silence: float = 0.0  # seconds since the heartbeat of the rank before this one did
    roll: int = 0  # the last roll call answered
    serial: int = 0


@dataclass(frozen=True)
class Finding:
    """`silent` ranks do not answer. `stuck` ones answer, and others wait for them. So do `busy`
    ones, whose work has no time limit. In a `standstill`, no rank is behind the rest."""

    kind: Literal["silent", "stuck", "busy", "standstill"]
    ranks: tuple[int, ...]


def blame(
    beats: Sequence[RankStatus], roll: int, patience: float, silence: float
) -> Finding | None:
    """Judge the latest beats after roll call number `roll`. None: the job is only slow.

    A rank may go `patience` seconds without progress, and `silence` seconds without a heartbeat.
    """
    if absent := [beat for beat in beats if beat.roll < roll]:
        # One missed call proves little: a long call into C can keep every other thread out.
        overdue = any(beat.neighbour_silence >= silence for beat in beats if beat.roll >= roll)
        return _finding("silent", absent) if overdue else None

    awaited = _awaited(beats)
    if not awaited:
        still = all(beat.idle >= patience for beat in beats)
        bounded = [beat for beat in beats if not beat.unbounded]
        return _finding("standstill", bounded) if still and bounded else None
    late = [beat for beat in awaited if beat.idle >= patience]
    if stuck := [beat for beat in late if not beat.unbounded]:
        return _finding("stuck", stuck)
    return _finding("busy", late) if late else None


def _awaited(beats: Sequence[RankStatus]) -> list[RankStatus]:
    """The ends of the chains of waiting: ranks behind a peer somewhere, and ahead of none.

    Being behind is not enough. A rank that waits for the culprit in one group is itself late for
    the next collective of another.
    """
    lowest: dict[str, int] = {}
    highest: dict[str, int] = {}
    for beat in beats:
        for channel, count in beat.counts.items():
            lowest[channel] = min(count, lowest.get(channel, count))
            highest[channel] = max(count, highest.get(channel, count))
    return [
        beat
        for beat in beats
        if any(count < highest[channel] for channel, count in beat.counts.items())
        and all(count == lowest[channel] for channel, count in beat.counts.items())
    ]


def _finding(
    kind: Literal["silent", "stuck", "busy", "standstill"], beats: Sequence[RankStatus]
) -> Finding:
    return Finding(kind, tuple(beat.rank for beat in beats))
