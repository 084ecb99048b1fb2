"""The checks of a candidate run against a baseline, as pure functions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from statistics import median
from typing import NamedTuple

from megatron_lite.analysis.drift import MIN_REPORTS, find_runaway
from megatron_lite.analysis.history import History, Point, Series

LOSS_RTOL = 0.01
THROUGHPUT_RTOL = 0.05


class Outcome(Enum):
    """A check's result. The value is the word shown in the table."""

    PASS = "pass"
    FAIL = "FAIL"
    SKIP = "skipped"  # one side does not record this
    NO_DATA = "NO DATA"  # the check is required, but could not be made


@dataclass(frozen=True)
class Check:
    """The result of one check: a row of the table that `compare` prints."""

    name: str
    outcome: Outcome
    detail: str
    baseline: float | None = None
    candidate: float | None = None
    limit: float | None = None


@dataclass(frozen=True)
class Tolerances:
    """The limits of a comparison. Giving a tolerance makes skipping its check an error."""

    loss_rtol: float | None = None
    throughput_rtol: float | None = None
    warmup_iters: int | None = None  # None: the first tenth of the run


def compare_runs(baseline: History, candidate: History, tolerances: Tolerances) -> list[Check]:
    return [
        _forbid_skip(check_loss(baseline, candidate, tolerances), tolerances.loss_rtol),
        _forbid_skip(check_throughput(baseline, candidate, tolerances), tolerances.throughput_rtol),
        check_length(baseline, candidate),
        check_drift(candidate),
    ]


def exit_code(checks: Sequence[Check]) -> int:
    """0 for a pass, 1 for a regression, 2 where there was nothing to compare."""
    outcomes = {check.outcome for check in checks}
    if Outcome.FAIL in outcomes:
        return 1
    compared = any(check.outcome is Outcome.PASS and check.limit is not None for check in checks)
    return 0 if compared and Outcome.NO_DATA not in outcomes else 2


def _forbid_skip(check: Check, tolerance: float | None) -> Check:
    if check.outcome is Outcome.SKIP and tolerance is not None:
        return replace(check, outcome=Outcome.NO_DATA)
    return check


class _LossPair(NamedTuple):
    iteration: int
    baseline: float
    candidate: float
    points: int  # how many points were averaged, on the side that has fewer

    @property
    def error(self) -> float:
        if self.candidate == self.baseline:
            return 0.0
        if not self.baseline or not math.isfinite(self.candidate):
            return math.inf
        return abs(self.candidate / self.baseline - 1)


def check_loss(baseline: History, candidate: History, tolerances: Tolerances) -> Check:
    """Fail if any loss that both runs have differs by more than the tolerance, up or down."""
    if not baseline.loss.points:
        return Check("loss", Outcome.SKIP, "the baseline records no loss")
    if not candidate.loss.points:
        return Check("loss", Outcome.NO_DATA, "the candidate records no loss")
    if not any(point.value for point in baseline.loss.known):
        return Check("loss", Outcome.NO_DATA, "the baseline's losses are all zero or unknown")
    pairs = _align_windows(baseline.loss.known, candidate.loss.points)
    rtol = LOSS_RTOL if tolerances.loss_rtol is None else tolerances.loss_rtol
    misses = [pair for pair in pairs if pair.error > rtol]
    if not misses and not _cover_enough(pairs, baseline.loss.known, candidate.loss.points):
        detail = (
            f"too few losses ({len(pairs)}) cover the same iterations in the baseline "
            f"({_format_range(baseline.loss.points)}) and the candidate "
            f"({_format_range(candidate.loss.points)}); --log-interval 1 fits any"
        )
        return Check("loss", Outcome.NO_DATA, detail)

    worst = max(pairs, key=lambda pair: pair.error)
    counted = f"{len(pairs)} compared"
    if misses:
        counted = f"{len(misses)} of {len(pairs)} differ, first at iteration {misses[0].iteration}"
    detail = f"{counted}; the worst is at iteration {worst.iteration}"
    outcome = Outcome.FAIL if misses else Outcome.PASS
    return Check("loss", outcome, detail, worst.baseline, worst.candidate, rtol)


def _align_windows(baseline: Sequence[Point], candidate: Sequence[Point]) -> list[_LossPair]:
    """Pair the mean losses over the shortest ranges of iterations that both sides cover exactly.

    A log line holds a window's mean and TensorBoard one step's value, so the two cannot simply be
    matched by iteration.
    """
    by_end = [{point.end: point for point in side} for side in (baseline, candidate)]
    pairs = []
    for end in sorted(by_end[0].keys() & by_end[1].keys()):
        chains = [[side[end]] for side in by_end]
        while chains[0][-1].start != chains[1][-1].start:
            shorter = int(chains[1][-1].start > chains[0][-1].start)
            earlier = by_end[shorter].get(chains[shorter][-1].start)
            if earlier is None or earlier.start >= earlier.end:
                break
            chains[shorter].append(earlier)
        else:
            pairs.append(_LossPair(end, _mean(chains[0]), _mean(chains[1]), min(map(len, chains))))
    return pairs


