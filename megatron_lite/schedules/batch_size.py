"""The global batch size over a run: constant, ramped up, or stepped by a schedule."""

from bisect import bisect_right
from operator import itemgetter

from megatron_lite.config import TrainingConfig


def batch_size_at(training: TrainingConfig, consumed_samples: int) -> int:
    """The global batch size of the step that follows `consumed_samples` samples."""
    return _size_and_steps(training, consumed_samples)[0]


def all_batch_sizes(training: TrainingConfig) -> list[int]:
    """Every size that the schedule passes through, ascending."""
    if training.step_batch_size_schedule:
        return sorted({size for _, size in training.step_batch_size_schedule})
    if training.rampup_batch_size:
        start, increment, _ = training.rampup_batch_size
        return list(range(start, training.global_batch_size + 1, increment))
    return [training.global_batch_size]


def samples_after(training: TrainingConfig, iterations: int, consumed: int = 0) -> int:
    """The count of consumed samples after `iterations` more steps, from a count of `consumed`."""
    while iterations:
        size, steps = _size_and_steps(training, consumed)
        steps = min(steps or iterations, iterations)
        consumed, iterations = consumed + steps * size, iterations - steps
    return consumed


def size_changes(training: TrainingConfig, iterations: int, consumed: int) -> list[int]:
    """Of `iterations` more steps, numbered from 1, those after which the batch size changes."""
    changes, done = [], 0
    while done < iterations:
        size, steps = _size_and_steps(training, consumed)
        if steps is None:
            break
        consumed, done = consumed + steps * size, done + steps
        if done <= iterations and batch_size_at(training, consumed) != size:
            changes.append(done)
    return changes


def iterations_to_cover(training: TrainingConfig, samples: int) -> int:
    """The fewest iterations that consume at least `samples` samples."""
    consumed = iterations = 0
    while consumed < samples:
        size, steps = _size_and_steps(training, consumed)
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


def _size_and_steps(training: TrainingConfig, consumed: int) -> tuple[int, int | None]:
    """The current batch size, and how many steps it lasts at least (None: to the end)."""
    if schedule := training.step_batch_size_schedule:
        following = bisect_right(schedule, consumed, key=itemgetter(0))
        size = schedule[following - 1][1]
        if following == len(schedule):
            return size, None
        return size, -((consumed - schedule[following][0]) // size)
    if training.rampup_batch_size:
        start, increment, samples = training.rampup_batch_size
        increments = (training.global_batch_size - start) // increment
        if increments and consumed <= samples:
            # In floating point, as in Megatron, so that the size grows at the same step.
            done = int(consumed / (samples / increments))
            size = start + increment * done
            next_increment = min(samples, (done + 1) * samples // increments)
            return size, max(1, (next_increment - consumed) // size)
    return training.global_batch_size, None
