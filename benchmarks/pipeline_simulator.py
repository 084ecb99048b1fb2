"""Runs pipeline plans on a clock, under NCCL's rules, which gloo does not enforce.

A rank's batches of messages run one after the other. A message moves only while both its ends are
in the running batch of their ranks, the n-th send to a peer meets that peer's n-th receive whatever
it holds, and a batch finishes as a whole. The transfer itself takes no time.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

from megatron_lite.pipeline.executor import MAX_PENDING_P2P
from megatron_lite.schedules.pipeline import Action, P2PBatch, Task, WgradTask, plan_pipeline

Plans = Sequence[Sequence[Action]]
Cost = Callable[[int, Task | WgradTask], float]  # of a task on a pipeline rank
Batch = tuple[int, int]  # a rank, and the number of one of its batches


class DeadlockError(Exception):
    pass


def costs(deferred: Sequence[float]) -> Cost:
    """A microbatch takes 3 in each chunk, 1 of it forward. Rank r defers `deferred[r]` of it."""

    def cost(rank: int, task: Task | WgradTask) -> float:
        wgrad = 3 * deferred[rank] if (rank, task.chunk) != (0, 0) else 0
        if isinstance(task, WgradTask):
            return wgrad
        return 2 - wgrad if task.backward else 1

    return cost


def simulated_bubble(pp: int, chunks: int, microbatches: int, deferred: Sequence[float]) -> float:
    """The idle share of a step. Where nothing is deferred, the schedule is 1F1B."""
    plans = plan_pipeline(pp, chunks, microbatches, zero_bubble=any(deferred))
    return 1 - 3 * chunks * microbatches / simulate(plans, chunks, costs(deferred))


def simulate(plans: Plans, chunks: int, cost: Cost | None = None) -> float:
    """The time at which the last rank ends."""
    pp, cost = len(plans), cost or costs([0] * len(plans))
    batches = [[a for a in plan if isinstance(a, P2PBatch)] for plan in plans]
    partners, delivered_by = _match_messages(batches)
    posted: list[list[float]] = [[] for _ in plans]
    finished: list[list[float]] = [[] for _ in plans]
    done: list[set[Task | WgradTask]] = [set() for _ in plans]
    position, clock = [0] * pp, [0.0] * pp

    def advance_network(rank: int) -> bool:
        own = (rank, len(finished[rank]))
        ends = [own, *partners.get(own, [])]
        if not all(n < len(posted[r]) and n <= len(finished[r]) for r, n in ends):
            return False
        finished[rank].append(max(max([posted[r][n], *finished[r][n - 1 : n]]) for r, n in ends))
        return True

    def advance_host(rank: int) -> bool:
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
        assert done[rank].issuperset(_follows(action)), f"{action} comes too early"
        if isinstance(action, P2PBatch):
            posted[rank].append(clock[rank])
        else:
            clock[rank] += cost(rank, action)
            done[rank].add(action)
        position[rank] += 1
        return True

    while sum(advance_network(rank) + advance_host(rank) for rank in range(pp)):
        pass
    if any(position[r] < len(plans[r]) or len(finished[r]) < len(batches[r]) for r in range(pp)):
        raise DeadlockError
    return max(clock)


def _follows(action: Action) -> list[Task]:
    """The passes of its own rank that an action needs."""
    if isinstance(action, P2PBatch):
        return [task for _, task in action.sends]
    if isinstance(action, WgradTask):
        return [Task(*action, backward=True)]
    return [action._replace(backward=False)] if action.backward else []


def _match_messages(
    batches: Sequence[Sequence[P2PBatch]],
) -> tuple[dict[Batch, list[Batch]], dict[tuple[int, Task], int]]:
    """The batches at the other ends of each one's messages, and the one that feeds each task."""
    pp, sends, receives = len(batches), defaultdict(list), defaultdict(list)
    for rank in range(pp):
        for number, batch in enumerate(batches[rank]):
            for peer, task in batch.sends:
                sends[rank, peer].append((number, task))
            for peer, task in batch.receives:
                receives[peer, rank].append((number, task))
    assert sends.keys() == receives.keys()
    partners, delivered_by = defaultdict(list), {}
    for (source, target), sent in sends.items():
        for (out, producer), (into, consumer) in zip(sent, receives[source, target], strict=True):
            step = -1 if producer.backward else 1
            assert consumer.chunk * pp + target == producer.chunk * pp + source + step
            assert consumer[1:] == producer[1:], "a message reached the wrong task"
            partners[source, out].append((target, into))
            partners[target, into].append((source, out))
            delivered_by[target, consumer] = into
    return partners, delivered_by
