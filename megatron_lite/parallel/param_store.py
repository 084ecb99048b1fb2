"""The parameter store: owns this rank's weights, gradients and master copies.

It is also Megatron's DistributedDataParallel: it sums gradients over the replicas, and all-gathers
updated weights under the distributed optimizer (ZeRO-1). `FullSharding` adds what ZeRO-2 and ZeRO-3
do in every layer. The optimizer is an optional client.
A parameter that does not train, as none does under --skip-train, costs only its own bytes.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from megatron_lite.config import ParallelConfig, StorageDtype
from megatron_lite.kernels.fp8_cache import fp8_cache_of
from megatron_lite.kernels.wgrad_queue import WgradQueue
from megatron_lite.parallel.buckets import ParamAndGradBucket, ParamBucket, Sharding, assign_buckets
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.parallel.fsdp import FullSharding
from megatron_lite.parallel.group import AsyncHandle, Group
from megatron_lite.parallel.sharded_module import ParamShardSpec, Route, Segment, ShardedModule
from megatron_lite.parallel.sharded_tensor import ShardedTensor
from megatron_lite.spec.update_rules import UpdateRule, update_rule

_ALONE = Group("alone")


class ParamStore:
    """`blocks` are the embedding, the layers and the head, in the order of the forward pass."""

    def __init__(
        self,
        blocks: Sequence[ShardedModule],
        layout: ParallelConfig,
        parallel: ParallelContext,
        grads_dtype: StorageDtype = "fp32",
    ) -> None:
        self._layout, self._parallel = layout, parallel
        self.trained: list[ParamAndGradBucket] = []
        frozen: list[ParamBucket] = []
        for shards, sharding in _plan_buckets(blocks, layout, parallel):
            if shards[0].parameter.requires_grad:
                self.trained.append(ParamAndGradBucket(shards, sharding, grads_dtype))
            else:
                frozen.append(ParamBucket(shards, sharding))
        self.buckets: list[ParamBucket] = [*self.trained, *frozen]
        transient = [b for b in self.buckets if b.sharding.grads or b.sharding.weights]
        self._wgrads = blocks[0].build.kernels.wgrads if blocks else WgradQueue()
        self._full_sharding = (
            FullSharding(transient, self._wgrads, parallel.recorder) if transient else None
        )
        self._reduced_once = [bucket for bucket in self.trained if not bucket.sharding.grads]
        self._overlaps_grad_reduce = layout.overlap_grad_reduce and any(
            b.sharding.within.size * b.sharding.across.size > 1 for b in self._reduced_once
        )

        block_of = {shard: block for block in blocks for shard in block.shard_specs()}
        self._blocks_in = {b: {block_of[shard] for shard in b.shards} for b in self.trained}
        self._partial_grads = {
            group: [
                bucket.view(bucket.main_grads, part)
                for bucket in self.trained
                for part in bucket.slices()
                if part.shard.grad_reduce_group is group
            ]
            for group in (parallel.tp, parallel.etp, parallel.kv, parallel.embedding)
            if group.size > 1
        }
        self._microbatches = 0
        self._own_grads_are_zero = False
        self._backward_passes: Counter[ShardedModule] = Counter()
        self._grad_syncs: list[AsyncHandle] = []
        self._param_syncs: list[tuple[set[ShardedModule], AsyncHandle]] = []

    def sharded_weights(self, unique: bool = False) -> list[ShardedTensor]:
        """The weights to fill or save: master copies where they exist. Fill, then `publish`.

        With `unique`, only this rank's part of a cover in which each element appears once.
        """
        self.finish_param_sync()
        return [s for b in self.buckets for s in b.sharded_tensors(b.main_params, unique)]

    def publish(self, after_single_pass: bool = False) -> None:
        """Make the master weights the model's, on every replica.

        A single-pass update has already cast them, and cleared the gradients that it used.
        """
        self._own_grads_are_zero = after_single_pass
        with self._parallel.recorder.span("optimizer-copy-main-to-model-params"):
            for bucket in self.trained:
                if bucket.has_master and not after_single_pass:
                    bucket.model_params.copy_(bucket.main_params)
        self.start_param_sync()

    def begin_step(self, microbatches: int) -> None:
        self._microbatches, self._backward_passes = microbatches, Counter()
        for bucket in self.trained:
            bucket.zero_grads(self._own_grads_are_zero)
        self._own_grads_are_zero = False

    def pre_forward_hook(self, segment: Segment, route: Route, x: Tensor) -> Tensor:
        """Wait for the segment's weights, and hook the communication of backward onto its input.

        An input that needs no gradient gets no hook. It is that of the first trained block, whose
        bucket is the last anyway, and `finish_grad_sync` reduces it.
        """
        for members, all_gather in self._param_syncs:
            if not members.isdisjoint(segment):
                all_gather.wait()
        after_backward = []
        if self._full_sharding and (step := self._full_sharding.before_forward(segment, route)):
            after_backward.append(step)
        if self._overlaps_grad_reduce:
            after_backward.append(
                partial(self._wgrads.submit, partial(self._register_grad_ready, segment))
            )
        if after_backward and x.requires_grad:
            # Autograd runs later nodes first, so it reaches this view after all of the segment's
            # own nodes. A hook on `x` itself could run before theirs, where `x` is a leaf.
            x = x.view_as(x)
            for step in after_backward:
                x.register_hook(lambda _, step=step: step())
        return x

    def finish_grad_sync(self) -> None:
        """Finish summing gradients, so that each bucket's `main_grads` has the whole job's."""
        recorder = self._parallel.recorder
        with recorder.span("all-grads-sync"):
            if self._full_sharding:
                self._full_sharding.finish_grads()
            while len(self._grad_syncs) < len(self._reduced_once):
                self._start_next_grad_sync()
            _wait_for(self._grad_syncs)
            _wait_for([b.reduce_across() for b in self.trained if b.sharding.within.size > 1])
        for group, grads in self._partial_grads.items():
            kind = "embedding" if group is self._parallel.embedding else "layernorm"
            if grads:
                with recorder.span(f"{kind}-grads-all-reduce"):
                    _all_reduce_coalesced_(grads, group)

    def start_param_sync(self) -> None:
        """All-gather the shards that the replicas have updated. ZeRO-3 leaves it to each layer."""
        if not self._layout.use_distributed_optimizer:
            return
        with self._parallel.recorder.span("params-all-gather"):
            self.finish_param_sync()
            _wait_for([b.gather_across() for b in self.trained if b.sharding.optimizer_across])
            # In the order of the forward pass, which can then start when the first has arrived.
            for bucket in reversed(self.trained):
                if not bucket.sharding.weights:
                    self._param_syncs.append((self._blocks_in[bucket], bucket.gather_weights()))
            if not self._layout.overlap_param_gather:
                self.finish_param_sync()

    def finish_param_sync(self) -> None:
        """Wait for all all-gathers, and free the whole weights that ZeRO-3 still holds."""
        while self._param_syncs:
            self._param_syncs.pop(0)[1].wait()
        if self._full_sharding:
            self._full_sharding.release_weights()

    def _register_grad_ready(self, segment: Segment) -> None:
        # An embedding that MTP shares is not complete until the step's end.
        self._backward_passes.update(block for block in segment if not block.is_lookup)
        # Always in the buckets' own order, so that all ranks issue the same collectives.
        for bucket in self._reduced_once[len(self._grad_syncs) :]:
            if any(self._backward_passes[b] < self._microbatches for b in self._blocks_in[bucket]):
                return
            self._start_next_grad_sync()

    def _start_next_grad_sync(self) -> None:
        bucket = self._reduced_once[len(self._grad_syncs)]
        is_sharded = bucket.sharding.within.size > 1
        self._grad_syncs.append(bucket.reduce_within() if is_sharded else bucket.reduce_across())


def _plan_buckets(
    blocks: Sequence[ShardedModule], layout: ParallelConfig, parallel: ParallelContext
) -> list[tuple[list[ParamShardSpec], Sharding]]:
    """Each bucket's shards and sharding, in the order in which backward completes them.

    A bucket's parameters have the same sharding, dtype and update rule, which is None if frozen.
    Under ZeRO-2 their gradients are also computed together: all in backward, or all deferred.
    """
    # Megatron's default: large enough that NCCL's rings are bound by bandwidth, not latency.
    size = layout.ddp_bucket_size or max(40_000_000, 1_000_000 * parallel.dp_cp.size)
    kinds: dict[tuple[Sharding, UpdateRule | None, torch.dtype, bool], list[list[ParamShardSpec]]]
    kinds, place = defaultdict(lambda: [[] for _ in blocks]), {}
    for index, block in enumerate(blocks):
        for shard in block.shard_specs():
            sharding, parameter = _sharding_of(shard, layout, parallel), shard.parameter
            settings = block.build.config.optimizer
            rule = update_rule(shard.spec, settings) if parameter.requires_grad else None
            is_deferred = sharding.grads and shard.is_deferred
            kinds[sharding, rule, parameter.dtype, is_deferred][index].append(shard)
            place[shard] = index
    buckets = [
        (shards, sharding)
        for (sharding, *_), by_block in kinds.items()
        for shards in assign_buckets(
            by_block, 1 if sharding.grads or sharding.weights else size, parallel.embedding
        )
    ]
    return sorted(buckets, key=lambda bucket: (-place[bucket[0][-1]], bucket[1].name))


def _sharding_of(
    shard: ParamShardSpec, layout: ParallelConfig, parallel: ParallelContext
) -> Sharding:
    trains, is_expert = shard.parameter.requires_grad, shard.spec.is_expert
    within, across = parallel.instance_groups(is_expert)
    is_transient = shard.is_matrix and within.size > 1
    in_fp8_alone = layout.fp8_param_gather and is_transient and trains
    fp8_cache = fp8_cache_of(shard.parameter) if in_fp8_alone else None
    weights = (layout.shards_params and is_transient) or fp8_cache is not None
    if not (layout.use_distributed_optimizer and (trains or weights)):
        return Sharding(_ALONE, parallel.expert_dp if is_expert else parallel.dp_cp)
    return Sharding(
        within,
        across if across.size > 1 else _ALONE,
        optimizer_across=layout.shards_outer_optimizer and trains,
        grads=layout.shards_grads and is_transient and trains,
        weights=weights,
        fp32_accumulation=layout.ddp_reduce_scatter_with_fp32_accumulation,
        fp8_cache=fp8_cache,
    )


def _wait_for(handles: list[AsyncHandle]) -> None:
    while handles:
        handles.pop(0).wait()


def _all_reduce_coalesced_(tensors: Sequence[Tensor], group: Group) -> None:
    if len(tensors) == 1:
        group.all_reduce_(tensors[0])
    else:
        total = group.all_reduce_(torch.cat(list(tensors)))
        torch._foreach_copy_(list(tensors), total.split([len(tensor) for tensor in tensors]))
