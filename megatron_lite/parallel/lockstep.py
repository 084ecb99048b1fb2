"""Equal numbers of forward passes on all ranks, over streams whose lengths are not known ahead."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, TypeVar

from megatron_lite.errors import DataError, Error, TrainingError
from megatron_lite.parallel.host_group import HostGroup

T = TypeVar("T")


def in_lockstep(rounds: Iterable[Sequence[T]], group: HostGroup, filler: T) -> Iterator[list[T]]:
    """Pad this rank's rounds with `filler`, to the same number and lengths on every rank.

    The stream is read one round ahead, so the exchange of that round's lengths overlaps the
    caller's work on the previous one. If one rank's stream raises, every rank raises.
    """
    stream = iter(rounds)
    upcoming = _PrefetchedRound(stream, group)
    while length := upcoming.max_length():
        own = upcoming.microbatches
        upcoming = _PrefetchedRound(stream, group)
        yield [*own, *[filler] * (length - len(own))]


class _PrefetchedRound(Generic[T]):
    """The next round of a stream, and the pending exchange of each rank's length or error."""

    def __init__(self, stream: Iterator[Sequence[T]], group: HostGroup) -> None:
        self.microbatches: Sequence[T] = ()
        self._failure: Exception | None = None
        report: Error | None = None
        try:
            self.microbatches = next(stream, ())
        except DataError as failure:
            self._failure, report = failure, DataError(str(failure))
        except Exception as failure:
            self._failure, rank = failure, group.ranks[group.rank]
            report = TrainingError(f"the validation loader of rank {rank} failed: {failure!r}")
        self._receive = group.distinct_objects_async((len(self.microbatches), report))

    def max_length(self) -> int:
        rounds = self._receive()
        for _, report in rounds:
            if report:  # raised only now that the others know, or they would wait for this rank
                raise self._failure or report
        return max(length for length, _ in rounds)
