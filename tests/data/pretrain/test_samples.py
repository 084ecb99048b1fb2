"""Pad tokens and position resets in pretraining samples."""

import numpy as np
import pytest

from megatron_lite.data.batch import NO_TARGET
from megatron_lite.data.pretrain.samples import Masking
from tests.data.support import (
    B,
    data_config,
    workload_of,
)
from tests.support import GPT, LLAMA


@pytest.mark.parametrize(("model", "restarts"), [(GPT, True), (LLAMA, False)])
def test_positions_restart_only_where_they_are_learned(model, restarts, tmp_path):
    config = data_config(tmp_path, B, model=model, reset_position_ids=True)
    batch = next(workload_of(config).batches(0, None))
    positions = np.concatenate([microbatch.positions for microbatch in batch.microbatches])
    assert (positions.tolist() != list(range(16)) * 8) == restarts


def test_a_pad_token_is_no_target_and_becomes_zero():
    sample = Masking(eod=9, pad=5).sample(np.array([5, 1, 5, 9, 5]))
    assert sample.tokens.tolist() == [0, 1, 0, 9]
    assert sample.labels.tolist() == [1, NO_TARGET, 9, NO_TARGET]
