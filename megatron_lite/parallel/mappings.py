"""The differentiable collectives of tensor, sequence, context and expert parallelism."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron_lite.parallel.group import AsyncHandle, Group

Collective = Callable[[Tensor], Tensor]


class _Communicate(torch.autograd.Function):
    """Runs one collective on the input, and its counterpart on the gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Collective, backward: Collective) -> Tensor:
        ctx.backward_collective = backward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.backward_collective(grad), None, None


def _communicate(group: Group, x: Tensor, forward: Collective, backward: Collective) -> Tensor:
    out: Tensor = x if group.size == 1 else _Communicate.apply(x, forward, backward)
    return out


@dataclass(frozen=True)
class TPRegion:
    """The collectives around a tensor-parallel region, where features are split over TP ranks.

    Outside the region every rank holds all tokens, or under sequence parallelism its own slice.
    """

    group: Group
    sequence_parallel: bool

    def copy_to_tp_region(self, x: Tensor) -> Tensor:
        """Identity with an all-reduce in backward; under SP, all-gather and reduce-scatter."""
        return _communicate(self.group, x, self.all_gather, self._reduce)

    def reduce_from_tp_region(self, partial: Tensor) -> Tensor:
        """All-reduce, or under SP reduce-scatter, the partial results. May overwrite `partial`."""
        return _communicate(self.group, partial, self._reduce, self.all_gather)

    def all_gather(self, x: Tensor) -> Tensor:
        return self.group.all_gather(x) if self.sequence_parallel else x

    def all_gather_async(self, x: Tensor) -> Callable[[], Tensor]:
        """Start `all_gather`. Call the result to wait for it and get the gathered tensor."""
        if not self.sequence_parallel or self.group.size == 1:
            return lambda: x
        whole = x.new_empty(self.group.size * len(x), *x.shape[1:])
        return _result_of(self.group.all_gather_async(whole, x.contiguous()), whole)

    def reduce_async(self, partial: Tensor) -> Callable[[], Tensor]:
        """Start the sum over ranks. Call the result to wait for it and get this rank's part."""
        total = partial = partial.contiguous()
        if self.sequence_parallel and self.group.size > 1:
            total = torch.empty_like(self.group.local_chunk(partial))
            pending = self.group.reduce_scatter_async(total, partial)
        else:
            pending = self.group.all_reduce_async(partial)
        return _result_of(pending, total)

    @property
    def sp_group(self) -> Group | None:
        """Under SP, the group over which weights outside the region sum their gradients."""
        return self.group if self.sequence_parallel else None

    def _reduce(self, partial: Tensor) -> Tensor:
        return self.reduce_async(partial)()


def _result_of(pending: AsyncHandle, result: Tensor) -> Callable[[], Tensor]:
    def wait() -> Tensor:
        pending.wait()
        return result

    return wait


def gather_from_group(x: Tensor, group: Group) -> Tensor:
    """All-gather along dimension 0, for a result that every rank then uses alike."""
    return _communicate(group, x, group.all_gather, group.local_chunk)


def gather_for_partial_use(x: Tensor, group: Group) -> Tensor:
    """All-gather along dimension 0, for a result whose gradient is a partial sum on each rank."""
    return TPRegion(group, sequence_parallel=True).copy_to_tp_region(x)


def share_gradient(x: Tensor, group: Group) -> Tensor:
    """Identity. In backward, it turns a gradient that all ranks have into equal partial sums."""
    return _communicate(group, x, Tensor.clone, lambda grad: grad / group.size)


def sum_over_group(x: Tensor, group: Group) -> Tensor:
    """All-reduce, for a result whose gradient is a partial sum on each rank."""

    def total(values: Tensor) -> Tensor:
        return group.all_reduce_(values.clone(memory_format=torch.contiguous_format))

    return _communicate(group, x, total, total)


def mean_over_group(x: Tensor, group: Group) -> Tensor:
    """All-reduce to the mean, for a result that each rank then uses on its own shard."""

    def mean(values: Tensor) -> Tensor:
        return group.all_reduce_(values.contiguous() / group.size)

    return _communicate(group, x, mean, mean)


def groups_for_context(groups: int, cp: int) -> int:
    """The number of key and value heads, after repeating them, that divides among the CP ranks."""
    return math.lcm(groups, cp)


def tokens_to_heads(x_tHD: Tensor, cp: Group) -> Tensor:
    """Ulysses all-to-all: from this rank's tokens and all heads, to all tokens and its heads."""
    x_CthD = x_tHD.unflatten(1, (cp.size, -1)).transpose(0, 1)
    return _communicate(cp, x_CthD, cp.all_to_all, cp.all_to_all).flatten(0, 1)


def heads_to_tokens(x_Tf: Tensor, cp: Group) -> Tensor:
    """The inverse of `tokens_to_heads`, with heads and channels merged into one dimension."""
    x_Ctf = _communicate(cp, x_Tf.unflatten(0, (cp.size, -1)), cp.all_to_all, cp.all_to_all)
    return x_Ctf.transpose(0, 1).flatten(1)


def all_to_all_async(
    x: Tensor, group: Group, sent_sizes: list[int], received_sizes: list[int]
) -> Callable[[], Tensor]:
    """Start an all-to-all of rows. Call the result to wait for them.

    Whatever is computed in between overlaps it, and in backward overlaps its reverse.
    """
    exchange = _Exchange(group, sent_sizes, received_sizes)
    link = _StartExchange.apply(x, exchange)
    return lambda: _FinishExchange.apply(link, exchange)


class _Exchange:
    """An all-to-all, and then its reverse. Autograd links its two ends by an empty tensor."""

    def __init__(self, group: Group, sent_sizes: list[int], received_sizes: list[int]) -> None:
        self._group, self._sizes = group, (sent_sizes, received_sizes)
        self._in_flight: list[Callable[[], Tensor]] = []

    def start(self, x: Tensor, backward: bool) -> Tensor:
        sent, received = self._sizes[::-1] if backward else self._sizes
        out = x.new_empty(sum(received), *x.shape[1:])
        pending = self._group.all_to_all_async(out, x.contiguous(), received, sent)
        self._in_flight.append(_result_of(pending, out))
        return x.new_empty(0)

    def finish(self) -> Tensor:
        return self._in_flight.pop()()


class _StartExchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, exchange: _Exchange) -> Tensor:
        ctx.exchange = exchange
        return exchange.start(x, backward=False)

    @staticmethod
    def backward(ctx: Any, link: Tensor) -> tuple[Tensor, None]:
        return ctx.exchange.finish(), None


class _FinishExchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: Tensor, exchange: _Exchange) -> Tensor:
        ctx.exchange = exchange
        return exchange.finish()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.exchange.start(grad, backward=True), None