def _cover_enough(pairs: Sequence[_LossPair], *sides: Sequence[Point]) -> bool:
    """Whether the pairs reach the end of the common range, and cover most of its sparser side."""
    if not pairs:
        return False
    start = max(min(point.start for point in side) for side in sides)
    end = min(side[-1].end for side in sides)
    common = [[p for p in side if start <= p.start and p.end <= end] for side in sides]
    last = pairs[-1].iteration
    # The range may end inside a window, but that window must not be most of it.
    reach_the_end = any(last == side[-1].end for side in common) and end - last < last - start
    return reach_the_end and 2 * sum(pair.points for pair in pairs) > min(map(len, common))


def _mean(points: Sequence[Point]) -> float:
    if len(points) == 1:
        return points[0].value
    steps = sum(point.end - point.start for point in points)
    return sum(point.value * (point.end - point.start) for point in points) / steps


def check_throughput(baseline: History, candidate: History, tolerances: Tolerances) -> Check:
    """Fail if the median rate after warm-up drops. Uses the best rate that both runs record."""
    rates = (
        ("TFLOP/s per GPU", baseline.tflops, candidate.tflops),
        ("iterations/s", _per_second(baseline.step_seconds), _per_second(candidate.step_seconds)),
        ("Etpt", baseline.etpt, candidate.etpt),
    )
    if common := [rate for rate in rates if rate[1].points and rate[2].points]:
        known = [(name, before, after) for name, before, after in common if before.known]
        return _check_rate(*(known or common)[0], tolerances)
    detail = (
        "the two record no rate in common; TensorBoard has one under --log-timers-to-tensorboard"
    )
    return Check("throughput", Outcome.SKIP, detail)


def _per_second(step_seconds: Series) -> Series:
    rates = Series()
    for start, end, seconds in step_seconds.points:
        rates.add(start, end, 1 / seconds if seconds > 0 else math.nan)
    return rates


def _check_rate(name: str, baseline: Series, candidate: Series, tolerances: Tolerances) -> Check:
    before, after = (_after_warmup(side, tolerances.warmup_iters) for side in (baseline, candidate))
    for side, points in (("baseline", before), ("candidate", after)):
        if not points:
            return Check("throughput", Outcome.NO_DATA, f"the {side} has no {name} after warm-up")
    # Where the batch size follows a schedule, only the same iterations can be compared.
    before, after = _within(before, after) or before, _within(after, before) or after
    expected, actual = (median(point.value for point in side) for side in (before, after))
    if expected <= 0:
        return Check("throughput", Outcome.NO_DATA, f"the baseline's {name} is zero")

    rtol = THROUGHPUT_RTOL if tolerances.throughput_rtol is None else tolerances.throughput_rtol
    outcome = Outcome.FAIL if actual < expected * (1 - rtol) else Outcome.PASS
    detail = f"median {name} over {_format_range(after)}"
    return Check("throughput", outcome, detail, expected, actual, rtol)


def _after_warmup(series: Series, warmup_iters: int | None) -> list[Point]:
    origin = series.points[0].start
    if warmup_iters is not None:
        return [point for point in series.known if point.start >= origin + warmup_iters]
    tenth = max(1, (series.last_iteration - origin) // 10)
    return _after_warmup(series, tenth) or series.known[-1:]


def _within(points: Sequence[Point], others: Sequence[Point]) -> list[Point]:
    return [p for p in points if p.end > others[0].start and p.start < others[-1].end]


def check_length(baseline: History, candidate: History) -> Check:
    """Fail a run that ends early: one that crashed would match on every iteration that it has."""
    expected, points = baseline.loss.last_iteration, candidate.loss.points
    if not points or not baseline.loss.points or points[-1].end <= baseline.loss.points[0].start:
        return Check("length", Outcome.SKIP, "the two have no iterations in common")
    last = points[-1].end
    interval = last - (points[-2].end if len(points) > 1 else points[-1].start)
    if last < expected and last + interval <= expected:
        return Check("length", Outcome.FAIL, "the candidate ends early", expected, last)
    return Check("length", Outcome.PASS, "the last iteration logged", expected, last)


def check_drift(history: History) -> Check:
    """Fail if a rate climbs without bound, which means that it is miscounted."""
    rates = {
        "Etpt": history.etpt.known,
        "TFLOP/s": history.tflops.known,
        "tokens/s": history.tokens_per_s.known,
    }
    for name, points in rates.items():
        if stretch := find_runaway(points, history.breaks):
            detail = (
                f"{name} runs away, from {stretch[0].value:.4g} to {stretch[-1].value:.4g} in "
                f"{len(stretch)} reports: its work and its time are not reset together"
            )
            return Check("drift", Outcome.FAIL, detail)
    checked = [name for name, points in rates.items() if len(points) >= MIN_REPORTS]
    if not checked:
        return Check("drift", Outcome.SKIP, f"no rate is reported {MIN_REPORTS} times")
    return Check("drift", Outcome.PASS, f"no steady climb in {', '.join(checked)}")


def _format_range(points: Sequence[Point]) -> str:
    return f"iterations {points[0].start + 1} to {points[-1].end}"
