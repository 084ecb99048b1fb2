"""Pipeline plans under NCCL's rules, which gloo does not enforce."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_lite.pipeline.executor import MAX_PENDING_P2P
from megatron_lite.schedules.pipeline import (
    P2PBatch,
    Task,
    peak_in_flight,
    plan_pipeline,
    task_order,
)


class DeadlockError(Exception):
    pass


def simulate(plans, chunks, cost=lambda task: 2 if task.backward else 1):
    """The time at which the last rank ends.

    A rank's batches run one after the other. A message moves only while both its ends are in the
    running batch of their ranks, the n-th send to a peer meets that peer's n-th receive whatever
    it holds, and a batch finishes as a whole.
    """
    pp = len(plans)
    batches = [[a for a in plan if isinstance(a, P2PBatch)] for plan in plans]
    sends, receives = {}, {}
    for rank in range(pp):
        for number, batch in enumerate(batches[rank]):
            for peer, task in batch.sends:
                sends.setdefault((rank, peer), []).append((number, task))
            for peer, task in batch.receives:
                receives.setdefault((peer, rank), []).append((number, task))
    assert sends.keys() == receives.keys()
    partners, delivered_by = {}, {}
    for (source, target), sent in sends.items():
        for (out, producer), (into, consumer) in zip(sent, receives[source, target], strict=True):
            step = -1 if producer.backward else 1
            assert consumer.chunk * pp + target == producer.chunk * pp + source + step
            assert consumer[1:] == producer[1:], "a message reached the wrong task"
            partners.setdefault((source, out), []).append((target, into))
            partners.setdefault((target, into), []).append((source, out))
            delivered_by[target, consumer] = into

    posted, finished = [[] for _ in plans], [[] for _ in plans]
    position, clock, done = [0] * pp, [0] * pp, [set() for _ in plans]

    def started(rank, number):
        if number < len(posted[rank]) and number <= len(finished[rank]):
            return max([posted[rank][number], *finished[rank][number - 1 : number]])
        return None

    def advance_network(rank):
        number = len(finished[rank])
        starts = [started(*end) for end in [(rank, number), *partners.get((rank, number), [])]]
        if None in starts:
            return False
        finished[rank].append(max(starts))
        return True

    def advance_host(rank):
        if position[rank] == len(plans[rank]):
            return False
        action = plans[rank][position[rank]]
        needed = len(posted[rank]) - MAX_PENDING_P2P - 1
        if isinstance(action, Task):
            stage = action.chunk * pp + rank
            if stage != (pp * chunks - 1 if action.backward else 0):
                needed = max(needed, delivered_by[rank, action])
        if needed >= len(finished[rank]):
            return False
        clock[rank] = max(clock[rank], finished[rank][needed] if needed >= 0 else 0)
        if isinstance(action, Task):
            assert not action.backward or action._replace(backward=False) in done[rank]
            clock[rank] += cost(action)
            done[rank].add(action)
        else:
            assert all(task in done[rank] for _, task in action.sends)
            posted[rank].append(clock[rank])
        position[rank] += 1
        return True

    while sum(advance_network(rank) + advance_host(rank) for rank in range(pp)):
        pass
    if any(position[r] < len(plans[r]) or len(finished[r]) < len(batches[r]) for r in range(pp)):
        raise DeadlockError
    return max(clock)


@settings(max_examples=300)
@given(st.integers(2, 8), st.integers(1, 4), st.integers(0, 33), st.integers(0, 5), st.booleans())
def test_every_plan_runs_each_task_once_and_never_deadlocks(pp, chunks, count, extra, forward_only):
    plans = plan_pipeline(pp, chunks, count, pp + extra, forward_only)
    simulate(plans, chunks)
    passes = [False] if forward_only else [False, True]
    everything = Counter(Task(c, m, b) for c in range(chunks) for m in range(count) for b in passes)
    for plan in plans:
        assert Counter(action for action in plan if isinstance(action, Task)) == everything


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


@pytest.mark.parametrize(("pp", "chunks"), [(8, 2), (8, 4), (16, 2)])
def test_interleaving_a_deep_pipeline_beats_not_interleaving_it(pp, chunks):
    plain = simulate(plan_pipeline(pp, 1, 4 * pp), 1)
    assert simulate(plan_pipeline(pp, chunks, 4 * pp), chunks) / chunks < plain


@given(st.integers(1, 8), st.integers(1, 4), st.integers(1, 200))
def test_what_a_rank_keeps_does_not_grow_with_the_microbatches(pp, chunks, count):
    for rank in range(pp):
        bound = pp - rank if chunks == 1 else 2 * (pp - rank - 1) + (chunks - 1) * pp + 1
        assert peak_in_flight(task_order(rank, pp, chunks, count), [1] * chunks) <= bound
