"""The 1F1B schedule, plain and interleaved, as a list of actions for each pipeline rank.

Each rank runs its tasks in Megatron's order. To place the messages, all ranks are simulated tick by
tick: sender and receiver post a message at the end of the same tick, batched with their other
messages of that tick. A batch then waits only for batches of the same or earlier ticks, so the
schedule cannot deadlock, even under NCCL, whose sends block and whose messages have no tags.
"""

import math
from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, chain
from typing import NamedTuple


class Task(NamedTuple):
    """The forward or backward pass of one microbatch through one model chunk (virtual stage)."""

    chunk: int
    microbatch: int
    backward: bool = False


class P2PBatch(NamedTuple):
    """The messages of one `batch_isend_irecv` call, as (peer's pipeline rank, task)."""

    sends: tuple[tuple[int, Task], ...]  # the outputs of these tasks
    receives: tuple[tuple[int, Task], ...]  # the inputs of these tasks


RankActions = tuple[Task | P2PBatch, ...]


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


def peak_in_flight(order: Sequence[Task], sizes: Sequence[float]) -> float:
    """A rank's peak of saved activations, if a microbatch in chunk c saves `sizes[c]`."""
    changes = (-sizes[task.chunk] if task.backward else sizes[task.chunk] for task in order)
    return max(accumulate(changes, initial=0.0))


@lru_cache(maxsize=16)
def plan_pipeline(
    pp: int,
    chunks: int,
    microbatches: int,
    group_size: int | None = None,
    forward_only: bool = False,
) -> tuple[RankActions, ...]:
    """Every rank's actions, for any number of microbatches."""
    queues = [
        deque(task_order(rank, pp, chunks, microbatches, group_size, forward_only))
        for rank in range(pp)
    ]
    plans: list[list[Task | P2PBatch]] = [[] for _ in range(pp)]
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
    return tuple(tuple(plan) for plan in plans)
