"""Buckets: flat buffers of weights and gradients, each the unit of a data-parallel collective."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from megatron_lite.config import StorageDtype
from megatron_lite.kernels.fp8_cache import Fp8WeightCache
from megatron_lite.kernels.functions import accumulation_dtype
from megatron_lite.kernels.gradients import attach_main_grad
from megatron_lite.parallel.group import AsyncHandle, Group
from megatron_lite.parallel.sharded_module import ParamShardSpec
from megatron_lite.parallel.sharded_tensor import ShardedTensor

ALIGNMENT = 64  # in elements; matrix kernels and NCCL are slower on misaligned addresses


@dataclass(frozen=True)
class Sharding:
    """How a bucket's data-parallel replicas, `within` x `across` ranks, divide its state.

    The ranks `within` one optimizer instance each update a shard, and those `across` the instances
    have the same shard. Plain data parallelism has instances of one rank, and ZeRO usually one.
    """

    within: Group
    across: Group
    optimizer_across: bool = False  # the instances divide the update of their shard as well
    grads: bool = False  # only the shard of the gradients stays in memory, as in ZeRO-2
    weights: bool = False  # the same for the weights, as in ZeRO-3
    fp8_cache: Fp8WeightCache | None = None  # copies that mostly spare gathering those weights
    fp32_accumulation: bool = False  # of a bf16 reduce-scatter

    @property
    def name(self) -> str:
        """That of the first group over which gradients are summed."""
        return (self.within if self.within.size > 1 else self.across).name

    @property
    def holders(self) -> list[int]:
        """For each `dp_shard` of a bucket in turn, its holder's index among all the replicas."""
        size = self.within.size
        return [copy * size + rank for rank in range(size) for copy in range(self.across.size)]


@dataclass(frozen=True)
class BucketSlice:
    """The overlap of one parameter shard with a range of the flat buffer."""

    shard: ParamShardSpec
    in_bucket: slice
    start_in_shard: int


