from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.errors import ConfigError
from megatron_lite.spec.flops import model_flops
from megatron_lite.spec.model import model_spec
from megatron_lite.spec.stages import (
    balanced_split,
    layers_of_rank,
    layers_per_stage,
    rank_flops,
)
from megatron_lite.state import TokenCounts
from tests.support import GPT, tiny_config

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


@given(st.integers(1, 4), st.integers(2, 4), st.integers(1, 3), st.integers(0, 20))
def test_ranks_share_out_each_layer_and_each_flop_once(tp, pp, chunks, spare):
    config = config_of(pp * chunks + spare, tp=tp, pp=pp, virtual_stages=chunks)
    held = [n for rank in range(pp) for chunk in layers_of_rank(config, rank) for n in chunk]
    assert sorted(held) == list(range(config.model.num_layers))
    work = TokenCounts(3, 40, 11, 600)
    own = [rank_flops(config, rank, work) for rank in range(pp)]
    assert tp * sum(own) == pytest.approx(model_flops(model_spec(config.model), work))
