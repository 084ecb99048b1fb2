"""The parameter store: owns this rank's weights, gradients and master copies.

It is also Megatron's DistributedDataParallel: it sums gradients over the replicas, and all-gathers
updated weights under the distributed optimizer (ZeRO-1). The optimizer is an optional client.
A parameter that does not train, as none does under --skip-train, costs only its own bytes.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_lite.config import ParallelConfig, StorageDtype
from megatron_lite.parallel.buckets import ParamAndGradBucket, ParamBucket, assign_buckets
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.parallel.group import AsyncHandle, Group
from megatron_lite.parallel.sharded_module import ParamShardSpec, ShardedModule
from megatron_lite.parallel.sharded_tensor import ShardedTensor
from megatron_lite.spec.update_rules import UpdateRule, update_rule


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
        for shards, replicas in _plan_buckets(blocks, layout, parallel):
            if shards[0].parameter.requires_grad:
                zero1 = layout.use_distributed_optimizer
                self.trained.append(ParamAndGradBucket(shards, replicas, zero1, grads_dtype))
            else:
                frozen.append(ParamBucket(shards, replicas))
        self.buckets: list[ParamBucket] = [*self.trained, *frozen]
        self._overlaps_grad_reduce = layout.overlap_grad_reduce and any(
            bucket.replicas.size > 1 for bucket in self.trained
        )

        block_of = {shard: block for block in blocks for shard in block.shard_specs()}
        self._blocks_in = [{block_of[shard] for shard in bucket.shards} for bucket in self.trained]
        self._partial_grads = {
            group: [
                bucket.grads[part.in_bucket]
                for bucket in self.trained
                for part in bucket.slices()
                if part.shard.grad_reduce_group is group
            ]
            for group in (parallel.tp, parallel.kv, parallel.embedding)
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
                    bucket.weights[bucket.optimizer_range].copy_(bucket.main_params)
        self.start_param_sync()

    def begin_step(self, microbatches: int) -> None:
        self._microbatches, self._backward_passes = microbatches, Counter()
        for bucket in self.trained:
            if self._own_grads_are_zero:  # which leaves, under ZeRO-1, the other replicas' shards
                bucket.grads[: bucket.optimizer_range.start].zero_()
                bucket.grads[bucket.optimizer_range.stop :].zero_()
            else:
                bucket.grads.zero_()
        self._own_grads_are_zero = False

    def pre_forward_hook(self, blocks: Sequence[ShardedModule], x: Tensor) -> Tensor:
        """Wait for the blocks' parameter all-gather, and hook gradient reduction onto their input.

        An input that needs no gradient gets no hook. It is that of the first trained block, whose
        bucket is the last anyway, and `finish_grad_sync` reduces it.
        """
        for members, all_gather in self._param_syncs:
            if not members.isdisjoint(blocks):
                all_gather.wait()
        if self._overlaps_grad_reduce and x.requires_grad:
            # Autograd runs later nodes first, so it reaches this view after all of the blocks'
            # own nodes. A hook on `x` itself could run before theirs, where `x` is a leaf.
            x = x.view_as(x)
            x.register_hook(lambda _: self._register_grad_ready(blocks))
        return x

    def finish_grad_sync(self) -> None:
        """Finish summing gradients, so that each bucket's optimizer range has the whole job's."""
        recorder = self._parallel.recorder
        with recorder.span("all-grads-sync"):
            while len(self._grad_syncs) < len(self.trained):
                self._start_next_grad_sync()
            while self._grad_syncs:
                self._grad_syncs.pop(0).wait()
        for group, grads in self._partial_grads.items():
            kind = "embedding" if group is self._parallel.embedding else "layernorm"
            if grads:
                with recorder.span(f"{kind}-grads-all-reduce"):
                    _all_reduce_coalesced_(grads, group)

    def start_param_sync(self) -> None:
        """Under ZeRO-1, all-gather the shards that the replicas have updated."""
        if not self._layout.use_distributed_optimizer:
            return
        with self._parallel.recorder.span("params-all-gather"):
            # In the order of the forward pass, which can then start when the first has arrived.
            for bucket, blocks in zip(self.trained[::-1], self._blocks_in[::-1], strict=True):
                handle = bucket.replicas.all_gather_async(
                    bucket.weights, bucket.weights[bucket.dp_shard]
                )
                self._param_syncs.append((blocks, handle))
            if not self._layout.overlap_param_gather:
                self.finish_param_sync()

    def finish_param_sync(self) -> None:
        while self._param_syncs:
            self._param_syncs.pop(0)[1].wait()

    def _register_grad_ready(self, blocks: Sequence[ShardedModule]) -> None:
        self._backward_passes.update(blocks)
        # Always in the buckets' own order, so that all ranks issue the same collectives.
        for members in self._blocks_in[len(self._grad_syncs) :]:
            if any(self._backward_passes[block] < self._microbatches for block in members):
                return
            self._start_next_grad_sync()

    def _start_next_grad_sync(self) -> None:
        bucket = self.trained[len(self._grad_syncs)]
        if self._layout.use_distributed_optimizer:
            handle = bucket.replicas.reduce_scatter_async(
                bucket.grads[bucket.dp_shard], bucket.grads
            )
        else:
            handle = bucket.replicas.all_reduce_async(bucket.grads)
        self._grad_syncs.append(handle)


def _plan_buckets(
    blocks: Sequence[ShardedModule], layout: ParallelConfig, parallel: ParallelContext
) -> list[tuple[list[ParamShardSpec], Group]]:
    """Each bucket's shards and replicas, in the order in which backward completes them.

    A bucket's parameters have the same replicas, dtype and update rule, which is None if frozen.
    """
    # Megatron's default: large enough that NCCL's rings are bound by bandwidth, not latency.
    size = layout.ddp_bucket_size or max(40_000_000, 1_000_000 * parallel.dp_cp.size)
    kinds: dict[tuple[Group, UpdateRule | None, torch.dtype], list[list[ParamShardSpec]]]
    kinds, place = defaultdict(lambda: [[] for _ in blocks]), {}
    for index, block in enumerate(blocks):
        for shard in block.shard_specs():
            replicas = parallel.expert_dp if shard.spec.is_expert else parallel.dp_cp
            trains, settings = shard.parameter.requires_grad, block.build.config.optimizer
            rule = update_rule(shard.spec, settings) if trains else None
            kinds[replicas, rule, shard.parameter.dtype][index].append(shard)
            place[shard] = index
    buckets = [
        (shards, replicas)
        for (replicas, _, _), by_block in kinds.items()
        for shards in assign_buckets(by_block, size, parallel.embedding)
    ]
    return sorted(buckets, key=lambda bucket: (-place[bucket[0][-1]], bucket[1].name))


def _all_reduce_coalesced_(tensors: Sequence[Tensor], group: Group) -> None:
    if len(tensors) == 1:
        group.all_reduce_(tensors[0])
    else:
        total = group.all_reduce_(torch.cat(list(tensors)))
        torch._foreach_copy_(list(tensors), total.split([len(tensor) for tensor in tensors]))
