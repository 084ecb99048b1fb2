"""Validation and test sets score each sample once, and the same ones every time."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_lite.config import Blend
from megatron_lite.data.blend import normalize_weights
from megatron_lite.data.pretrain.eval_dataset import capped_counts
from megatron_lite.errors import ConfigError, DataError
from tests.data.support import A, B, counting_dataset, data_config, rows_of, workload_of
from tests.support import golden


def scored(config, name="valid"):
    """The rows that all ranks score. Their rounds must match in number and in length."""
    ranks = [list(workload_of(config, rank).valid[name]()) for rank in range(config.layout.dp)]
    assert len({tuple(map(len, rounds)) for rounds in ranks}) == 1
    microbatches = (batch for rounds in ranks for batches in rounds for batch in batches)
    return sorted(rows_of(batch for batch in microbatches if batch.work.samples))


@settings(max_examples=50)
@given(st.integers(1, 37), st.integers(1, 5), st.integers(1, 3), st.integers(1, 20))
def test_each_sample_is_scored_once_in_equal_rounds(tmp_path_factory, samples, dp, micro, whole):
    tmp_path = tmp_path_factory.mktemp("set")
    valid = counting_dataset(tmp_path / "valid", 0, documents=1, length=16 * samples + 1)
    evaluation = {"steps": 0, "global_batch_size": whole, "micro_batch_size": micro}
    config = data_config(
        tmp_path,
        dp=dp,
        evaluation=evaluation,
        train_data_path=Blend((A,)),
        valid_data_path=Blend((valid,)),
    )
    assert scored(config) == [tuple(range(16 * i, 16 * i + 16)) for i in range(samples)]


@pytest.mark.parametrize(("dp", "iterations"), [(1, 6), (2, 600), (4, 6)])
def test_a_cap_takes_megatrons_first_rows_at_any_layout_and_run_length(dp, iterations, tmp_path):
    config = data_config(
        tmp_path,
        A,
        split=(70, 25, 5),
        dp=dp,
        training={"train_iters": iterations},
        evaluation={"steps": 3, "global_batch_size": 8, "micro_batch_size": 2},
    )
    expected = golden("gpt_samples")["cases"][0]["splits"]["valid"]["samples"][:24]
    assert scored(config) == sorted(tuple(sample[:-1]) for sample in expected)
    valid = workload_of(config).valid["valid"]
    assert [rows_of(batch) for batch in valid()] == [rows_of(batch) for batch in valid()]


def test_a_blend_does_not_wrap_round_a_source_that_runs_out(tmp_path):
    small = counting_dataset(tmp_path / "small", 0, documents=4)
    large = counting_dataset(tmp_path / "large", 100, documents=40)
    config = data_config(
        tmp_path,
        train_data_path=Blend((A,)),
        valid_data_path=Blend((small, large), (9, 1)),
        evaluation={"steps": 10},
    )
    rows = scored(config)
    assert len(set(rows)) == len(rows) == 10
    assert sum(row[0] < 100 for row in rows) == 2


@given(st.lists(st.tuples(st.floats(0.01, 1), st.integers(0, 30)), min_size=1), st.integers(1, 99))
def test_a_cap_is_filled_as_far_as_the_sources_go(sources, cap):
    weights, sizes = zip(*sources, strict=True)
    counts = capped_counts(normalize_weights(weights), sizes, cap)
    assert counts.sum() == min(cap, sum(sizes))
    assert all(0 <= count <= size for count, size in zip(counts, sizes, strict=True))


def test_named_datasets_are_sets_of_their_own(tmp_path):
    named = Blend((A, B), names=("books", "code"))
    config = data_config(
        tmp_path, train_data_path=Blend((A,)), valid_data_path=named, evaluation={"steps": 0}
    )
    assert [len(scored(config, name)) for name in ("books", "code")] == [229, 41]


def test_an_empty_set_is_an_error_only_if_it_is_to_be_scored(tmp_path):
    with pytest.raises(DataError, match="the test set is empty: --split gives it 0 tokens"):
        workload_of(data_config(tmp_path, A, split=(969, 30, 1), evaluation={"steps": 1}))
    assert not workload_of(data_config(tmp_path, A, split=(969, 30, 1))).test


def test_skip_train_needs_something_to_score(tmp_path):
    with pytest.raises(ConfigError, match="--skip-train leaves nothing to do"):
        workload_of(
            data_config(tmp_path, A, training={"skip_train": True}, evaluation={"steps": 1})
        )
