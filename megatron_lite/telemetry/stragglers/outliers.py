"""The statistics that tell a slow peer from noise. Arrays are [steps, ..., peers]."""

import math

import numpy as np

from megatron_lite.telemetry.stragglers.timings import AnyArray

# Healthy devices differ by 1% permanently and by 3% per step. A rank is slow beyond 5 sigmas, which
# over 20 steps is 6%: above the worst of thousands of healthy ranks, and below a 10% slowdown.
DEVICE_SPREAD, _STEP_NOISE, _SIGMAS = 0.01, 0.03, 5.0
# For noisier machines, an excess must also reach this t-statistic: in each half, or over all steps.
_MIN_T_HALF, _MIN_T_ALL = 3.0, 4.5


def healthy_spread(steps: int) -> float:
    """The relative spread of healthy devices' times over that many steps."""
    return math.hypot(DEVICE_SPREAD, _STEP_NOISE / math.sqrt(steps))


def slow_outliers(
    compute: AnyArray, flops: AnyArray, allowance: AnyArray | float = 0.0
) -> AnyArray:
    """A mask of the peers (last axis) that take too long per FLOP over the steps (first axis).

    Half a window is too noisy to show a small slowdown, so each half need only show a third of it.
    """
    time, work, cost = compute.sum(axis=0), flops.sum(axis=0), seconds_per_flop(compute, flops)
    limit = _SIGMAS * healthy_spread(len(compute))
    # Not all FLOPs are equally fast, so allow more where a peer's load differs from the median's.
    usual, load_gap = lower_median(cost), np.abs(np.log(work / at_median(work, cost)))
    slow = np.log(cost / usual) > limit + allowance + load_gap
    if not slow.any():
        return slow
    for half in (slice(len(compute) // 2), slice(len(compute) // 2, None)):
        then = seconds_per_flop(compute[half], flops[half])
        slow &= np.log(then / lower_median(then)) > np.log(cost / usual) / 3
    late, excess = time > at_median(time, cost), compute - flops * usual
    return slow & late & is_significant(excess - at_median(excess, cost), _MIN_T_ALL)


def seconds_per_flop(compute: AnyArray, flops: AnyArray) -> AnyArray:
    """Summed over the steps. NaN for a peer that did no work."""
    time, work = compute.sum(axis=0), flops.sum(axis=0)
    return np.where((time > 0) & (work > 0), time / work, np.nan)


def lower_median(values: AnyArray) -> AnyArray:
    """Along the last axis. Of two peers this is the faster, and NaN sorts last."""
    return at_median(values, values)


def at_median(values: AnyArray, key: AnyArray) -> AnyArray:
    """The `values` of the peer with the lower-median `key`. A leading step axis is allowed."""
    middle = (key.shape[-1] - 1) // 2
    peer = np.argpartition(key, middle)[..., middle, None]
    return np.take_along_axis(values, np.broadcast_to(peer, (*values.shape[:-1], 1)), axis=-1)


def is_significant(excess: AnyArray, min_t: float = _MIN_T_HALF) -> AnyArray:
    """A one-sided t-test that the mean of `excess` over the steps is above zero."""
    error = excess.std(axis=0, ddof=1) / math.sqrt(len(excess))
    return excess.mean(axis=0) > min_t * error
