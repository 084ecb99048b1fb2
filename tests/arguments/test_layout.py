"""The parallel layout that the flags describe."""

import pytest

from tests.arguments.support import PRETRAIN, parsed, refusal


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


FP8 = "--fp8-format hybrid --seq-length 64 --max-position-embeddings 64"
ONE_KV_HEAD = "--kv-channels 16 --group-query-attention --num-query-groups 1"


@pytest.mark.parametrize(
    ("flags", "ranks", "message"),
    [
        ("--hidden-size 48 --kv-channels 32", 1, "--hidden-size to be a multiple of 32"),
        ("--ffn-hidden-size 112", 1, "use 96 or 128"),
        ("--ffn-hidden-size 96 --kv-channels 32 --tensor-model-parallel-size 2", 2, "64 or 128"),
        ("--tensor-model-parallel-size 2", 2, "one is 48 with heads of --kv-channels 8"),
        ("--kv-channels 8 --group-query-attention --num-query-groups 1", 1, "one is 112"),
        (f"{ONE_KV_HEAD} --freeze *.k.weight", 1, "one is 16"),
    ],
)
def test_mxfp8_needs_multiples_of_32_where_other_recipes_take_16(flags, ranks, message):
    parsed(PRETRAIN, FP8, flags, "--dry-run", ranks=ranks)
    assert message in refusal(PRETRAIN, FP8, flags, "--fp8-recipe mxfp8 --dry-run", ranks=ranks)


def test_mxfp8_takes_narrow_kv_heads_that_fill_a_block_together():
    config = parsed(PRETRAIN, FP8, ONE_KV_HEAD, "--fp8-recipe mxfp8").config
    assert config.kernels.fp8.size_multiple == 32
