"""Dealing a step's conversations to data-parallel ranks, and packing them into microbatches.

Every rank works out the same plan from the same lengths, so none has to ask another. The cost is
O(n log n) in the conversations of the step, whatever the number of ranks.
"""

import heapq
from bisect import bisect_left, insort
from collections.abc import Sequence

from megatron_lite.config import ModelConfig
from megatron_lite.spec.flops import model_flops
from megatron_lite.state import TokenCounts


def conversation_flops(
    model: ModelConfig, lengths: Sequence[int], targets: Sequence[int]
) -> list[int]:
    per_token = model_flops(model, TokenCounts(tokens=1))
    per_pair = model_flops(model, TokenCounts(squared_lengths=1))
    per_target = model_flops(model, TokenCounts(loss_tokens=1))
    return [
        length * (per_token + length * per_pair) + count * per_target
        for length, count in zip(lengths, targets, strict=True)
    ]


def assign_to_ranks(costs: Sequence[int], hands: int) -> list[list[int]]:
    """The indices in each hand: the dearest first, each to the hand that holds least so far."""
    dealt: list[list[int]] = [[] for _ in range(hands)]
    loads = [(0, hand) for hand in range(hands)]
    for index in _largest_first(costs):
        load, hand = loads[0]
        dealt[hand].append(index)
        heapq.heapreplace(loads, (load + costs[index], hand))
    return dealt


def pack(lengths: Sequence[int], capacity: int, at_least: int = 1) -> list[list[int]]:
    """The indices in each microbatch: as few microbatches as we can find, but `at_least` so many.

    One is empty only where there are too few conversations to go round.
    """
    tight = _best_fit(lengths, capacity)
    count = max(len(tight), at_least)
    # Microbatches of like size keep a pipeline's stages in step, and the peak of memory low.
    even = assign_to_ranks(lengths, count)
    if all(sum(lengths[index] for index in group) <= capacity for group in even):
        return even
    # Dealing fits whenever each conversation can be alone, so there is always a group to halve.
    while len(tight) < count:
        largest = max(tight, key=len)
        tight.append(largest[1::2])
        del largest[1::2]
    return tight


def plan_step(
    lengths: Sequence[int], costs: Sequence[int], capacity: int, rank: int, dp: int, pp: int
) -> list[list[int]]:
    """One rank's microbatches. All ranks get the same number, and an empty one is filler."""
    hands = assign_to_ranks(costs, dp)
    needed = max(len(_best_fit([lengths[index] for index in hand], capacity)) for hand in hands)
    fills_pipeline = min(pp, max(map(len, hands)))
    mine = hands[rank]
    groups = pack([lengths[index] for index in mine], capacity, max(needed, fills_pipeline))
    return [[mine[place] for place in group] for group in groups]


def _best_fit(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """The longest first, each into the fullest group that still has room for it."""
    groups: list[list[int]] = []
    rooms: list[tuple[int, int]] = []  # (free tokens, group), in order
    for index in _largest_first(lengths):
        place = bisect_left(rooms, (lengths[index], 0))
        if place == len(rooms):
            rooms.append((capacity, len(groups)))
            groups.append([])
        room, group = rooms.pop(place)
        groups[group].append(index)
        insort(rooms, (room - lengths[index], group))
    return groups


def _largest_first(sizes: Sequence[int]) -> list[int]:
    return sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True)
