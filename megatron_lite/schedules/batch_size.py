"""The global batch size over a run: constant, ramped up, or stepped by a schedule."""

from bisect import bisect_right
from operator import itemgetter

from megatron_lite.config import TrainingConfig


def batch_size_at(training: TrainingConfig, consumed_samples: int) -> int:
    """The size of the step that follows so many consumed samples."""
    return _stretch(training, consumed_samples)[0]


def all_batch_sizes(training: TrainingConfig) -> list[int]:
    """Every size that the schedule passes through, ascending."""
    if training.step_batch_size_schedule:
        return sorted({size for _, size in training.step_batch_size_schedule})
    if training.rampup_batch_size:
        start, increment, _ = training.rampup_batch_size
        return list(range(start, training.global_batch_size + 1, increment))
    return [training.global_batch_size]


def samples_after(training: TrainingConfig, iterations: int) -> int:
    """The samples that the first so many iterations consume."""
    consumed = 0
    while iterations:
        size, steps = _stretch(training, consumed)
        steps = min(steps or iterations, iterations)
        consumed, iterations = consumed + steps * size, iterations - steps
    return consumed


def iterations_to_cover(training: TrainingConfig, samples: int) -> int:
    """The fewest iterations that consume at least so many samples."""
    consumed = iterations = 0
    while consumed < samples:
        size, steps = _stretch(training, consumed)
        needed = -((consumed - samples) // size)
        steps = min(steps or needed, needed)
        consumed, iterations = consumed + steps * size, iterations + steps
    return iterations


def iterations_for_samples(training: TrainingConfig, samples: int) -> int:
    """The length of a run given by --train-samples. Megatron rounds each schedule its own way."""
    if training.step_batch_size_schedule:
        return iterations_to_cover(training, samples)
    ramp = 0
    if training.rampup_batch_size:
        ramp = iterations_to_cover(training, min(training.rampup_batch_size[2], samples) + 1)
    return ramp + max(0, samples - samples_after(training, ramp)) // training.global_batch_size


def _stretch(training: TrainingConfig, consumed: int) -> tuple[int, int | None]:
    """The batch size here, and for how many steps it is sure to hold. None is for ever."""
    if schedule := training.step_batch_size_schedule:
        following = bisect_right(schedule, consumed, key=itemgetter(0))
        size = schedule[following - 1][1]
        if following == len(schedule):
            return size, None
        return size, -((consumed - schedule[following][0]) // size)
    if training.rampup_batch_size:
        start, increment, samples = training.rampup_batch_size
        rises = (training.global_batch_size - start) // increment
        if rises and consumed <= samples:
            # In floating point, as in Megatron, so that a rise comes at the very same step.
            risen = int(consumed / (samples / rises))
            size = start + increment * risen
            next_rise = min(samples, (risen + 1) * samples // rises)
            return size, max(1, (next_rise - consumed) // size)
    return training.global_batch_size, None
