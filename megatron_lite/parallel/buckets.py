"""Buckets: flat buffers of weights and gradients, each the unit of a data-parallel collective."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from megatron_lite.config import StorageDtype
from megatron_lite.kernels.functions import accumulation_dtype
from megatron_lite.kernels.gradients import attach_main_grad
from megatron_lite.parallel.group import Group
from megatron_lite.parallel.sharded_module import ParamShardSpec
from megatron_lite.parallel.sharded_tensor import ShardedTensor

ALIGNMENT = 64  # in elements; matrix kernels and NCCL are slower on misaligned addresses


@dataclass(frozen=True)
class BucketSlice:
    """The overlap of one parameter shard with a range of the flat buffer."""

    shard: ParamShardSpec
    in_bucket: slice
    start_in_shard: int


class ParamBucket:
    """Parameters laid end to end in `weights`, of which they become views. It has no gradients.

    `dp_shard` is this rank's equal slice among the data-parallel `replicas`: the part that it
    counts and saves. `main_params` holds the authoritative values of the range `optimizer_range`.
    """

    def __init__(self, shards: Sequence[ParamShardSpec], replicas: Group) -> None:
        self.shards, self.replicas = shards, replicas
        self._ranges: dict[nn.Parameter, slice] = {}
        length = 0
        for parameter in dict.fromkeys(shard.parameter for shard in shards):
            self._ranges[parameter] = slice(length, length + parameter.numel())
            length += _round_up(parameter.numel(), ALIGNMENT)
        each = _round_up(math.ceil(length / replicas.size), ALIGNMENT)
        self.dp_shard = slice(replicas.rank * each, (replicas.rank + 1) * each)
        self.optimizer_range = slice(0, each * replicas.size)
        shapes = {parameter: parameter.shape for parameter in self._ranges}
        for parameter in shapes:  # freed first, or the weights would be held twice for a moment
            parameter.data = parameter.new_empty(0)
        self.weights = self.main_params = shards[0].parameter.new_zeros(each * replicas.size)
        for parameter, within in self._ranges.items():
            parameter.data = self.weights[within].view(shapes[parameter])

    def start_of(self, shard: ParamShardSpec) -> int:
        """The index in the bucket of a shard's first element."""
        width = math.prod(shard.parameter.shape[1:])
        return self._ranges[shard.parameter].start + shard.rows.start * width

    def slices(self, unique: bool = False) -> Iterator[BucketSlice]:
        """Those of the optimizer's range. All ranks' `unique` ones cover the model once."""
        within = self.dp_shard if unique else self.optimizer_range
        for shard in self.shards:
            first, width = self.start_of(shard), math.prod(shard.parameter.shape[1:])
            start, stop = (
                max(first, within.start),
                min(first + len(shard.rows) * width, within.stop),
            )
            if start < stop and (shard.is_main_replica or not unique):
                yield BucketSlice(shard, slice(start, stop), start - first)

    def view(self, state: Tensor, part: BucketSlice) -> Tensor:
        """One slice of `state`, a buffer over the optimizer's range such as `main_params`."""
        origin = self.optimizer_range.start
        return state[part.in_bucket.start - origin : part.in_bucket.stop - origin]

    def sharded_tensors(
        self, state: Tensor, unique: bool, prefix: str = ""
    ) -> Iterator[ShardedTensor]:
        """Such a buffer as shards of the logical tensors, whose names get a prefix."""
        for part in self.slices(unique):
            shard = part.shard
            rows = shard.parameter.detach()[shard.rows.start : shard.rows.stop]
            whole = ShardedTensor(prefix + shard.spec.name, shard.spec.shape, shard.offset, rows)
            yield from whole.flat_range(part.start_in_shard, self.view(state, part))


class ParamAndGradBucket(ParamBucket):
    """Trained parameters: adds their gradients, and an fp32 master copy of 16-bit weights.

    Under the distributed optimizer (ZeRO-1) the optimizer's range is only this rank's `dp_shard`.
    """

    def __init__(
        self,
        shards: Sequence[ParamShardSpec],
        replicas: Group,
        zero1: bool,
        grads_dtype: StorageDtype = "fp32",
    ) -> None:
        super().__init__(shards, replicas)
        if zero1:
            self.optimizer_range = self.dp_shard
        main_dtype = accumulation_dtype(self.weights.dtype)
        self.has_master = main_dtype != self.weights.dtype
        self.main_params = self.weights[self.optimizer_range].to(main_dtype)  # else only a view
        grad_dtype = torch.bfloat16 if grads_dtype == "bf16" else main_dtype
        self.grads = torch.zeros_like(self.weights, dtype=grad_dtype)
        for parameter, within in self._ranges.items():
            attach_main_grad(parameter, self.grads[within].view_as(parameter))


def assign_buckets(
    blocks: Sequence[Sequence[ParamShardSpec]], size: int, embedding_group: Group
) -> list[list[ParamShardSpec]]:
    """Group whole blocks into buckets of about `size` elements, in the order of backward.

    An embedding that is tied across the pipeline's ends gets a bucket to itself, so that both ends
    cut it into the same data-parallel shards.
    """
    buckets: list[list[ParamShardSpec]] = []
    room = 0
    for shards in reversed(blocks):
        tied = [shard for shard in shards if shard.grad_reduce_group is embedding_group]
        if tied and embedding_group.size > 1:
            buckets.append(tied)
            shards, room = [shard for shard in shards if shard not in tied], 0
        if shards:
            if room <= 0:
                buckets.append([])
                room = size
            buckets[-1] += shards
            room -= sum(parameter.numel() for parameter in {shard.parameter for shard in shards})
    return buckets


def _round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple
