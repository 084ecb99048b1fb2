"""`--manual-gc`: every rank collects garbage at the same steps.

With automatic collection, each rank pauses at a different step, and every pause stalls the job.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from megatron_lite.config import Config
from megatron_lite.state import is_due


class ManualGC:
    """Turns off automatic collection for the run. Does nothing without `--manual-gc`."""

    def __init__(self, config: Config) -> None:
        self._training = config.training
        self._turned_off = False

    def __enter__(self) -> Self:
        if self._training.manual_gc:
            self._turned_off = gc.isenabled()
            gc.disable()
            gc.collect()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._turned_off:
            gc.enable()

    def after_step(self, iteration: int) -> None:
        if self._training.manual_gc and is_due(iteration, self._training.manual_gc_interval):
            gc.collect()

    @contextmanager
    def around_evaluation(self) -> Iterator[None]:
        collect = self._training.manual_gc and self._training.manual_gc_eval
        if collect:
            gc.collect()
        yield
        if collect:
            gc.collect(generation=0)  # the evaluation's objects are all in generation 0
