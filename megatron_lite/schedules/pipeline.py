"""The 1F1B schedule, plain and interleaved, as a list of actions for each pipeline rank.

Each rank's order of work is Megatron's. All ranks are then simulated tick by tick, and both ends of
a message post it at the end of the same tick, in one batch with their other messages of that tick.
Every batch thus waits only for batches of its own tick or earlier ones, which rules out a deadlock
even under NCCL, whose sends block and whose messages have no tags.
"""

import math
from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple


class Task(NamedTuple):
    chunk: int
    microbatch: int
    backward: bool = False


class P2PBatch(NamedTuple):
    """One batch of messages, each with the pipeline rank at its other end."""

    sends: tuple[tuple[int, Task], ...]  # the results of these tasks
    receives: tuple[tuple[int, Task], ...]  # the inputs of these tasks


Plan = tuple[Task | P2PBatch, ...]


def task_order(
    rank: int,
    pp: int,
    chunks: int,
    microbatches: int,
    group_size: int | None = None,
    forward_only: bool = False,
) -> list[Task]:
    """Forward passes until the pipeline is full, then one forward and one backward in turn."""
    group = max(group_size or pp, pp) if chunks > 1 else 1
    # Interleaving needs whole groups of microbatches. So plan for whole ones and strike out the
    # extra tasks: taking tasks out of an order that cannot deadlock gives another such order.
    forwards = [
        Task(chunk, first + i)
        for first in range(0, math.ceil(microbatches / group) * group, group)
        for chunk in range(chunks)
        for i in range(group)
    ]
    order = forwards
    if not forward_only:
        backwards = [
            Task(chunks - 1 - chunk, microbatch, True) for chunk, microbatch, _ in forwards
        ]
        later_ranks = pp - 1 - rank
        ahead = later_ranks if chunks == 1 else 2 * later_ranks + (chunks - 1) * group
        steady = list(zip(forwards[ahead:], backwards, strict=False))
        order = [
            *forwards[:ahead],
            *(t for pair in steady for t in pair),
            *backwards[len(steady) :],
        ]
    return [task for task in order if task.microbatch < microbatches]


def peak_in_flight(order: Sequence[Task], sizes: Sequence[float]) -> float:
    """The most that a rank keeps for backward, where one microbatch in chunk c takes `sizes[c]`."""
    held = peak = 0.0
    for task in order:
        held += -sizes[task.chunk] if task.backward else sizes[task.chunk]
        peak = max(peak, held)
    return peak


@lru_cache(maxsize=16)
def plan_pipeline(
    pp: int,
    chunks: int,
    microbatches: int,
    group_size: int | None = None,
    forward_only: bool = False,
) -> tuple[Plan, ...]:
    """Every rank's actions, for any number of microbatches."""
    queues = [
        deque(task_order(rank, pp, chunks, microbatches, group_size, forward_only))
        for rank in range(pp)
    ]
    plans: list[list[Task | P2PBatch]] = [[] for _ in range(pp)]
    # The model's first stage reads the batch, and its last makes its own gradient.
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
