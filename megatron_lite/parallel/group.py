"""A process group and its collectives: the only module that moves tensors between processes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_lite.clock import Recorder

# torch 2.13 renamed these two, and deprecated the only names that 2.11 has.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class AsyncHandle:
    """An operation in flight. It keeps its tensors alive; do not touch them until `wait`."""

    def __init__(self, group: Group, works: Sequence[Any], tensors: Sequence[Tensor]) -> None:
        self._group, self._works, self._tensors = group, works, tensors
        self.finish: Callable[[], object] | None = None  # local work that completes the operation

    def wait(self) -> None:
        # A second wait on a gloo send or receive would block until the timeout.
        works, self._works = self._works, ()
        if works:
            with self._group.recorder.wait(self._group.name):
                for work in works:
                    work.wait()
            self._group.completed += 1
        finish, self.finish, self._tensors = self.finish, None, ()
        if finish:
            finish()


@dataclass(eq=False)
class Group:
    """A process group with its collectives. With one rank they are no-ops, and need no backend."""

    name: str
    ranks: tuple[int, ...] = (0,)  # global ranks, ascending
    rank: int = 0  # this process's index in `ranks`
    process_group: dist.ProcessGroup | None = None
    recorder: Recorder = field(default_factory=Recorder)
    # Operation counts, by which hang detection tells a stuck rank from those that wait for it.
    issued: int = 0  # collectives
    p2p_ops: Counter[int] = field(default_factory=Counter)  # sends and receives, by global peer
    completed: int = 0  # waits of either kind
    _summing: AsyncHandle | None = None  # the last reduce-scatter with fp32 accumulation

    @property
    def size(self) -> int:
        return len(self.ranks)

    def all_reduce_(self, tensor: Tensor) -> Tensor:
        self.all_reduce_async(tensor).wait()
        return tensor

    def all_reduce_async(self, tensor: Tensor) -> AsyncHandle:
        return self._start(dist.all_reduce, tensor)

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, joined along dimension 0."""
        if self.size == 1:
            return tensor
        full = tensor.new_empty(self.size * len(tensor), *tensor.shape[1:])
        self.all_gather_async(full, tensor.contiguous()).wait()
        return full

    def all_gather_async(self, full: Tensor, shard: Tensor) -> AsyncHandle:
        """All-gather `shard` into `full`. In a group of one, they must be the same tensor."""
        return self._start(_all_gather, full, shard)

    def reduce_scatter_async(
        self, shard: Tensor, full: Tensor, fp32_accumulation: bool = False
    ) -> AsyncHandle:
        """Reduce-scatter `full` into `shard`. In a group of one, they must be the same tensor.

        A ring rounds bf16 at every hop. With `fp32_accumulation` the terms travel by all-to-all
        and are summed here, with one rounding, as two terms always are.
        """
        if not (fp32_accumulation and full.dtype == torch.bfloat16 and self.size > 2):
            return self._start(_reduce_scatter, shard, full)
        if self._summing:  # or the copies in flight would add up to all of the gradients
            self._summing.wait()
        terms = torch.empty_like(full)
        self._summing = self._start(dist.all_to_all_single, terms, full)
        self._summing.finish = lambda: torch.sum(terms.view(-1, *shard.shape), dim=0, out=shard)
        return self._summing

    def unshard_async(self, full: Tensor, shard: Tensor) -> AsyncHandle:
        """An all-gather for every layer. gloo's own copies twice, so there each rank broadcasts."""
        if not _goes_over_gloo(full):
            return self.all_gather_async(full, shard)
        self.local_chunk(full).copy_(shard)
        self.issued += 1
        works = [
            dist.broadcast(chunk, source, self.process_group, async_op=True)
            for source, chunk in zip(self.ranks, full.chunk(self.size), strict=True)
        ]
        return AsyncHandle(self, works, [full])

    def add_reduce_scatter_async(
        self, total: Tensor, full: Tensor, fp32_accumulation: bool = False
    ) -> AsyncHandle:
        """Add this rank's shard of the sum of `full` to `total`. It may overwrite `full`.

        gloo's reduce-scatter is an all-reduce of a copy. An all-to-all moves half as much.
        """
        if _goes_over_gloo(full) or (fp32_accumulation and full.dtype == torch.bfloat16):
            terms = torch.empty_like(full)
            handle = self._start(dist.all_to_all_single, terms, full)
        else:
            terms = self.local_chunk(full)
            handle = self.reduce_scatter_async(terms, full)
        handle.finish = partial(_add_rows, total, terms.view(-1, len(total)))
        return handle

    def all_to_all(self, tensor: Tensor) -> Tensor:
        """Send slice i of dimension 0 to rank i, and put what rank i sends in its place."""
        if self.size == 1:
            return tensor
        tensor = tensor.contiguous()
        received = torch.empty_like(tensor)
        self._start(dist.all_to_all_single, received, tensor).wait()
        return received

    def all_to_all_async(
        self, received: Tensor, sent: Tensor, received_sizes: list[int], sent_sizes: list[int]
    ) -> AsyncHandle:
        """An all-to-all with any number of rows, or none, for each rank."""
        sizes: dict[str, Any] = {
            "output_split_sizes": received_sizes,
            "input_split_sizes": sent_sizes,
        }
        return self._start(partial(dist.all_to_all_single, **sizes), received, sent)

    def batch_isend_irecv(
        self, sends: Sequence[tuple[int, Tensor]], receives: Sequence[tuple[int, Tensor]]
    ) -> AsyncHandle:
        """Post sends and receives, each with its peer's index, as one batch.

        NCCL has no tags and its sends block, so two ranks that send to each other must do so in
        one batch, and messages between two ranks match in the order in which they are listed.
        """
        operations = [
            dist.P2POp(operation, _check_contiguous(tensor), self.ranks[peer], self.process_group)
            for operation, messages in ((dist.isend, sends), (dist.irecv, receives))
            for peer, tensor in messages
        ]
        self.p2p_ops.update(self.ranks[peer] for peer, _ in (*sends, *receives))
        works = dist.batch_isend_irecv(operations)
        return AsyncHandle(self, works, [operation.tensor for operation in operations])

    def local_chunk(self, tensor: Tensor) -> Tensor:
        """This rank's equal slice of dimension 0, as a view."""
        length = len(tensor) // self.size
        return tensor[self.rank * length : (self.rank + 1) * length]

    def _start(self, collective: Callable[..., Any], *tensors: Tensor) -> AsyncHandle:
        if self.size == 1:
            return AsyncHandle(self, (), ())
        self.issued += 1
        work = collective(*map(_check_contiguous, tensors), group=self.process_group, async_op=True)
        return AsyncHandle(self, [work], tensors)


def _goes_over_gloo(tensor: Tensor) -> bool:
    return tensor.is_cpu


def _add_rows(total: Tensor, rows: Tensor) -> None:
    is_narrow = rows.dtype == torch.bfloat16 and len(rows) > 1  # `sum` then adds in fp32
    for row in rows.sum(dim=0, keepdim=True) if is_narrow else rows:
        total.add_(row)


def _check_contiguous(tensor: Tensor) -> Tensor:
    # gloo would silently reduce the wrong elements of a strided view.
    if not tensor.is_contiguous():
        raise ValueError("a tensor given to a collective must be contiguous")
    return tensor
