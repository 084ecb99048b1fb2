"""Large positions and token ids survive, and ids outside the vocabulary are refused."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.config import TokenizerConfig
from megatron_lite.data.pretrain.gpt_dataset import build_gpt_indices
from megatron_lite.errors import DataError, TrainingError
from tests.data.support import (
    data_config,
    train,
    write_documents,
)


def test_positions_past_two_to_the_32_do_not_wrap():
    index = build_gpt_indices(np.full(5, 2**30, np.int32), 2**20, 1, 1234)
    assert index.document_ends[-1] == 5 * 2**30
    assert sorted(index.shuffle_index) == list(range(5 * 2**10 - 1))


@pytest.mark.parametrize("bad", [1000, -1])
def test_an_id_outside_the_vocabulary_is_named(bad, tmp_path):
    prefix = write_documents(tmp_path / "data", [[[1] * 9], [[2, bad, 2] * 3]], "<i4")
    with pytest.raises(DataError, match=f"data.bin: sequence 1 holds token id {bad}, .* of 1000"):
        train(data_config(tmp_path, prefix), 1)


def test_ids_above_65535_survive(tmp_path):
    prefix = write_documents(tmp_path / "data", [[[69_999] * 17]], "<i4")
    config = replace(
        data_config(tmp_path, prefix), tokenizer=TokenizerConfig("NullTokenizer", vocab_size=70_000)
    )
    assert train(config, 1)[0] == [(69_999,) * 16] * 8


@given(st.lists(st.integers(0, 9), min_size=1).filter(any), st.integers(0, 2**32 - 1))
def test_the_shuffles_are_those_of_numpys_random_state(lengths, seed):
    index = build_gpt_indices(np.array(lengths * 4, np.int32), 2, 1, seed)
    random = np.random.RandomState(seed)
    for shuffled in (index.document_index, index.shuffle_index):
        assert shuffled.tolist() == random.permutation(len(shuffled)).tolist()


def test_other_threads_run_while_a_large_index_is_built():
    """Measured in the builder's CPU time, which a busy machine does not stretch."""
    lengths = np.arange(2**19, dtype=np.int32) % 7
    with ThreadPoolExecutor(1) as pool:
        clock = time.pthread_getcpuclockid(pool.submit(threading.get_ident).result())
        building = pool.submit(build_gpt_indices, lengths, 1024, 15_000, 1)
        times = [time.clock_gettime(clock)]
        while not building.done():
            time.sleep(0.001)
            times.append(time.clock_gettime(clock))
    assert np.diff(times).max() < (times[-1] - times[0]) / 3
    index = building.result()
    assert (index.document_ends == np.cumsum(lengths[index.document_index])).all()


@pytest.mark.parametrize("iterations", [10**15, 10**19])
def test_an_index_that_cannot_fit_is_blamed_on_the_length_of_the_run(iterations, tmp_path):
    prefix = write_documents(tmp_path / "data", [[[1] * 17]])
    config = data_config(tmp_path, prefix, training={"train_iters": iterations})
    with pytest.raises(TrainingError, match=r"out of memory: the index of .*data .*--train-iters"):
        train(config, 1)
