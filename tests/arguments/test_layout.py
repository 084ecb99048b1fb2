"""The parallel layout that the flags describe."""

import pytest

from tests.arguments.support import (
    PRETRAIN,
    parsed,
)


@pytest.mark.parametrize(
    ("flags", "stages"),
    [
        ("--num-virtual-stages-per-pipeline-rank 2", 2),
        ("--num-layers 12 --num-layers-per-virtual-pipeline-stage 2", 3),
        ("--num-layers 7 --num-layers-per-virtual-pipeline-stage 2", 2),
        ("--num-layers 5 --num-layers-per-virtual-pipeline-stage 1", 2),
        (
            "--num-layers 5 --num-layers-per-virtual-pipeline-stage 1 "
            "--account-for-loss-in-pipeline-split",
            3,
        ),
    ],
)
def test_virtual_stages(flags, stages):
    config = parsed(PRETRAIN, "--pipeline-model-parallel-size 2", flags, ranks=2).config
    assert config.layout.virtual_stages == stages


def test_tp_may_be_a_multiple_of_the_kv_groups_and_evaluation_batches_need_not_divide():
    flags = "--tensor-model-parallel-size 4 --group-query-attention --num-query-groups 2"
    sizes = "--eval-global-batch-size 7 --eval-micro-batch-size 3"
    config = parsed(PRETRAIN, flags, sizes, ranks=8).config
    assert (config.layout.dp, config.evaluation.global_batch_size) == (2, 7)
