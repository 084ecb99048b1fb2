"""Prefetching on a background thread, so that a step does not wait for the disk."""

import queue
import threading
from collections.abc import Iterable, Iterator
from typing import Generic, Self, TypeVar

T = TypeVar("T")


class Prefetcher(Generic[T]):
    """An iterator that reads `depth` items ahead. An error is raised when its item is due."""

    def __init__(self, items: Iterable[T], depth: int = 2) -> None:
        self._ready: queue.SimpleQueue[tuple[T] | BaseException] = queue.SimpleQueue()
        self._free_slots = threading.Semaphore(depth)
        self._end: BaseException | None = None
        self._thread = threading.Thread(
            target=self._produce, args=(iter(items),), name="prefetch", daemon=True
        )
        self._thread.start()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        result = self._ready.get() if self._end is None else self._end
        if isinstance(result, BaseException):
            self._end = result
            raise result
        self._free_slots.release()
        return result[0]

    def close(self) -> None:
        """Stop reading. A blocked read is abandoned, and does not prevent the process's exit."""
        self._end = StopIteration()
        self._free_slots.release()
        self._thread.join(timeout=1)

    def _produce(self, items: Iterator[T]) -> None:
        try:
            while self._free_slots.acquire() and self._end is None:
                self._ready.put((next(items),))
        except BaseException as error:
            self._ready.put(error)
