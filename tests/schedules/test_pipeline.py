"""Pipeline plans under NCCL's rules, which gloo does not enforce."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.pipeline_simulator import DeadlockError, costs, simulate, simulated_bubble
from megatron_lite.schedules.pipeline import (
    P2PBatch,
    Task,
    WgradTask,
    peak_in_flight,
    plan_pipeline,
    task_order,
    with_wgrad_tasks,
)


@settings(max_examples=300)
@given(
    *(st.integers(2, 8), st.integers(1, 4), st.integers(0, 33), st.integers(0, 5)),
    *(st.booleans(), st.booleans()),
)
def test_every_plan_runs_each_task_once_and_never_deadlocks(
    pp, chunks, count, extra, forward_only, zero_bubble
):
    plans = plan_pipeline(pp, chunks, count, pp + extra, forward_only, zero_bubble)
    simulate(plans, chunks)
    passes = [False] if forward_only else [False, True]
    everything = Counter(Task(c, m, b) for c in range(chunks) for m in range(count) for b in passes)
    for plan in plans:
        assert Counter(action for action in plan if isinstance(action, Task)) == everything
        # Each chunk's weight gradients come in the order of its microbatches, as FP8 needs.
        wgrads = [action for action in plan if isinstance(action, WgradTask)]
        for chunk in range(chunks):
            expected = list(range(count)) if zero_bubble and not forward_only else []
            assert [task.microbatch for task in wgrads if task.chunk == chunk] == expected


def test_the_simulator_catches_sends_that_are_not_batched_with_their_receives():
    def unbatched(plan):
        for action in plan:
            if isinstance(action, Task):
                yield action
            else:
                yield from (P2PBatch((send,), ()) for send in action.sends)
                yield from (P2PBatch((), (receive,)) for receive in action.receives)

    with pytest.raises(DeadlockError):
        simulate([list(unbatched(plan)) for plan in plan_pipeline(2, 2, 4)], chunks=2)


@pytest.mark.parametrize(
    ("pp", "chunks", "count"), [(2, 1, 8), (4, 1, 16), (8, 1, 3), (4, 2, 8), (4, 4, 64)]
)
def test_the_bubble_is_the_textbook_one(pp, chunks, count):
    assert simulate(plan_pipeline(pp, chunks, count), chunks) == 3 * (count * chunks + pp - 1)


@pytest.mark.parametrize(
    ("pp", "chunks", "count"), [(2, 1, 4), (4, 1, 16), (16, 1, 16), (2, 2, 4), (4, 4, 16)]
)
def test_zero_bubble_leaves_a_third_of_the_bubble(pp, chunks, count):
    plans = plan_pipeline(pp, chunks, count, zero_bubble=True)
    assert simulate(plans, chunks, costs([1 / 3] * pp)) == 3 * count * chunks + pp - 1


@settings(max_examples=50)
@given(st.integers(2, 8), st.integers(1, 3), st.integers(1, 18), st.floats(0.01, 1 / 3))
def test_zero_bubble_beats_1f1b_for_any_number_of_microbatches(pp, chunks, count, share):
    before = simulated_bubble(pp, chunks, count, [0] * pp)
    assert simulated_bubble(pp, chunks, count, [share] * pp) < before


@pytest.mark.parametrize(("pp", "chunks"), [(8, 2), (8, 4), (16, 2)])
def test_interleaving_a_deep_pipeline_beats_not_interleaving_it(pp, chunks):
    plain = simulate(plan_pipeline(pp, 1, 4 * pp), 1)
    assert simulate(plan_pipeline(pp, chunks, 4 * pp), chunks) / chunks < plain


@given(st.integers(1, 8), st.integers(1, 4), st.integers(1, 200))
def test_what_a_rank_keeps_does_not_grow_with_the_microbatches(pp, chunks, count):
    for rank in range(pp):
        bound = pp - rank if chunks == 1 else 2 * (pp - rank - 1) + (chunks - 1) * pp + 1
        assert peak_in_flight(task_order(rank, pp, chunks, count), [1] * chunks) <= bound


@given(st.integers(1, 8), st.integers(1, 4), st.integers(0, 60))
def test_under_zero_bubble_no_rank_keeps_more_than_the_first_does_under_1f1b(pp, chunks, count):
    bound = peak_in_flight(task_order(0, pp, chunks, count), [1] * chunks)
    for rank in range(pp):
        order = with_wgrad_tasks(task_order(rank, pp, chunks, count), rank, chunks)
        assert peak_in_flight(order, [1] * chunks, [1] * chunks) <= bound
