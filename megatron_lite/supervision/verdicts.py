"""Why a job ends early, in the words that the user reads."""

import traceback
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from megatron_lite.config import Config
from megatron_lite.errors import Error, TrainingError
from megatron_lite.parallel.failure import kind_of, mark_reported, rebuild
from megatron_lite.supervision.blame import Finding, RankStatus

_LISTED_RANKS = 8


@dataclass(frozen=True)
class Verdict:
    """One rank reaches it and prints it; every rank learns it and exits by it."""

    message: str
    kind: str = TrainingError.__name__
    stack: str = ""
    hang: bool = False  # no main thread can be expected to come back
    silent: Sequence[str] = ()  # the processes that will never learn it

    def error(self) -> Error:
        error = rebuild(self.kind, self.message)
        mark_reported(error)
        return error


def where(beat: RankStatus) -> str:
    return f"rank {beat.rank} on {beat.host} at iteration {beat.iteration} ({beat.phase})"


def raised(error: BaseException, beat: RankStatus, by_all: bool = False) -> Verdict:
    if isinstance(error, Error):
        return Verdict(
            str(error) if by_all else f"{error}\n(raised by {where(beat)})", kind_of(error)
        )
    summary = f"{type(error).__name__}: {error}".splitlines()[0]
    stack = "".join(traceback.format_exception(error)).rstrip()
    return Verdict(f"{where(beat)} raised {summary}", stack=stack)


def found(finding: Finding, beats: Sequence[RankStatus], roll: int, stack: str) -> Verdict:
    first, others = beats[finding.ranks[0]], _others(finding.ranks[1:])
    if finding.kind == "silent":
        first = _last_known(first, beats, roll)
        return Verdict(
            f"{where(first)} stopped answering{others}: it is frozen, cut off or dead. If it was "
            "killed, look for the kernel's out-of-memory killer in the log of its host.",
            hang=True,
            silent=[beats[rank].process for rank in finding.ranks],
        )
    stalled = f"{where(first)} has made no progress for {first.idle:.0f} s"
    if finding.kind == "busy":
        return Verdict(
            f"{stalled}{others}. Its work has no time limit, but other ranks wait in a collective, "
            "which ends after --distributed-timeout-minutes."
        )
    if finding.kind == "stuck":
        stalled += f"{others}, and the other ranks wait for it"
    elif len(beats) > 1:
        stalled = (
            f"all ranks have stood still for {first.idle:.0f} s at iteration {first.iteration} "
            f"({first.phase}), and none is behind the others: suspect what they share, such as "
            f"storage or the network, or a GPU. The stack is that of rank {first.rank}"
        )
    advice = "If it is only slow, raise --hang-timeout-seconds."
    return Verdict(f"{stalled}. {advice}", stack=stack, hang=True)


def suspected(finding: Finding, beats: Sequence[RankStatus], roll: int) -> str:
    first = _last_known(beats[finding.ranks[0]], beats, roll)
    return (
        f"{where(first)} does not answer{_others(finding.ranks[1:])}. It may be dead or only busy, "
        "so the job waits for it, up to --hang-timeout-seconds."
    )


def store_lost(first: RankStatus, own: RankStatus) -> Verdict:
    first = replace(first, iteration=own.iteration, phase=own.phase)
    return Verdict(
        f"{where(first)} stopped answering, and with it the store through which the ranks report: "
        "it is frozen, cut off or dead.",
        hang=True,
        silent=[first.process],
    )


def terminated(beat: RankStatus) -> Verdict:
    return Verdict(
        f"{where(beat)} received SIGTERM. Give --exit-signal-handler to save a checkpoint first.",
        hang=True,
    )


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    # torch's CPU allocator has no exception class of its own.
    return isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)


def out_of_memory(error: BaseException, config: Config) -> TrainingError:
    from megatron_lite.planner.memory import describe_plan, memory_advice

    parts = [f"out of memory: {str(error) or type(error).__name__}"]
    if config.model.padded_vocab_size:  # until the tokenizer is loaded, there is no plan
        parts += [describe_plan(config), memory_advice(config)]
    return TrainingError("\n\n".join(parts))


def _last_known(silent: RankStatus, beats: Sequence[RankStatus], roll: int) -> RankStatus:
    """Its last heartbeat is a moment old, but the ranks that wait for it are where it stopped."""
    live = min((beat for beat in beats if beat.roll >= roll), key=lambda beat: beat.iteration)
    if live.iteration < silent.iteration:
        return silent
    return replace(silent, iteration=live.iteration, phase=live.phase)


def _others(ranks: Sequence[int]) -> str:
    if not ranks:
        return ""
    listed = ", ".join(map(str, ranks[:_LISTED_RANKS]))
    more = f" and {len(ranks) - _LISTED_RANKS} more" if len(ranks) > _LISTED_RANKS else ""
    return f" (likewise {'rank' if len(ranks) == 1 else 'ranks'} {listed}{more})"
