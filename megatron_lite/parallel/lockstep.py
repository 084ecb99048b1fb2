"""Keep ranks in step over streams whose lengths differ and are not known in advance."""

from collections.abc import Iterable, Iterator
from typing import Generic, NoReturn, TypeVar

import torch

from megatron_lite.errors import DataError, TrainingError
from megatron_lite.parallel.group import Group

T = TypeVar("T")


def in_lockstep(batches: Iterable[T], group: Group, filler: T) -> Iterator[T]:
    """This rank's batches, and then `filler` for as long as any rank of the group has more.

    The stream is read one batch ahead. The vote on that batch travels while the caller works on
    the one before, so no rank stands at a barrier. A stream that fails, fails on every rank.
    """
    stream = iter(batches)
    upcoming = _Vote(stream, group, filler)
    while upcoming.anyone_has_data():
        batch = upcoming.batch
        upcoming = _Vote(stream, group, filler)
        yield batch


class _Vote(Generic[T]):
    """One batch read ahead, and the sum under way over the ranks that had one, or that failed."""

    def __init__(self, stream: Iterator[T], group: Group, filler: T) -> None:
        self.batch, has_data = filler, False
        self._group = group
        self._failure: Exception | None = None
        try:
            self.batch, has_data = next(stream), True
        except StopIteration:
            pass
        except Exception as failure:
            self._failure = failure  # raised once the others know, or they would wait for us
        self._counts = torch.tensor([has_data, self._failure is not None], dtype=torch.int64)
        self._pending = group.all_reduce_async(self._counts)

    def anyone_has_data(self) -> bool:
        self._pending.wait()
        with_data, failed = self._counts.tolist()
        if failed:
            self._fail_together()
        return bool(with_data)

    def _fail_together(self) -> NoReturn:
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
