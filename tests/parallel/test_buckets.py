"""Buckets on their own: how parameters are laid out, sharded and grouped."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from megatron_lite.kernels.gradients import main_grad
from megatron_lite.parallel.buckets import (
    ALIGNMENT,
    ParamAndGradBucket,
    ParamBucket,
    Sharding,
    assign_buckets,
)
from megatron_lite.parallel.group import Group
from megatron_lite.parallel.sharded_module import ParamShardSpec
from megatron_lite.spec.tensors import ParamSpec

SHAPES = st.lists(st.lists(st.integers(1, 40), min_size=1, max_size=2), min_size=1, max_size=5)
ALONE = Group("alone")


def shard_of(name, shape, dtype=torch.float32, padding=0, group=None):
    parameter = nn.Parameter(torch.empty(shape[0] + padding, *shape[1:], dtype=dtype))
    spec = ParamSpec(str(name), tuple(shape), "matrix", trains=True)
    return ParamShardSpec(parameter, range(shape[0]), spec, (0,) * len(shape), True, group)


def window(shard):
    return tuple(slice(at, at + n) for at, n in zip(shard.offset, shard.tensor.shape, strict=True))


def sharding_of(rank, within, across, **options):
    index, instance = rank % within, rank // within
    groups = Group("within", (0,) * within, index), Group("across", (0,) * across, instance)
    return Sharding(*groups, **options)


@settings(max_examples=60)
@given(SHAPES, st.integers(1, 4), st.integers(1, 3), st.booleans(), st.integers(0, 2))
def test_replicas_save_each_element_once_and_never_the_padding(
    shapes, within, across, optimizer_across, padding
):
    dp = within * across
    values = [torch.rand(shape) + 1 for shape in shapes]
    saved = [torch.zeros(shape) for shape in shapes]
    for rank in range(dp):
        shards = [shard_of(n, shape, padding=padding) for n, shape in enumerate(shapes)]
        sharding = sharding_of(rank, within, across, optimizer_across=optimizer_across)
        bucket = ParamAndGradBucket(shards, sharding)
        assert len(bucket.weights) % (dp * ALIGNMENT) == 0
        for shard, value in zip(shards, values, strict=True):
            assert shard.parameter.storage_offset() % ALIGNMENT == 0
            shard.parameter.data.fill_(torch.nan)[: len(value)] = value
        for part in bucket.sharded_tensors(bucket.main_params, unique=True):
            saved[int(part.name)][window(part)] += part.tensor
    assert all(map(torch.equal, saved, values))


def test_autograds_gradients_accumulate_in_the_fp32_buffer():
    shard = shard_of("gain", [3], torch.bfloat16)
    bucket = ParamAndGradBucket([shard], Sharding(ALONE, ALONE))
    for factor in (256.0, 1.0):  # 257 is no bf16 number
        (shard.parameter * factor).sum().backward()
    assert shard.parameter.grad is None
    assert main_grad(shard.parameter).tolist() == bucket.grads[:3].tolist() == [257.0] * 3


def test_only_trained_16_bit_weights_have_a_master_copy_and_zero1_shards_it():
    def master_bytes(kind, dtype, zero1=False):
        sharding = sharding_of(1, 2, 1) if zero1 else sharding_of(1, 1, 2)
        bucket = kind([shard_of("w", [8, 64], dtype)], sharding)
        is_view = bucket.main_params.untyped_storage() is bucket.weights.untyped_storage()
        return 0 if is_view else bucket.main_params.nbytes

    assert master_bytes(ParamAndGradBucket, torch.bfloat16, False) == 4 * 512
    assert master_bytes(ParamAndGradBucket, torch.bfloat16, True) == 4 * 256
    assert master_bytes(ParamAndGradBucket, torch.float32, True) == 0
    assert master_bytes(ParamBucket, torch.bfloat16) == 0


@given(st.lists(st.lists(st.integers(1, 50), max_size=3), max_size=6), st.integers(1, 120))
def test_buckets_hold_whole_blocks_in_the_order_of_backward(sizes, limit):
    blocks = [[shard_of(n, [size]) for size in block] for n, block in enumerate(sizes)]
    buckets = assign_buckets(blocks, limit, ALONE)
    assert [s for bucket in buckets for s in bucket] == [s for b in blocks[::-1] for s in b]
    names = [{shard.spec.name for shard in bucket} for bucket in buckets]
    assert sum(map(len, names)) == sum(map(bool, blocks))
    for bucket in buckets:
        before_last_block = [s for s in bucket if s.spec.name != bucket[-1].spec.name]
        assert sum(len(s.rows) for s in before_last_block) < limit
        assert sum(len(s.rows) for s in bucket) >= limit or bucket is buckets[-1]


def test_an_embedding_tied_across_stages_has_a_bucket_to_itself():
    ends = Group("embedding", (0, 1))
    layer, norm, tied = shard_of(0, [4]), shard_of(1, [4]), shard_of(2, [4, 4], group=ends)
    assert assign_buckets([[layer], [norm, tied]], 1000, ends) == [[tied], [norm, layer]]
