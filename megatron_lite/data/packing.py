"""Sequence packing: balance a step's samples over data-parallel ranks, then fill microbatches.

Every rank computes the same plan from the same lengths, with no communication. The cost is
O(n log n) in the samples of the step, whatever the number of ranks.
"""

import heapq
from bisect import bisect_left, insort
from collections.abc import Sequence

from megatron_lite.config import ModelConfig
from megatron_lite.spec.flops import model_flops
from megatron_lite.spec.model import model_spec
from megatron_lite.state import TokenCounts


def conversation_flops(
    model: ModelConfig, lengths: Sequence[int], targets: Sequence[int]
) -> list[int]:
    per_token = model_flops(model_spec(model), TokenCounts(tokens=1))
    per_pair = model_flops(model_spec(model), TokenCounts(squared_lengths=1))
    per_target = model_flops(model_spec(model), TokenCounts(loss_tokens=1))
    costs = [
        length * (per_token + length * per_pair) + count * per_target
        for length, count in zip(lengths, targets, strict=True)
    ]
    if model.window_size is None:
        return costs
    per_hidden = model_flops(model_spec(model), TokenCounts(outside_window=1))  # negative
    hidden = (TokenCounts.of([length], model.window_size).outside_window for length in lengths)
    return [cost + pairs * per_hidden for cost, pairs in zip(costs, hidden, strict=True)]


def assign_to_ranks(costs: Sequence[int], num_ranks: int) -> list[list[int]]:
    """Each rank's indices, by greedy balancing: the costliest first, to the least loaded rank."""
    assigned: list[list[int]] = [[] for _ in range(num_ranks)]
    loads = [(0, rank) for rank in range(num_ranks)]
    for index in _largest_first(costs):
        load, rank = loads[0]
        assigned[rank].append(index)
        heapq.heapreplace(loads, (load + costs[index], rank))
    return assigned


def pack(lengths: Sequence[int], capacity: int, at_least: int = 1) -> list[list[int]]:
    """Each microbatch's indices, for as many microbatches as best fit needs, or `at_least`.

    A microbatch is empty only if there are fewer samples than microbatches.
    """
    packed = _best_fit(lengths, capacity)
    count = max(len(packed), at_least)
    # Microbatches of similar size keep pipeline stages busy, and peak memory low.
    balanced = assign_to_ranks(lengths, count)
    if all(sum(lengths[index] for index in microbatch) <= capacity for microbatch in balanced):
        return balanced
    # Balancing fails only with more samples than microbatches, so one can always be split.
    while len(packed) < count:
        largest = max(packed, key=len)
        packed.append(largest[1::2])
        del largest[1::2]
    return packed


def plan_step(
    lengths: Sequence[int], costs: Sequence[int], capacity: int, rank: int, dp: int, pp: int
) -> list[list[int]]:
    """One rank's microbatches. All ranks get the same number, and an empty one is filler."""
    per_rank = assign_to_ranks(costs, dp)
    needed = max(len(_best_fit([lengths[index] for index in own], capacity)) for own in per_rank)
    fills_pipeline = min(pp, max(map(len, per_rank)))
    local = per_rank[rank]
    microbatches = pack([lengths[index] for index in local], capacity, max(needed, fills_pipeline))
    return [[local[position] for position in microbatch] for microbatch in microbatches]


def _best_fit(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Best-fit decreasing: the longest first, into the fullest microbatch that has room."""
    microbatches: list[list[int]] = []
    free_space: list[tuple[int, int]] = []  # (free tokens, microbatch), sorted
    for index in _largest_first(lengths):
        position = bisect_left(free_space, (lengths[index], 0))
        if position == len(free_space):
            free_space.append((capacity, len(microbatches)))
            microbatches.append([])
        free, microbatch = free_space.pop(position)
        microbatches[microbatch].append(index)
        insort(free_space, (free - lengths[index], microbatch))
    return microbatches


def _largest_first(sizes: Sequence[int]) -> list[int]:
    return sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True)
