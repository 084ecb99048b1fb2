"""The 1F1B and zero-bubble schedules, plain and interleaved, as each pipeline rank's actions.

Each rank runs its tasks in Megatron's order. To place the messages, all ranks are simulated tick by
tick: sender and receiver post a message at the end of the same tick, batched with their other
messages of that tick. A batch then waits only for batches of the same or earlier ticks, so the
schedule cannot deadlock, even under NCCL, whose sends block and whose messages have no tags.

The zero-bubble schedule is ZB-H1, of https://arxiv.org/abs/2401.10241. It has 1F1B's passes and
messages, and moves the weight gradients out of the backward passes into tasks of their own. Those
neither send nor receive, so it cannot deadlock either.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, chain
from typing import NamedTuple


class Task(NamedTuple):
    """The forward or backward pass of one microbatch through one model chunk (virtual stage)."""

    chunk: int
    microbatch: int
    backward: bool = False


class WgradTask(NamedTuple):
    """The weight gradients that one backward pass has deferred."""

    chunk: int
    microbatch: int


class P2PBatch(NamedTuple):
    """The messages of one `batch_isend_irecv` call, as (peer's pipeline rank, task)."""

    sends: tuple[tuple[int, Task], ...]  # the outputs of these tasks
    receives: tuple[tuple[int, Task], ...]  # the inputs of these tasks


Action = Task | WgradTask | P2PBatch
RankActions = tuple[Action, ...]


def task_order(
    rank: int,
    pp: int,
    chunks: int,
    microbatches: int,
    group_size: int | None = None,
    forward_only: bool = False,
) -> list[Task]:
    """One rank's 1F1B order: warm-up forwards, alternating passes, then cool-down backwards."""
    group = max(group_size or pp, pp) if chunks > 1 else 1
    # Interleaving needs full groups of microbatches, so round up and drop the extra tasks at the
    # end. Removing tasks from a deadlock-free order leaves it deadlock-free.
    forwards = [
        Task(chunk, first + i)
        for first in range(0, math.ceil(microbatches / group) * group, group)
        for chunk in range(chunks)
        for i in range(group)
    ]
    order = forwards
    if not forward_only:
        backwards = [Task(chunks - 1 - task.chunk, task.microbatch, True) for task in forwards]
        later_ranks = pp - 1 - rank
        warmup = later_ranks if chunks == 1 else 2 * later_ranks + (chunks - 1) * group
        steady = list(zip(forwards[warmup:], backwards, strict=False))
        order = [*forwards[:warmup], *chain.from_iterable(steady), *backwards[len(steady) :]]
    return [task for task in order if task.microbatch < microbatches]


def with_wgrad_tasks(actions: Iterable[Action], rank: int, chunks: int) -> Iterator[Action]:
    """Turn one rank's 1F1B actions into those of the zero-bubble schedule.

    A rank's weight gradients trail its backward passes by as many as it has fewer warm-up passes
    than the first rank, so it holds no more microbatches than that one does. They run in order,
    and only once the latest input gradient is on its way.
    """
    lag = rank if chunks == 1 else 2 * rank
    deferred: deque[WgradTask] = deque()
    for action in actions:
        if isinstance(action, Task):
            if len(deferred) > lag:
                yield deferred.popleft()
            if action.backward:
                deferred.append(WgradTask(action.chunk, action.microbatch))
        yield action
        if isinstance(action, P2PBatch) and len(deferred) > lag:
            yield deferred.popleft()
    yield from deferred


def peak_in_flight(
    order: Iterable[Action], sizes: Sequence[float], deferred_sizes: Sequence[float] | None = None
) -> float:
    """A rank's peak of saved activations, if a microbatch in chunk c saves `sizes[c]`.

    Between its backward pass and its `WgradTask` it keeps `deferred_sizes[c]`.
    """
    kept = deferred_sizes or [0.0] * len(sizes)

    def change(action: Action) -> float:
        if isinstance(action, P2PBatch):
            return 0.0
        if isinstance(action, WgradTask):
            return -kept[action.chunk]
        return kept[action.chunk] - sizes[action.chunk] if action.backward else sizes[action.chunk]

    return max(accumulate(map(change, order), initial=0.0))


@lru_cache(maxsize=16)
def plan_pipeline(
    pp: int,
    chunks: int,
    microbatches: int,
    group_size: int | None = None,
    forward_only: bool = False,
    zero_bubble: bool = False,
) -> tuple[RankActions, ...]:
    """Every rank's actions, for any number of microbatches."""
    queues = [
        deque(task_order(rank, pp, chunks, microbatches, group_size, forward_only))
        for rank in range(pp)
    ]
    plans: list[list[Action]] = [[] for _ in range(pp)]
    # The first stage's forward passes and the last stage's backward passes wait for no message.
    ready = {(0, Task(0, m)) for m in range(microbatches)}
    ready |= {(pp - 1, Task(chunks - 1, m, True)) for m in range(microbatches)}

    while any(queues):
        running = [rank for rank in range(pp) if queues[rank] and (rank, queues[rank][0]) in ready]
        assert running, "the order of the tasks has a cycle"
        sends: list[list[tuple[int, Task]]] = [[] for _ in range(pp)]
        receives: list[list[tuple[int, Task]]] = [[] for _ in range(pp)]
        for rank in running:
            task = queues[rank].popleft()
            plans[rank].append(task)
            chunk, peer = divmod(task.chunk * pp + rank + (-1 if task.backward else 1), pp)
            if 0 <= chunk < chunks:
                consumer = task._replace(chunk=chunk)
                sends[rank].append((peer, task))
                receives[peer].append((rank, consumer))
                ready.add((peer, consumer))
        for rank, plan in enumerate(plans):
            if sends[rank] or receives[rank]:
                plan.append(P2PBatch(tuple(sends[rank]), tuple(receives[rank])))
    if zero_bubble:
        return tuple(tuple(with_wgrad_tasks(plan, rank, chunks)) for rank, plan in enumerate(plans))
    return tuple(tuple(plan) for plan in plans)
