"""Equal numbers of forward passes on all ranks, over streams whose lengths are not known ahead."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, NoReturn, TypeVar

import torch

from megatron_lite.errors import DataError, TrainingError
from megatron_lite.parallel.group import Group

T = TypeVar("T")


def in_lockstep(rounds: Iterable[Sequence[T]], group: Group, filler: T) -> Iterator[list[T]]:
    """Pad this rank's rounds with `filler`, to the same number and lengths on every rank.

    The stream is read one round ahead, so the all-reduce of that round's lengths overlaps the
    caller's work on the previous one. If one rank's stream raises, every rank raises.
    """
    stream = iter(rounds)
    upcoming = _PrefetchedRound(stream, group)
    while length := upcoming.max_length():
        own = upcoming.microbatches
        upcoming = _PrefetchedRound(stream, group)
        yield [*own, *[filler] * (length - len(own))]


class _PrefetchedRound(Generic[T]):
    """The next round of a stream, and the pending all-reduce of its length on each rank."""

    def __init__(self, stream: Iterator[Sequence[T]], group: Group) -> None:
        self.microbatches: Sequence[T] = ()
        self._group = group
        self._failure: Exception | None = None
        try:
            self.microbatches = next(stream, ())
        except Exception as failure:
            self._failure = failure  # raised once the others know, or they would wait for us
        self._lengths = torch.zeros(group.size, dtype=torch.int64)
        self._lengths[group.rank] = len(self.microbatches) if self._failure is None else -1
        self._pending = group.all_reduce_async(self._lengths)

    def max_length(self) -> int:
        self._pending.wait()
        if self._lengths.min() < 0:
            self._raise_on_all_ranks()
        return int(self._lengths.max())

    def _raise_on_all_ranks(self) -> NoReturn:
        failure, report = self._failure, None
        if isinstance(failure, DataError):
            report = (True, str(failure))
        elif failure is not None:
            rank = self._group.ranks[self._group.rank]
            report = (False, f"the validation loader of rank {rank} failed: {failure!r}")
        reports = self._group.gather_object(report) or []
        bad_data, message = self._group.broadcast_object(next(filter(None, reports), (False, "")))
        if failure is not None:
            raise failure
        raise DataError(message) if bad_data else TrainingError(message)
