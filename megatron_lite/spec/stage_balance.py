"""Splits layers over pipeline stages so that the busiest rank has the least work.

These are pure functions of the layers' costs. A split is the layer count of each stage, in order.
"""

import heapq
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise


@lru_cache(maxsize=1024)  # each step, and each candidate of the layout search, asks again
def weighted_split(
    costs: tuple[int, ...], pp: int, chunks: int, output_cost: int
) -> tuple[int, ...]:
    """Minimise the busiest rank's load, where layers are dense or sparse, trained or frozen.

    The result is the best possible if the layers cost the same, or if there is one chunk.
    """
    alike = balanced_split(len(costs), pp, chunks, output_cost * len(costs) / sum(costs))
    if len(set(costs)) == 1:
        return tuple(alike)
    # Cut the model into a part for each chunk. Deal each part out to the ranks, from the last part
    # back, so that it evens out the loads that they have by then.
    counts: list[int] = []
    loads = [0] * (pp - 1) + [output_cost]
    for part in ranges_of(_partition(costs, [0] * (chunks - 1) + [output_cost]))[::-1]:
        own = costs[part.start : part.stop]
        counts[:0] = dealt = _partition(own, loads)
        loads = [a + b for a, b in zip(loads, _sums(own, dealt), strict=True)]
    splits = (counts, alike, spread(len(costs), pp * chunks))
    return tuple(min(splits, key=lambda split: busiest_load(split, costs, pp, output_cost)))


def balanced_split(layers: int, pp: int, chunks: int, output_cost: float) -> list[int]:
    """Minimise the busiest rank's load, counting the output layer as `output_cost` layers."""
    # Ties go to the later rank, which keeps fewer microbatches in flight and so has more room.
    loads = [(output_cost if rank == pp - 1 else 0.0, -rank) for rank in range(pp)]
    heapq.heapify(loads)
    per_rank = [0] * pp
    for _ in range(layers):
        load, negated_rank = loads[0]
        per_rank[-negated_rank] += 1
        heapq.heapreplace(loads, (load + 1, negated_rank))
    return split_over_chunks(per_rank, chunks, output_cost)


def busiest_load(counts: Sequence[int], costs: Sequence[int], pp: int, output_cost: int) -> int:
    stages = _sums(costs, counts)
    stages[-1] += output_cost
    return max(sum(stages[rank::pp]) for rank in range(pp))


def ranges_of(counts: Sequence[int]) -> list[range]:
    return [range(*edge) for edge in pairwise(accumulate(counts, initial=0))]


def split_over_chunks(per_rank: list[int], chunks: int, output_cost: float) -> list[int]:
    """Even out each rank's layers over its chunks; the very last also holds the output layer."""
    counts = [spread(layers, chunks) for layers in per_rank]
    if chunks > 1:
        final = max(0, int((per_rank[-1] + output_cost) / chunks - output_cost + 0.5))
        counts[-1] = [*spread(per_rank[-1] - final, chunks - 1), final]
    return [of_rank[chunk] for chunk in range(chunks) for of_rank in counts]


def spread(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]


def _partition(costs: Sequence[int], loads: Sequence[int]) -> list[int]:
    """Linear partitioning: the lengths of the runs of `costs` to add to each of `loads` in turn.

    It minimises the largest total, and breaks ties by the sum of the totals' squares.
    """
    before = list(accumulate(costs, initial=0))
    # Filling each load in turn up to this limit would place every cost, so the best stays below it.
    limit = max(*loads, (before[-1] + sum(loads)) // len(loads) + max(costs, default=0) + 1)
    best: dict[int, tuple[int, int, list[int]]] = {0: (0, 0, [])}  # by the number of costs placed
    for load in loads:
        earlier, best = best, {}
        for start, (largest, squares, counts) in earlier.items():
            for stop in range(start, len(before)):
                if (total := load + before[stop] - before[start]) > limit:
                    break
                option = (max(largest, total), squares + total**2, [*counts, stop - start])
                best[stop] = min(option, best.get(stop, option))
    return best[len(costs)][2]


def _sums(costs: Sequence[int], counts: Sequence[int]) -> list[int]:
    return [sum(costs[run.start : run.stop]) for run in ranges_of(counts)]
