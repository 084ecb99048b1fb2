"""Deferred weight gradients (wgrad), for the zero-bubble pipeline schedule.

Only the gradient of a stage's input is needed by the stage before it. So a backward pass can queue
its weight-gradient products, and the schedule runs them later, when the rank would be idle.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

Action = Callable[[], object]


class DeferredWgrads:
    """What one backward pass has queued, in order: each task with its prefetch, if it has one."""

    def __init__(self) -> None:
        self.tasks: deque[tuple[Action, Action | None]] = deque()

    @torch.no_grad()
    def run(self) -> None:
        """Run the tasks, and free each one's tensors as it ends. Prefetches stay one task ahead."""
        prefetches = deque(prefetch for _, prefetch in self.tasks if prefetch)
        if prefetches:
            prefetches.popleft()()
        while self.tasks:
            task, prefetch = self.tasks.popleft()
            if prefetch and prefetches:
                prefetches.popleft()()
            task()


class WgradQueue:
    """A model's queue of wgrad products, and of work that must follow them, such as a reduction."""

    def __init__(self) -> None:
        self._deferred: DeferredWgrads | None = None

    def submit(self, task: Action, prefetch: Action | None = None) -> None:
        """Run `task` after the weight gradients so far: at once, unless they are being deferred.

        A task must not read weights, which under ZeRO-3 are gone by then. `prefetch` starts the
        communication that it will wait for.
        """
        if self._deferred is not None:
            self._deferred.tasks.append((task, prefetch))
            return
        if prefetch:
            prefetch()
        task()

    @contextmanager
    def deferring(self) -> Iterator[DeferredWgrads]:
        """Collect the tasks of the backward pass in this block. The caller must run them."""
        self._deferred = DeferredWgrads()
        try:
            yield self._deferred
        finally:
            self._deferred = None


def run_or_defer(wgrads: WgradQueue | None, task: Action) -> None:
    """Submit `task` to the queue, or run it at once if the layer has no queue."""
    if wgrads:
        wgrads.submit(task)
    else:
        task()
