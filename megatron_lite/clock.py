"""The stopwatch behind every rate, and the interface through which lower layers time their work."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

Clock = Callable[[], float]
"""Seconds since any fixed moment. Tests pass their own."""


class Recorder:
    """Times the parts of a step. This base class does nothing; `SpanRecorder` is the real one."""

    passes = 0  # calls of `compute`; hang detection counts each as progress

    def suspended(self) -> AbstractContextManager[None]:
        """Record nothing within a block that is not training, such as an evaluation."""
        return nullcontext()

    def span(self, name: str) -> AbstractContextManager[None]:
        """A part of the step, under the name of Megatron's timer for it."""
        return nullcontext()

    def compute(self, name: str, microbatch: int) -> AbstractContextManager[None]:
        """One microbatch's `forward-compute` or `backward-compute`. Waits can nest inside it."""
        self.passes += 1
        return nullcontext()

    def wait(self, group: str) -> AbstractContextManager[None]:
        """Time for which this rank is blocked on the peers of the named group."""
        return nullcontext()


class Stopwatch:
    """Divides all of a run's wall time among training steps (laps) and named pauses."""

    def __init__(
        self, clock: Clock = time.perf_counter, synchronize: Callable[[], None] = lambda: None
    ) -> None:
        self._clock = clock
        self._synchronize = synchronize
        self._started = self._lap_started = clock()
        self.totals: dict[str, float] = defaultdict(float)

    @property
    def elapsed(self) -> float:
        return self._clock() - self._started

    def lap(self, name: str = "train", *, synchronize: bool = False) -> float:
        """End a lap, add it to the total for `name`, and return its length without pauses."""
        if synchronize:
            self._synchronize()
        now = self._clock()
        seconds, self._lap_started = now - self._lap_started, now
        self.totals[name] += seconds
        return seconds

    @contextmanager
    def paused(self, name: str) -> Iterator[None]:
        """Add the block's time to the total for `name`, and leave it out of the current lap."""
        # Synchronize at both ends, so that queued kernels are charged to the code that queued them.
        self._synchronize()
        start = self._clock()
        yield
        self._synchronize()
        seconds = self._clock() - start
        self._lap_started += seconds
        self.totals[name] += seconds
