"""The in-memory form of a run's measurements, which every reader produces."""

from __future__ import annotations

import math
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Generic, Literal, NamedTuple, TypeVar

from megatron_lite.telemetry.findings import StragglerFinding

T = TypeVar("T")
Format = Literal["metrics", "log", "tensorboard"]
# Who counted the FLOPs: this trainer, or a user for `MetricLogger`. Old golden files may not say.
Writer = Literal["trainer", "MetricLogger", "unknown"]
REWARDS = {"reward_margin": "Reward margin", "reward_accuracy": "Reward accuracy"}  # with titles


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
        self.rewind(iteration - 1)
        self._items[iteration] = item

    def rewind(self, iteration: int) -> None:
        """Drop the items after `iteration`."""
        while self._items and next(reversed(self._items)) > iteration:
            self._items.popitem()

    def get(self, iteration: int) -> T | None:
        return self._items.get(iteration)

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
    stages: array[int] | None  # each rank's pipeline stage; older records do not say
    flops: array[float]
    compute_s: array[float]
    wait_s: array[float]
    data_s: array[float]
    findings: tuple[StragglerFinding, ...]


@dataclass(frozen=True)
class ExpertTokens:
    """One `routing` record: the tokens of every expert, for one sparse layer after another."""

    layers: list[int]
    tokens: array[float]


@dataclass
class History:
    """The curves of one run, read from the file or folder `source`."""

    source: str
    format: Format = "metrics"  # for golden values, the format that they were recorded from
    is_golden: bool = False
    written_by: Writer | None = None  # None: Megatron, or some other program
    is_stale: bool = False  # a later run started, and has logged no step
    world_size: int | None = None
    notes: list[str] = field(default_factory=list)  # on what the reader left out

    loss: Series = field(default_factory=Series)
    # How many of a window's steps had a NaN or infinite loss. No point where the file does not say.
    nan_steps: Series = field(default_factory=Series)
    grad_norm: Series = field(default_factory=Series)  # of a window's last step
    lr: Series = field(default_factory=Series)
    evaluations: dict[str, Series] = field(default_factory=dict)
    final_validation: Series = field(default_factory=Series)  # a log's line after training
    tflops: Series = field(default_factory=Series)  # per GPU
    step_seconds: Series = field(default_factory=Series)
    etpt: Series = field(default_factory=Series)  # of the fastest rank
    peak_memory: Series = field(default_factory=Series)  # bytes
    max_expert_load: Series = field(default_factory=Series)
    dropped_token_fraction: Series = field(default_factory=Series)
    # DPO's, by a key of `REWARDS`, and by "train" or a name in `evaluations`.
    rewards: dict[tuple[str, str], Series] = field(default_factory=dict)
    # Iterations at which a rate may legitimately jump: a new batch size, or a restart.
    breaks: set[int] = field(default_factory=set)

    # The work of the whole job in one step, as a mean over each window.
    flops: Series = field(default_factory=Series)
    vocab_row_flops: Series = field(default_factory=Series)
    tokens: Series = field(default_factory=Series)
    loss_tokens: Series = field(default_factory=Series)
    consumed_samples: Series = field(default_factory=Series)  # since the start of the run

    # Only a metrics file holds the rest.
    tokens_per_s: Series = field(default_factory=Series)
    mfu: Series = field(default_factory=Series)
    # The other numbers of `train` records, by key: auxiliary losses, and hooks' own metrics.
    other_metrics: dict[str, Series] = field(default_factory=dict)
    has_more_metrics: bool = False  # than are kept there
    straggler_reports: ByIteration[StragglerReport] = field(default_factory=ByIteration)
    expert_tokens: ByIteration[ExpertTokens] = field(default_factory=ByIteration)
    generations: dict[str, ByIteration[str]] = field(default_factory=dict)  # by prompt
    hosts: dict[int, str] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)  # summed over the `summary` records
    status: str | None = None  # None: the last process wrote no summary

    @property
    def is_empty(self) -> bool:
        measured = (self.loss, self.tflops, self.step_seconds, self.etpt)
        return not any(series.points for series in measured) and not self.evaluations

    @property
    def time_rounding(self) -> float:
        """The most by which a step time is off, in seconds: logs print tenths of a millisecond."""
        return 5e-5 if self.format == "log" else 0.0

    @property
    def evaluations_by_set(self) -> dict[str, Series]:
        """The evaluations, with the total of a split's sets under the split's own name."""
        return {name.removesuffix(": all"): series for name, series in self.evaluations.items()}

    def add_evaluation(self, name: str, iteration: int, loss: float) -> None:
        self.evaluations.setdefault(name, Series()).add(iteration, iteration, loss)

    def add_rewards(self, name: str, start: int, end: int, values: Mapping[str, object]) -> None:
        for key in REWARDS.keys() & values.keys():
            self.rewards.setdefault((key, name), Series()).add(start, end, as_float(values[key]))

    def add_peak_memory(self, iteration: int, size: float) -> None:
        """Several ranks or processes may report at one iteration, and the largest counts."""
        if math.isfinite(size):
            earlier = self.peak_memory.get(iteration)
            self.peak_memory.add(iteration, iteration, max(size, earlier.value if earlier else 0))

    def rewind(self, iteration: int) -> None:
        """Forget all that came after `iteration`: a run starts again from there."""
        for held in vars(self).values():
            for curve in held.values() if isinstance(held, dict) else [held]:
                if isinstance(curve, ByIteration):
                    curve.rewind(iteration)
        self.evaluations = {name: s for name, s in self.evaluations.items() if s.points}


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
