from dataclasses import replace
from itertools import accumulate, combinations_with_replacement, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.errors import ConfigError
from megatron_lite.spec.flops import model_flops
from megatron_lite.spec.model import model_spec
from megatron_lite.spec.stage_balance import balanced_split, weighted_split
from megatron_lite.spec.stages import (
    balancing_gain,
    layers_of_rank,
    layers_per_stage,
    rank_flops,
)
from megatron_lite.state import TokenCounts
from tests.support import GPT, LATENT, LLAMA, SPARSE, tiny_config

FIRST, LAST = "decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"
BOTH_ENDS = {
    "account_for_embedding_in_pipeline_split": True,
    "account_for_loss_in_pipeline_split": True,
}


def config_of(layers, vocabulary=257, **layout):
    return tiny_config(replace(GPT, num_layers=layers), vocabulary, **layout)


@pytest.mark.parametrize(
    ("layers", "layout", "expected"),
    [
        (8, {"pp": 4}, [2, 2, 2, 2]),
        (8, {"pp": 2, "virtual_stages": 2}, [2, 2, 2, 2]),
        (7, {"pp": 3}, [3, 3, 1]),
        (10, {"pp": 4, **BOTH_ENDS}, [2, 3, 3, 2]),
        (6, {"pp": 4, "virtual_stages": 2, **BOTH_ENDS}, [0, 1, 1, 1, 1, 1, 1, 0]),
        (12, {"pp": 4, FIRST: 1, LAST: 3}, [1, 4, 4, 3]),
        (7, {"pp": 3, LAST: 1}, [3, 3, 1]),
        (6, {"pp": 2, "virtual_stages": 2, FIRST: 4}, [2, 1, 2, 1]),
    ],
)
def test_splits(layers, layout, expected):
    assert layers_per_stage(config_of(layers, **layout)) == expected


def test_balancing_counts_the_output_layer():
    # One layer has 8,704 multiply-adds a token here, and 1,152 rows of 32 cost 4.2 times as many.
    assert layers_per_stage(config_of(8, 1100, pp=2, balance_pipeline_stages=True)) == [6, 2]


@pytest.mark.parametrize(
    ("layers", "layout", "message"),
    [
        (2, {"pp": 4}, "--pipeline-model-parallel-size of 2 or less"),
        (8, {"pp": 2, FIRST: 3, LAST: 3}, "exactly 8 layers"),
        (8, {"pp": 4, FIRST: 4, LAST: 3}, "at most 6 layers"),
    ],
)
def test_impossible_splits_are_refused_with_the_fix(layers, layout, message):
    with pytest.raises(ConfigError, match=message):
        layers_per_stage(config_of(layers, **layout))


