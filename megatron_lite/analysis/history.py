"""The in-memory form of a run's measurements, which every reader produces."""

from __future__ import annotations

import math
from array import array
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from megatron_lite.telemetry.findings import StragglerFinding

T = TypeVar("T")


class Point(NamedTuple):
    """A value for the iterations after `start`, up to and including `end`. NaN where unknown."""

    start: int
    end: int
    value: float


class ByIteration(Generic[T]):
    """Items in iteration order. Adding one drops those at or after it, as a resume does."""

    def __init__(self) -> None:
        self._items: dict[int, T] = {}

    def put(self, iteration: int, item: T) -> None:
        while self._items and next(reversed(self._items)) >= iteration:
            self._items.popitem()
        self._items[iteration] = item

    @property
    def last_iteration(self) -> int:
        return next(reversed(self._items), 0)

    def items(self) -> list[tuple[int, T]]:
        return list(self._items.items())


class Series(ByIteration[Point]):
    """The points of one scalar. `known` leaves out those that are not finite."""

    def add(self, start: int, end: int, value: float) -> None:
        self.put(end, Point(start, end, value))

    @property
    def points(self) -> list[Point]:
        return list(self._items.values())

    @property
    def known(self) -> list[Point]:
        return [point for point in self._items.values() if math.isfinite(point.value)]


@dataclass(frozen=True)
class StragglerReport:
    """One `straggler` record, in packed arrays: a run may have millions of these numbers."""

    ranks: array[int]
    flops: array[float]
    compute_s: array[float]
    wait_s: array[float]
    data_s: array[float]
    findings: tuple[StragglerFinding, ...]


@dataclass
class History:
    """The curves of one run, read from the file or folder `source`."""

    source: str
    loss: Series = field(default_factory=Series)
    tflops: Series = field(default_factory=Series)  # per GPU
    step_seconds: Series = field(default_factory=Series)
    etpt: Series = field(default_factory=Series)  # of the fastest rank
    # Iterations at which a rate may legitimately jump: a new batch size, or a restart.
    breaks: set[int] = field(default_factory=set)

    # Only a metrics file holds the rest.
    tokens_per_s: Series = field(default_factory=Series)
    mfu: Series = field(default_factory=Series)
    grad_norm: Series = field(default_factory=Series)
    evaluations: dict[str, Series] = field(default_factory=dict)
    straggler_reports: ByIteration[StragglerReport] = field(default_factory=ByIteration)
    hosts: dict[int, str] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)  # summed over the `summary` records
    status: str | None = None  # None: the last process wrote no summary

    @property
    def is_empty(self) -> bool:
        measured = (self.loss, self.tflops, self.step_seconds, self.etpt)
        return not any(series.points for series in measured) and not self.evaluations


def as_float(value: object) -> float:
    """A value from a file as a float. Null, and anything else that is not a number, gives NaN."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return math.nan
    try:
        return float(value)
    except (ValueError, OverflowError):
        return math.nan


def as_count(value: object) -> int | None:
    """A value from a file as a non-negative integer, such as an iteration or a rank, or None."""
    whole = as_float(value)
    return int(whole) if 0 <= whole < 2**53 and whole.is_integer() else None
