"""Counting a batch-size schedule in closed form equals stepping through it."""

from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.config import TrainingConfig
from megatron_lite.schedules.batch_size import (
    all_batch_sizes,
    batch_size_at,
    iterations_for_samples,
    iterations_to_cover,
    samples_after,
)


@st.composite
def trainings(draw):
    sizes = st.integers(1, 9)
    if draw(st.booleans()):
        start, increment, rises = draw(sizes), draw(sizes), draw(st.integers(0, 7))
        ramp = (start, increment, draw(st.integers(1, 300)))
        return TrainingConfig(8, 1, start + increment * rises, rampup_batch_size=ramp)
    thresholds = sorted({0, *draw(st.lists(st.integers(1, 200), max_size=4))})
    return TrainingConfig(
        8, 1, 1, step_batch_size_schedule=tuple((t, draw(sizes)) for t in thresholds)
    )


@given(trainings(), st.integers(0, 400))
def test_counting_by_stretches_equals_counting_step_by_step(training, samples):
    consumed = iterations = 0
    while consumed < samples:
        assert batch_size_at(training, consumed) in all_batch_sizes(training)
        consumed, iterations = consumed + batch_size_at(training, consumed), iterations + 1
    assert iterations_to_cover(training, samples) == iterations
    assert samples_after(training, iterations) == consumed


def test_a_trillion_samples_are_counted_without_taking_each_step():
    training = TrainingConfig(8, 1, 4, rampup_batch_size=(2, 2, 10**11))
    ramp = 10**11 // 2 + 1
    assert iterations_for_samples(training, 10**12) == ramp + (10**12 - 10**11 - 4) // 4