@given(st.integers(1, 130), st.integers(2, 16), st.integers(1, 4), st.floats(0, 40))
def test_no_split_has_a_less_busy_busiest_rank(layers, pp, chunks, output_cost):
    counts = balanced_split(layers, pp, chunks, output_cost)
    assert len(counts) == pp * chunks and sum(counts) == layers and min(counts) >= 0
    loads = [sum(counts[rank::pp]) for rank in range(pp)]
    best = min(max(n + output_cost, -(-(layers - n) // (pp - 1))) for n in range(layers + 1))
    assert max(*loads[:-1], loads[-1] + output_cost) == pytest.approx(best)


def busiest(counts, costs, pp, output_cost):
    stages = [sum(costs[a:b]) for a, b in pairwise(accumulate(counts, initial=0))]
    return max(sum(stages[rank::pp]) + output_cost * (rank == pp - 1) for rank in range(pp))


COSTS = st.lists(st.sampled_from([10, 30, 47]), min_size=1, max_size=12).map(tuple)


@given(COSTS, st.integers(2, 4), st.integers(0, 200))
def test_unequal_layers_get_the_best_split_of_all(costs, pp, output_cost):
    cuts = combinations_with_replacement(range(len(costs) + 1), pp - 1)
    splits = [tuple(b - a for a, b in pairwise((0, *cut, len(costs)))) for cut in cuts]
    loads = {split: busiest(split, costs, pp, output_cost) for split in splits}
    assert loads[weighted_split(costs, pp, 1, output_cost)] == min(loads.values())


@given(COSTS, st.integers(1, 6), st.integers(2, 8), st.integers(2, 4), st.integers(0, 200))
def test_interleaved_ranks_are_within_two_layers_of_the_mean(runs, length, pp, chunks, output_cost):
    costs = tuple(cost for cost in runs for _ in range(length))
    counts = weighted_split(costs, pp, chunks, output_cost)
    assert len(counts) == pp * chunks and sum(counts) == len(costs) and min(counts) >= 0
    mean = (sum(costs) + output_cost) / pp
    assert busiest(counts, costs, pp, output_cost) <= max(output_cost, mean + 2 * max(costs))


@given(st.integers(1, 130), st.integers(2, 16), st.integers(1, 4), st.integers(0, 10**4))
def test_equal_layers_are_split_by_their_number(layers, pp, chunks, output_cost):
    by_number = balanced_split(layers, pp, chunks, output_cost / 300)
    assert list(weighted_split((300,) * layers, pp, chunks, output_cost)) == by_number


def test_balancing_weighs_sparse_and_frozen_layers():
    # A sparse layer has five times the FLOPs of a dense one here, and a frozen one a third.
    model = replace(
        SPARSE, num_layers=8, moe_layer_freq=(0,) * 4 + (1,) * 4, moe_ffn_hidden_size=240
    )
    assert layers_per_stage(tiny_config(model, pp=2, balance_pipeline_stages=True)) == [6, 2]
    config = config_of(12, 100, pp=2, balance_pipeline_stages=True)
    frozen = replace(config.training, freeze=("embedding.*", "layers.[0-7].*"))
    assert layers_per_stage(config) == [6, 6]
    assert layers_per_stage(replace(config, training=frozen)) == [9, 3]


def balanced(model, pp=2, seq_length=16, **changes):
    config = tiny_config(replace(model, **changes), 100, pp=pp, balance_pipeline_stages=True)
    return layers_per_stage(
        replace(config, training=replace(config.training, seq_length=seq_length))
    )


def test_balancing_weighs_mtp_and_may_leave_its_stage_no_layer():
    # A layer has 9,728 multiply-adds a token here, the output layer 4,096, and a depth 15,968.
    assert balanced(LLAMA, num_layers=8) == [4, 4]
    assert balanced(LLAMA, num_layers=8, mtp_num_layers=1) == [5, 3]
    assert balanced(LLAMA, pp=3, num_layers=2, mtp_num_layers=1) == [1, 1, 0]


def test_balancing_weighs_windowed_and_latent_layers():
    # At 2,048 tokens a full layer has eight times the FLOPs of one with a window of 4.
    windows = {"window_size": 3, "window_attn_skip_freq": (1,) * 4 + (0,) * 4}
    assert balanced(LLAMA, seq_length=2048, num_layers=8) == [4, 4]
    assert balanced(LLAMA, seq_length=2048, num_layers=8, **windows) == [6, 2]
    # The output layer is worth about two of the narrow latent layers, and a tenth of a wide one.
    narrow = {"num_layers": 8, "ffn_hidden_size": 1, "kv_lora_rank": 1, "q_lora_rank": 1}
    assert balanced(LATENT, **narrow) == [5, 3]
    assert balanced(LATENT, **narrow | {"kv_lora_rank": 500}) == [4, 4]


def test_balancing_gains_only_where_it_changes_the_split():
    assert balancing_gain(config_of(8, 1100, pp=2)) == pytest.approx(2 / 8.2, abs=0.01)
    assert balancing_gain(config_of(8, 1100, pp=2, **{LAST: 2})) == 0
    assert balancing_gain(config_of(8, 100, pp=2)) == balancing_gain(config_of(7, pp=3)) == 0


@given(st.integers(1, 4), st.integers(2, 4), st.integers(1, 3), st.integers(0, 20))
def test_ranks_share_out_each_layer_and_each_flop_once(tp, pp, chunks, spare):
    config = config_of(pp * chunks + spare, tp=tp, pp=pp, virtual_stages=chunks)
    held = [n for rank in range(pp) for chunk in layers_of_rank(config, rank) for n in chunk]
    assert sorted(held) == list(range(config.model.num_layers))
    work = TokenCounts(3, 40, 11, 600)
    own = [rank_flops(config, rank, work) for rank in range(pp)]
    assert tp * sum(own) == pytest.approx(model_flops(model_spec(config.model), work))
