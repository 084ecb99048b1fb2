"""A barrier outside the collectives, for work that may outlast any collective's timeout."""

import json
import math
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch.distributed as dist

from megatron_lite.errors import Error
from megatron_lite.parallel.failure import error_class_name, rebuild_error

_MAX_POLLS_PER_SECOND = 20_000  # the load on the store, over all ranks


def poll(ready: Callable[[], bool], ranks: int, timeout: float = math.inf) -> bool:
    """Poll `ready()` with backoff, and return whether it became true before the timeout."""
    started = time.monotonic()
    while not ready():
        waited = time.monotonic() - started
        if waited > timeout:
            return False
        time.sleep(max(min(waited / 8, 0.05), 0.0005, ranks / _MAX_POLLS_PER_SECOND))
    return True


class StoreBarrier:
    """A barrier over the job's key-value store. It has no time limit, and it shares errors."""

    def __init__(self, store: dist.Store | None = None, rank: int = 0, size: int = 1) -> None:
        self.store, self.rank, self.size = store, rank, size
        self.num_waits = 0
        self.in_block = False  # inside a `sync_errors` block
        self.waiting = False  # inside `wait`
        self.failure: Error | None = None  # set by the heartbeat thread when the job fails

    @contextmanager
    def sync_errors(self) -> Iterator[None]:
        """Run a block, then wait for all ranks. If one raises an `Error`, all of them raise it.

        The block must contain no collective: a rank that failed early would never join it.
        """
        outer, self.in_block = self.in_block, True
        try:
            yield
        except Error as error:
            raise self.wait(error) or error from error.__cause__
        finally:
            self.in_block = outer
        if failure := self.wait():
            raise failure

    def wait(
        self,
        error: Error | None = None,
        timeout: float = math.inf,
        give_up: Callable[[], Error] | None = None,
    ) -> Error | None:
        """Wait for all ranks, and return the first `error` that any of them passed.

        After `timeout`, raise TimeoutError, or end every rank's wait with the error `give_up()`.
        """
        if (store := self.store) is None:
            return error
        self.num_waits += 1
        key = f"barrier/{self.num_waits}"
        if error:
            store.compare_set(f"{key}/error", "", _encode(error, self.rank))
            store.add(f"{key}/failed", 1)
        if store.add(f"{key}/arrived", 1) == self.size:
            store.set(f"{key}/done", "1")
        self.waiting = True
        try:
            if not self.await_count(f"{key}/done", 1, self.size, timeout):
                if give_up is None:
                    raise TimeoutError
                store.compare_set(f"{key}/error", "", _encode(give_up()))
                store.set(f"{key}/done", "1")
        finally:
            self.waiting = False
        if not store.check([f"{key}/error"]):
            return None
        class_name, message, rank, host = json.loads(store.get(f"{key}/error"))
        # Name the rank, as its host may be at fault. Not rank 0, which often works for all ranks.
        if rank and store.add(f"{key}/failed", 0) < self.size:
            message += f"\n(raised by rank {rank} on {host})"
        return rebuild_error(class_name, message)

    def check_in(self) -> None:
        """Wait for all ranks within a `sync_errors` block, so that a collective may follow."""
        if failure := self.wait():
            self.num_waits -= 1  # the rank that failed waits no more, so the block ends on this one
            raise failure

    def from_rank_0(self, text: str) -> str:
        """Broadcast text. Unlike a `HostGroup`, this works before the first collective."""
        if (store := self.store) is None:
            return text
        key = f"barrier/{self.num_waits + 1}/text"
        if self.rank == 0:
            store.set(key, json.dumps(text))
        self.wait()
        return str(json.loads(store.get(key)))

    def await_rank_0(self) -> None:
        """Wait for rank 0 for any time, in a `sync_errors` block.

        In `wait`, the others would be one barrier ahead of it, and hang detection would name it.
        """
        if self.store is not None:
            key = f"barrier/{self.num_waits + 1}/rank 0"
            self.store.add(key, int(self.rank == 0))
            self.await_count(key, 1, self.size, math.inf)

    def leave(self, timeout: float) -> None:
        """Stop using the store. Rank 0 waits for the others, because its process may host it."""
        if (store := self.store) is None:
            return
        if self.rank == 0:
            poll(lambda: store.add("left", 0) == self.size - 1, 1, timeout)
        else:
            store.add("left", 1)

    def await_count(self, key: str, count: int, waiters: int, timeout: float) -> bool:
        """Whether the counter `key` reaches `count` in time. Raises if the job fails meanwhile."""
        store = self.store
        assert store is not None

        def reached() -> bool:
            if self.failure:
                raise self.failure
            return store.add(key, 0) >= count

        return poll(reached, waiters, timeout)


def _encode(error: Error, rank: int | None = None) -> str:
    return json.dumps([error_class_name(error), str(error), rank, socket.gethostname()])
