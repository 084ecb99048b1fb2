"""The checks of what a run cost: its rates and step time, its stalls, and its peak memory."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from megatron_lite.analysis.check import Check, Outcome
from megatron_lite.analysis.history import History, Point, Series
from megatron_lite.analysis.pairs import format_range, mean, pair_windows

_MIN_WINDOWS_FOR_STALLS = 3


def check_throughput(
    baseline: History, candidate: History, rtol: float, warmup_iters: int | None
) -> Check:
    """Fail if the median TFLOP/s or iterations/s after warm-up drops. Etpt is the last resort.

    Both are checked, since a FLOPs count that is too high would hide slower steps.
    """
    speeds = _per_second(baseline.step_seconds), _per_second(candidate.step_seconds)
    rounding = baseline.time_rounding + candidate.time_rounding
    rates = (
        ("TFLOP/s per GPU", baseline.tflops, candidate.tflops, 0.0),
        ("iterations/s", *speeds, rounding),
        ("Etpt", baseline.etpt, candidate.etpt, 0.0),
    )
    if not (common := [rate for rate in rates if rate[1].points and rate[2].points]):
        detail = (
            "the two record no rate in common; TensorBoard has one under "
            "--log-timers-to-tensorboard"
        )
        return Check("throughput", Outcome.SKIP, detail)
    best, *others = [rate for rate in common if rate[1].known] or common
    check = _check_rate(*best, rtol, warmup_iters)
    sizes = baseline.world_size, candidate.world_size
    resized = all(sizes) and sizes[0] != sizes[1]  # then only a rate per GPU means anything
    if check.outcome is Outcome.FAIL or resized or not others or others[0] is not rates[1]:
        return check
    by_time = _check_rate(*others[0], rtol, warmup_iters)
    if by_time.outcome is Outcome.FAIL:
        return by_time
    if by_time.outcome is check.outcome is Outcome.PASS:
        return replace(check, detail=f"{check.detail}, and the step time")
    return check


def _per_second(step_seconds: Series) -> Series:
    rates = Series()
    for start, end, seconds in step_seconds.points:
        rates.add(start, end, 1 / seconds if seconds > 0 else math.nan)
    return rates


def _check_rate(
    name: str,
    baseline: Series,
    candidate: Series,
    time_rounding: float,
    rtol: float,
    warmup_iters: int | None,
) -> Check:
    before, after = _after_warmup(baseline, warmup_iters), _after_warmup(candidate, warmup_iters)
    for side, points in (("baseline", before), ("candidate", after)):
        if not points:
            return Check("throughput", Outcome.NO_DATA, f"the {side} has no {name} after warm-up")
    # Where the batch size follows a schedule, only the same iterations can be compared.
    before, after = _within(before, after) or before, _within(after, before) or after
    if name == "iterations/s":
        before, after = _over_equal_windows(before, after)
    expected, actual = (median(point.value for point in side) for side in (before, after))
    if expected <= 0:
        return Check("throughput", Outcome.NO_DATA, f"the baseline's {name} is zero")

    slower = actual * (1 + time_rounding * expected) < expected * (1 - rtol)
    detail = f"median {name} over {format_range(after)}"
    outcome = Outcome.FAIL if slower else Outcome.PASS
    return Check("throughput", outcome, detail, expected, actual, rtol)


def _after_warmup(series: Series, warmup_iters: int | None) -> list[Point]:
    if not series.points:
        return []
    origin = series.points[0].start
    if warmup_iters is not None:
        return [point for point in series.known if point.start >= origin + warmup_iters]
    tenth = max(1, (series.last_iteration - origin) // 10)
    return _after_warmup(series, tenth) or series.known[-1:]


def _within(points: Sequence[Point], others: Sequence[Point]) -> list[Point]:
    return [p for p in points if p.end > others[0].start and p.start < others[-1].end]


def _over_equal_windows(before: list[Point], after: list[Point]) -> tuple[list[Point], list[Point]]:
    """Both sides' iterations/s over the same windows, if those cover most of both.

    Steps differ in their work, so the median of single steps is not that of longer windows.
    """
    seconds = [
        [Point(p.start, p.end, 1 / p.value) for p in side if p.value] for side in (before, after)
    ]
    pairs = [pair for pair in pair_windows(*seconds) if pair.baseline and pair.candidate]
    covered = sum(pair.end - pair.start for pair in pairs)
    if any(2 * covered <= sum(p.end - p.start for p in side) for side in (before, after)):
        return before, after
    return (
        [Point(pair.start, pair.end, 1 / pair.baseline) for pair in pairs],
        [Point(pair.start, pair.end, 1 / pair.candidate) for pair in pairs],
    )


def check_stalls(
    baseline: History, candidate: History, rtol: float, warmup_iters: int | None
) -> Check:
    """Fail if slow windows, which a median passes over, cost more than in the baseline."""
    ratios = []
    for side, run in (("baseline", baseline), ("candidate", candidate)):
        windows = [p for p in _after_warmup(run.step_seconds, warmup_iters) if p.value > 0]
        if len(windows) < _MIN_WINDOWS_FOR_STALLS:
            detail = f"the {side} has under {_MIN_WINDOWS_FOR_STALLS} step times after warm-up"
            return Check("stalls", Outcome.NO_DATA, detail)
        usual = median(point.value for point in windows)
        ratios.append(mean([p._replace(value=max(p.value, usual)) for p in windows]) / usual)
    slowest = max(windows, key=lambda point: point.value)
    detail = (
        f"time taken, over that without slow windows; the slowest takes "
        f"{slowest.value / usual:.3g}x the median, at iteration {slowest.end}"
    )
    outcome = Outcome.FAIL if ratios[1] > ratios[0] * (1 + rtol) else Outcome.PASS
    return Check("stalls", outcome, detail, ratios[0], ratios[1], rtol)


def check_memory(baseline: History, candidate: History, rtol: float) -> Check:
    """Fail if the peak memory rises."""
    expected, actual = (
        max((point.value for point in run.peak_memory.known), default=0) / 2**30
        for run in (baseline, candidate)
    )
    if expected <= 0 or actual <= 0:
        side = "baseline" if expected <= 0 else "candidate"
        detail = (
            f"the {side} records no peak memory; TensorBoard has it under "
            "--log-memory-to-tensorboard"
        )
        return Check("memory", Outcome.NO_DATA, detail)
    rounding = 0.005 * sum(run.format == "log" for run in (baseline, candidate))
    outcome = Outcome.FAIL if actual > expected * (1 + rtol) + rounding else Outcome.PASS
    return Check("memory", outcome, "the peak, in GiB", expected, actual, rtol)