class ParamBucket:
    """Parameters laid end to end in `weights`, of which they become views. It has no gradients.

    `instance_shard` is this rank's equal slice within its optimizer instance. Inside it, `dp_shard`
    is its slice among all replicas: the part that it counts and saves. `model_params` are the
    weights of the range `optimizer_range`, and `main_params` their authoritative values.

    Under ZeRO-3 `weights` has no memory between uses. Its storage is resized, so that all views of
    it, those that autograd has saved too, are valid again once it is gathered.
    """

    def __init__(self, shards: Sequence[ParamShardSpec], sharding: Sharding) -> None:
        self.shards, self.sharding = shards, sharding
        self._ranges: dict[nn.Parameter, slice] = {}
        length = 0
        for parameter in dict.fromkeys(shard.parameter for shard in shards):
            self._ranges[parameter] = slice(length, length + parameter.numel())
            length += _round_up(parameter.numel(), ALIGNMENT)
        within, across = sharding.within, sharding.across
        each = _round_up(math.ceil(length / (within.size * across.size)), ALIGNMENT)
        self.instance_shard = _nth_slice(within.rank, each * across.size)
        self.dp_shard = _nth_slice(within.rank * across.size + across.rank, each)
        self.optimizer_range = self.dp_shard if sharding.optimizer_across else self.instance_shard

        shapes = {parameter: parameter.shape for parameter in self._ranges}
        for parameter in shapes:  # freed first, or the weights would be held twice for a moment
            parameter.data = parameter.new_empty(0)
        self.weights = shards[0].parameter.new_empty(each * within.size * across.size)
        for parameter, span in self._ranges.items():
            parameter.data = self.weights[span].view(shapes[parameter])
        self.weights_shard = self._zeroed_shard(self.weights, sharding.weights)
        self.main_params = self.model_params = self._optimizer_part(self.weights_shard)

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
            whole = ShardedTensor(
                prefix + shard.spec.name, shard.spec.shape, shard.offset, shard.parameter
            )
            yield from whole.flat_range(part.start_in_shard, self.view(state, part))

    def gather_weights(self) -> AsyncHandle:
        """Start to all-gather `weights` from the shards within the instance."""
        if not self.sharding.weights:
            return self.sharding.within.all_gather_async(self.weights, self.weights_shard)
        _allocate(self.weights)
        return self.sharding.within.unshard_async(self.weights, self.weights_shard)

    def free_weights(self) -> None:
        _free(self.weights)

    def _zeroed_shard(self, whole: Tensor, is_transient: bool) -> Tensor:
        """The instance shard of a buffer: a view, or a tensor of its own if the buffer is freed."""
        if not is_transient:
            return whole.zero_()[self.instance_shard]
        _free(whole)
        return whole.new_zeros(len(whole) // self.sharding.within.size)

    def _optimizer_part(self, shard: Tensor) -> Tensor:
        return self.sharding.across.local_chunk(shard) if self.sharding.optimizer_across else shard


class ParamAndGradBucket(ParamBucket):
    """Trained parameters: adds their gradients, and an fp32 master copy of 16-bit weights.

    Layers add to `grads`, and the optimizer reads `main_grads`, which covers its range. Under
    ZeRO-2 `grads` has memory only while one backward pass fills it.
    """

    def __init__(
        self,
        shards: Sequence[ParamShardSpec],
        sharding: Sharding,
        grads_dtype: StorageDtype = "fp32",
    ) -> None:
        super().__init__(shards, sharding)
        main_dtype = accumulation_dtype(self.weights.dtype)
        self.has_master = main_dtype != self.weights.dtype
        self.main_params = self.model_params.to(main_dtype)  # else the same tensor
        grad_dtype = torch.bfloat16 if grads_dtype == "bf16" else main_dtype
        self.grads = self.weights_shard.new_empty(len(self.weights), dtype=grad_dtype)
        for parameter, span in self._ranges.items():
            attach_main_grad(parameter, self.grads[span].view(parameter.shape))
        self._grads_shard = self._zeroed_shard(self.grads, sharding.grads)
        self.main_grads = self._optimizer_part(self._grads_shard)

    def zero_grads(self, main_grads_are_zero: bool) -> None:
        held, start = self.grads, self.optimizer_range.start
        if self.sharding.grads:
            held, start = self._grads_shard, start - self.instance_shard.start
        if main_grads_are_zero:  # which leaves the other replicas' shards
            held[:start].zero_()
            held[start + len(self.main_grads) :].zero_()
        else:
            held.zero_()

    def allocate_grads(self) -> None:
        _allocate(self.grads).zero_()

    def free_grads(self) -> None:
        _free(self.grads)

    def reduce_within(self) -> AsyncHandle:
        """Start to sum `grads` over the instance. Under ZeRO-2 the sum is added to the shard."""
        group = self.sharding.within
        reduce = (
            group.add_reduce_scatter_async if self.sharding.grads else group.reduce_scatter_async
        )
        return reduce(self._grads_shard, self.grads, self.sharding.fp32_accumulation)

    def reduce_across(self) -> AsyncHandle:
        """Start to sum the instances' shards into `main_grads`."""
        group, wide = self.sharding.across, self.sharding.fp32_accumulation
        if self.sharding.optimizer_across:
            return group.reduce_scatter_async(self.main_grads, self._grads_shard, wide)
        return group.all_reduce_async(self._grads_shard)

    def gather_across(self) -> AsyncHandle:
        """Start to all-gather the instance shard, where the instances each update a part of it."""
        return self.sharding.across.all_gather_async(self.weights_shard, self.model_params)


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


def _nth_slice(index: int, length: int) -> slice:
    return slice(index * length, (index + 1) * length)


def _allocate(buffer: Tensor) -> Tensor:
    buffer.untyped_storage().resize_(buffer.nbytes)
    return buffer


def _free(buffer: Tensor) -> None:
    buffer.untyped_storage().resize_(0)
