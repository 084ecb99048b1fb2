"""Evaluation rounds of sets whose length is known."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.config import EvalConfig
from megatron_lite.data.sft.batches import BatchPacker, scored_counts
from megatron_lite.data.sft.dataset import load_sft_dataset
from megatron_lite.state import TokenCounts
from tests.data.sft.chats import conversations, encoder_for, write_rows
from tests.support import tiny_config


@pytest.fixture(scope="module")
def dataset(tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("batches")
    path = write_rows(folder / "chats.jsonl", conversations(30))
    return load_sft_dataset(str(path), encoder_for(tokenizer, limit=128), "tiny", str(folder))


@given(
    size=st.integers(1, 30),
    dp=st.integers(1, 5),
    pp=st.integers(1, 3),
    micro=st.integers(1, 3),
    whole=st.integers(1, 20),
)
def test_all_ranks_run_the_same_rounds_and_each_conversation_once(
    dataset, size, dp, pp, micro, whole
):
    config = tiny_config(dp=dp, pp=pp)
    config = replace(
        config,
        training=replace(config.training, seq_length=128),
        evaluation=EvalConfig(steps=0, global_batch_size=whole, micro_batch_size=micro),
    )
    files = [dataset.slice_fraction(0, size / 30)]
    ranks = [list(BatchPacker(config, rank, dp).evaluation(files)) for rank in range(dp)]

    assert len({tuple(map(len, rounds)) for rounds in ranks}) == 1
    microbatches = [batch for rounds in ranks for batches in rounds for batch in batches]
    assert all(batch.work == TokenCounts() for batch in microbatches if not batch.work.samples)
    lengths = [length for batch in microbatches if batch.work.samples for length in batch.segments]
    assert sorted(lengths) == sorted(len(dataset[i].tokens) for i in range(size))


@given(st.lists(st.integers(0, 50), min_size=1, max_size=5), st.integers(1, 100))
def test_a_cap_is_shared_among_a_sets_files(sizes, cap):
    counts = scored_counts(sizes, cap)
    assert sum(counts) == min(cap, sum(sizes))
    assert all(count <= size for count, size in zip(counts, sizes, strict=True))
