"""Detects a rate that climbs without bound.

Hardware does not keep getting faster, so such a rate takes its work and its time from different
windows. If a FLOPs count is never reset, report k shows k times the true rate.
"""

from bisect import bisect_right
from collections.abc import Collection, Sequence
from itertools import groupby, pairwise
from statistics import median

from megatron_lite.analysis.history import Point

MIN_REPORTS = 3
_PARTS = 5


def find_runaway(points: Sequence[Point], breaks: Collection[int]) -> list[Point] | None:
    """The first stretch of points between `breaks` in which the rate runs away, if any."""
    edges = sorted(breaks)
    positive = [point for point in points if point.value > 0]
    for _, group in groupby(positive, key=lambda point: bisect_right(edges, point.end)):
        stretch = list(group)
        if is_runaway([point.value for point in stretch]):
            return stretch
    return None


def is_runaway(rates: Sequence[float]) -> bool:
    """Whether the rate rises in every part of the series, and is not levelling off at its end.

    Warm-up fails the second test, and noise or a single jump the first.
    """
    if len(rates) < MIN_REPORTS:
        return False
    if len(rates) < _PARTS:  # too few to show a trend, so match only the pattern 1x, 2x, 3x
        unit = [rate / k for k, rate in enumerate(rates, 1)]
        return max(unit) < 1.2 * min(unit[1:])  # warm-up may hold the first report down
    cuts = [len(rates) * i // _PARTS for i in range(_PARTS + 1)]
    levels = [median(rates[a:b]) for a, b in pairwise(cuts)]
    middles = [(a + b) / 2 for a, b in pairwise(cuts)]
    slopes = [
        (high - low) / (b - a)
        for (low, high), (a, b) in zip(pairwise(levels), pairwise(middles), strict=True)
    ]
    overall = (levels[-1] - levels[0]) / (middles[-1] - middles[0])
    growth = 1.5 if len(rates) >= 2 * _PARTS else 2  # parts of a single report are noisier
    keeps_rising = min(slopes) > overall / 5 and slopes[-1] > overall / 2
    return levels[-1] >= growth * levels[0] and keeps_rising
