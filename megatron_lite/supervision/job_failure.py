"""The failure that ends a job, and the message for each cause."""

import traceback
from collections.abc import Sequence
from dataclasses import dataclass, replace

from megatron_lite.errors import Error, TrainingError
from megatron_lite.parallel.failure import (
    error_class_name,
    mark_reported,
    name_ranks,
    rebuild_error,
)
from megatron_lite.parallel.rendezvous import network_advice
from megatron_lite.supervision.hang_detection import Hang, RankStatus
from megatron_lite.supervision.progress import CONNECTING, Limit


@dataclass(frozen=True)
class JobFailure:
    """Why the job ends. One rank builds and prints it, and every rank exits with its error."""

    message: str
    error_class: str = TrainingError.__name__
    stack: str = ""
    is_hang: bool = False  # training threads may never return, so the watchdog exits
    to_kill: Sequence[str] = ()  # the `process_identity` of each unresponsive rank

    def to_error(self) -> Error:
        error = rebuild_error(self.error_class, self.message)
        mark_reported(error)
        return error


def _rank_label(status: RankStatus) -> str:
    return f"rank {status.rank} on {status.host} at iteration {status.iteration} ({status.phase})"


def from_exception(
    error: BaseException, status: RankStatus, on_all_ranks: bool = False
) -> JobFailure:
    if isinstance(error, Error):
        origin = "" if on_all_ranks else f"\n(raised by {_rank_label(status)})"
        return JobFailure(f"{error}{origin}", error_class_name(error))
    summary = f"{type(error).__name__}: {error}".splitlines()[0]
    stack = "".join(traceback.format_exception(error)).rstrip()
    return JobFailure(f"{_rank_label(status)} raised {summary}", stack=stack)


def from_hang(hang: Hang, statuses: Sequence[RankStatus], roll_call: int, stack: str) -> JobFailure:
    first, others = statuses[hang.ranks[0]], _other_ranks(hang.ranks[1:])
    if hang.kind == "unresponsive":
        first = _with_latest_position(first, statuses, roll_call)
        return JobFailure(
            f"{_rank_label(first)} stopped answering{others}: it is frozen, cut off or dead. "
            "If it was killed, look for the kernel's out-of-memory killer in the log of its host.",
            is_hang=True,
            to_kill=[statuses[rank].process for rank in hang.ranks],
        )
    stalled = f"{_rank_label(first)} has made no progress for {first.idle:.0f} s"
    if hang.kind == "busy":
        return JobFailure(
            f"{stalled}{others}. Its work may take long, but other ranks wait in a collective, "
            "which ends after --distributed-timeout-minutes."
        )
    backend = first.phase.partition(CONNECTING)[2]
    if hang.kind == "stuck":
        stalled += f"{others}, and the other ranks wait for it"
    elif backend:
        hosts = list(dict.fromkeys(statuses[rank].host for rank in hang.ranks))
        stalled = (
            f"{backend}'s initialisation has been blocked for {first.idle:.0f} s on "
            f"{name_ranks(hang.ranks)} ({', '.join(hosts[:8])}{', ...' * (len(hosts) > 8)}), "
            f"though every rank has joined. The stack is that of rank {first.rank}"
        )
    elif len(statuses) > 1:
        stalled = (
            f"all ranks have stood still for {first.idle:.0f} s at iteration {first.iteration} "
            f"({first.phase}), and none is behind the others: suspect what they share, such as "
            f"storage or the network, or a GPU. The stack is that of rank {first.rank}"
        )
    advice = "If it is only slow, raise --hang-timeout-seconds."
    advice = f"{network_advice(backend)} {advice}" if backend else advice
    return JobFailure(f"{stalled}. {advice}", stack=stack, is_hang=True)


def from_overdue(
    hang: Hang, statuses: Sequence[RankStatus], limit: Limit, stack: str
) -> JobFailure:
    return JobFailure(
        f"{_rank_label(statuses[hang.ranks[0]])} has not finished {limit.work} within "
        f"{limit.seconds:g} s{_other_ranks(hang.ranks[1:])}. Suspect a file system that does not "
        f"answer; the stacks show what it waits for. If it is only slow, raise {limit.flag}.",
        stack=stack,
        is_hang=True,
    )


def unresponsive_warning(hang: Hang, statuses: Sequence[RankStatus], roll_call: int) -> str:
    first = _with_latest_position(statuses[hang.ranks[0]], statuses, roll_call)
    return (
        f"{_rank_label(first)} does not answer{_other_ranks(hang.ranks[1:])}. It may be dead or "
        "only busy, so the job waits for it, up to --hang-timeout-seconds."
    )


def from_lost_store(first: RankStatus, own: RankStatus) -> JobFailure:
    """Name rank 0, whose host runs the store. `first` is its status at start-up."""
    first = replace(first, iteration=own.iteration, phase=own.phase)
    return JobFailure(
        f"{_rank_label(first)} stopped answering, and with it the store through which the ranks "
        "report: it is frozen, cut off or dead.",
        is_hang=True,
        to_kill=[first.process],
    )


def from_sigterm(status: RankStatus) -> JobFailure:
    return JobFailure(
        f"{_rank_label(status)} received SIGTERM. Give --exit-signal-handler to save a "
        "checkpoint first.",
        is_hang=True,
    )


def _with_latest_position(
    silent: RankStatus, statuses: Sequence[RankStatus], roll_call: int
) -> RankStatus:
    """A dead rank's last heartbeat is stale, so take its position from the ranks that wait."""
    present = (status for status in statuses if status.roll_call >= roll_call)
    live = min(present, key=lambda status: status.iteration)
    if live.iteration < silent.iteration:
        return silent
    return replace(silent, iteration=live.iteration, phase=live.phase)


def _other_ranks(ranks: Sequence[int]) -> str:
    return f" (likewise {name_ranks(ranks)})" if ranks else ""
