"""Waiting for all ranks outside the collectives, for work whose length nobody can bound."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from megatron_lite import errors


class Meeting:
    """A barrier over the job's key-value store. It has no timeout, and it carries failures."""

    def __init__(self, store: dist.Store | None = None, rank: int = 0, size: int = 1) -> None:
        self.store, self._rank, self._size = store, rank, size
        self.arrivals = 0
        self.waiting = False

    @contextmanager
    def together(self) -> Iterator[None]:
        """Leave the block when every rank has. If an `Error` ends it anywhere, all ranks raise it.

        The block must hold no collective: a rank that failed early would never join it.
        """
        try:
            yield
        except errors.Error as error:
            raise self._meet(error) or error from error.__cause__
        if failure := self._meet(None):
            raise failure

    def _meet(self, error: errors.Error | None) -> errors.Error | None:
        if self.store is None:
            return None
        self.arrivals += 1
        key = f"meeting/{self.arrivals}"
        if error:
            self.store.compare_set(f"{key}/error", "", json.dumps([_kind(error), str(error)]))
        if self.store.add(f"{key}/arrived", 1) == self._size:
            self.store.set(f"{key}/done", "1")
        self.waiting, pause = True, 0.0005
        while not self.store.check([f"{key}/done"]):
            time.sleep(pause)
            pause = min(2 * pause, 0.05)
        self.waiting = False
        if not self.store.check([f"{key}/error"]):
            return None
        kind, message = json.loads(self.store.get(f"{key}/error"))
        failure: errors.Error = getattr(errors, kind)(message)
        return failure


def _kind(error: errors.Error) -> str:
    return next(base.__name__ for base in type(error).__mro__ if base.__module__ == errors.__name__)
