"""Large positions and token ids survive, and ids outside the vocabulary are refused."""

from dataclasses import replace

import numpy as np
import pytest

from megatron_lite.config import TokenizerConfig
from megatron_lite.data.pretrain.gpt_dataset import build_gpt_indices
from megatron_lite.errors import DataError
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
