"""Pairs the points of two runs, whose log intervals may differ, and judges the pairs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from megatron_lite.analysis.check import Check, Outcome
from megatron_lite.analysis.history import Point


class Pair(NamedTuple):
    """Both runs' values for the iterations after `start`, up to and including `end`."""

    start: int
    end: int
    baseline: float
    candidate: float
    points: int = 1  # how many points were averaged, on the side that has fewer

    @property
    def error(self) -> float:
        """The difference relative to the baseline. Infinite unless both values are finite."""
        if not (math.isfinite(self.baseline) and math.isfinite(self.candidate)):
            return math.inf
        if self.candidate == self.baseline:
            return 0.0
        return abs(self.candidate / self.baseline - 1) if self.baseline else math.inf


def pair_windows(baseline: Sequence[Point], candidate: Sequence[Point]) -> list[Pair]:
    """Pair the means over the shortest ranges of iterations that both sides cover exactly.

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
            means = mean(chains[0]), mean(chains[1])
            pairs.append(Pair(chains[0][-1].start, end, *means, min(map(len, chains))))
    return pairs


def pair_iterations(baseline: Sequence[Point], candidate: Sequence[Point]) -> list[Pair]:
    """Pair values that each belong to one iteration, such as validation losses."""
    theirs = {point.end: point.value for point in candidate}
    return [Pair(p.start, p.end, p.value, theirs[p.end]) for p in baseline if p.end in theirs]


def judge_pairs(name: str, pairs: Sequence[Pair], misses: Sequence[Pair], limit: float) -> Check:
    """The check that fails if there are `misses` among `pairs`, and shows the worst."""
    worst = max(misses or pairs, key=lambda pair: pair.error)
    counted = f"{len(pairs)} compared"
    if misses:
        first = min(miss.end for miss in misses)
        counted = f"{len(misses)} of {len(pairs)} differ, first at iteration {first}"
    detail = f"{counted}; the worst is at iteration {worst.end}"
    outcome = Outcome.FAIL if misses else Outcome.PASS
    return Check(name, outcome, detail, worst.baseline, worst.candidate, limit)


def mean(points: Sequence[Point]) -> float:
    """The mean over iterations, so that a longer window weighs more."""
    steps = sum(point.end - point.start for point in points)
    if len(points) == 1 or not steps:
        return points[0].value
    return sum(point.value * (point.end - point.start) for point in points) / steps


def format_range(points: Sequence[Point]) -> str:
    return f"iterations {points[0].start + 1} to {points[-1].end}"
