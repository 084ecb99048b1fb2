import random

from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.data.packing import assign_to_ranks, conversation_flops, pack, plan_step
from megatron_lite.spec.flops import model_flops
from megatron_lite.spec.model import model_spec
from megatron_lite.state import TokenCounts
from tests.support import tiny_config


@given(
    st.lists(st.integers(1, 64), min_size=1, max_size=40),
    st.sampled_from([64, 128]),
    st.integers(1, 5),
    st.integers(1, 4),
)
def test_every_conversation_is_placed_once_in_equally_many_microbatches(lengths, capacity, dp, pp):
    costs = [n * (n + 100) for n in lengths]
    plans = [plan_step(lengths, costs, capacity, rank, dp, pp) for rank in range(dp)]

    assert sorted(i for plan in plans for group in plan for i in group) == [*range(len(lengths))]
    assert len({len(plan) for plan in plans}) == 1
    assert len(plans[0]) >= min(pp, max(sum(map(len, plan)) for plan in plans))
    for plan in plans:
        assert all(sum(lengths[i] for i in group) <= capacity for group in plan)
        assert all(plan) or all(len(group) <= 1 for group in plan), "filler is a last resort"


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=60), st.integers(1, 8))
def test_no_rank_is_ahead_by_more_than_its_cheapest_conversation(costs, dp):
    ranks = [[costs[i] for i in own] for own in assign_to_ranks(costs, dp)]
    lightest = min(map(sum, ranks))
    assert all(sum(own) - min(own) <= lightest for own in ranks if own)


def test_one_long_conversation_is_balanced_by_many_short_ones():
    assert assign_to_ranks([1, 1, 4, 1, 1], 2) == [[2], [0, 1, 3, 4]]


def test_microbatches_are_few_and_even():
    lengths = [60, 10, 30, 20, 10, 10]
    assert sorted(sum(lengths[i] for i in group) for group in pack(lengths, 128)) == [70, 70]
    assert len(pack([3, 3, 2, 2, 2], 6)) == 2  # which dealing alone would overfill


def test_a_conversation_costs_what_the_log_will_count():
    model = tiny_config().model
    assert conversation_flops(model, [9], [4]) == [
        model_flops(model_spec(model), TokenCounts(1, 9, 4, 81))
    ]


def test_thousands_of_ranks_are_balanced():
    costs = random.Random(0).choices(range(100, 2000), k=4096 * 8)
    loads = [sum(costs[i] for i in own) for own in assign_to_ranks(costs, 4096)]
    assert max(loads) < 1.01 * sum(loads) / len(loads)
    assert plan_step(costs, costs, 4096, rank=4095, dp=4096, pp=4)
