"""Keeping replicas in step: summing their gradients, and sharing out updated weights."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_lite.config import ParallelConfig
from megatron_lite.parallel.buckets import Bucket, fill_buckets
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.parallel.group import AsyncHandle, Group
from megatron_lite.parallel.sharded_module import ShardedModule


class DataParallel:
    def __init__(
        self, blocks: Sequence[ShardedModule], layout: ParallelConfig, parallel: ParallelContext
    ) -> None:
        self._layout, self._parallel, self._replicas = layout, parallel, parallel.dp_cp
        # Megatron's default: large enough that NCCL's rings are bound by bandwidth, not latency.
        size = layout.ddp_bucket_size or max(40_000_000, 1_000_000 * self._replicas.size)
        self.buckets = [
            Bucket(parts, self._replicas, layout.use_distributed_optimizer)
            for parts in fill_buckets(blocks, size, parallel.embedding)
        ]
        block_of = {part: block for block in blocks for part in block.shard_specs()}
        self._blocks_in = [{block_of[part] for part in bucket.parts} for bucket in self.buckets]
        self._partial = {
            group: [
                bucket.grads[piece.span]
                for bucket in self.buckets
                for piece in bucket.pieces(bucket.optimizer_range)
                if piece.part.grad_reduce_group is group
            ]
            for group in (parallel.tp, parallel.kv, parallel.embedding)
            if group.size > 1
        }
        self._microbatches = 0
        self._backward_passes: Counter[ShardedModule] = Counter()
        self._reductions: list[AsyncHandle] = []
        self._gathers: list[tuple[set[ShardedModule], AsyncHandle]] = []

    def begin_step(self, microbatches: int) -> None:
        self._microbatches, self._backward_passes = microbatches, Counter()
        for bucket in self.buckets:
            bucket.grads.zero_()

    def pre_forward_hook(self, blocks: Sequence[ShardedModule], x: Tensor) -> Tensor:
        """Before blocks run on `x`: wait for their weights, and watch for their gradients."""
        for waiting, gather in self._gathers:
            if not waiting.isdisjoint(blocks):
                gather.wait()
        if self._layout.overlap_grad_reduce and self._replicas.size > 1 and x.requires_grad:
            # Autograd runs later nodes first, so it reaches this view after all of the blocks'
            # own nodes. A hook on `x` itself could run before theirs, where `x` is a leaf.
            x = x.view_as(x)
            x.register_hook(lambda _: self._after_backward(blocks))
        return x

    def finish_grad_sync(self) -> None:
        """Leave the whole job's gradient in the owned range of every bucket."""
        recorder = self._parallel.recorder
        with recorder.span("all-grads-sync"):
            while len(self._reductions) < len(self.buckets):
                self._reduce_next_bucket()
            while self._reductions:
                self._reductions.pop(0).wait()
        for group, shares in self._partial.items():
            kind = "embedding" if group is self._parallel.embedding else "layernorm"
            if shares:
                with recorder.span(f"{kind}-grads-all-reduce"):
                    _sum_together_(shares, group)

    def start_param_sync(self) -> None:
        """Give every replica the ranges that the others have updated."""
        if not self._layout.use_distributed_optimizer:
            return
        with self._parallel.recorder.span("params-all-gather"):
            # In the order of the forward pass, which can then start when the first has arrived.
            for bucket, blocks in zip(self.buckets[::-1], self._blocks_in[::-1], strict=True):
                gather = self._replicas.all_gather_async(
                    bucket.weights, bucket.weights[bucket.dp_shard]
                )
                self._gathers.append((blocks, gather))
            if not self._layout.overlap_param_gather:
                self.finish_param_sync()

    def finish_param_sync(self) -> None:
        while self._gathers:
            self._gathers.pop(0)[1].wait()

    def _after_backward(self, blocks: Sequence[ShardedModule]) -> None:
        self._backward_passes.update(blocks)
        # Always in the buckets' own order, so that all ranks issue the same collectives.
        for members in self._blocks_in[len(self._reductions) :]:
            if any(self._backward_passes[block] < self._microbatches for block in members):
                return
            self._reduce_next_bucket()

    def _reduce_next_bucket(self) -> None:
        bucket = self.buckets[len(self._reductions)]
        if self._layout.use_distributed_optimizer:
            pending = self._replicas.reduce_scatter_async(
                bucket.grads[bucket.dp_shard], bucket.grads
            )
        else:
            pending = self._replicas.all_reduce_async(bucket.grads)
        self._reductions.append(pending)


def _sum_together_(tensors: Sequence[Tensor], group: Group) -> None:
    """One collective for many small tensors."""
    if len(tensors) == 1:
        group.all_reduce_(tensors[0])
    else:
        total = group.all_reduce_(torch.cat(list(tensors)))
        torch._foreach_copy_(list(tensors), total.split([len(tensor) for tensor in tensors]))
