"""The differentiable collectives of tensor, sequence and context parallelism."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron_lite.parallel.group import Group

Move = Callable[[Tensor], Tensor]


class _Communicate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Move, backward: Move) -> Tensor:
        ctx.move_back = backward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.move_back(grad), None, None


def _communicate(group: Group, x: Tensor, forward: Move, backward: Move) -> Tensor:
    moved: Tensor = x if group.size == 1 else _Communicate.apply(x, forward, backward)
    return moved


@dataclass(frozen=True)
class TPRegion:
    """The way into and out of a stretch of the model whose features are split over TP ranks.

    Outside it every rank holds all tokens, or under sequence parallelism its own slice of them.
    """

    group: Group
    sequence_parallel: bool

    def copy_to_tp_region(self, x: Tensor) -> Tensor:
        """Enter the region."""
        return _communicate(self.group, x, self.all_gather, self._reduce)

    def reduce_from_tp_region(self, partial: Tensor) -> Tensor:
        """Add up the ranks' partial results, which may be overwritten."""
        return _communicate(self.group, partial, self._reduce, self.all_gather)

    def all_gather(self, x: Tensor) -> Tensor:
        return self.group.all_gather(x) if self.sequence_parallel else x

    def reduce_async(self, partial: Tensor) -> Callable[[], Tensor]:
        total = partial = partial.contiguous()
        if self.sequence_parallel and self.group.size > 1:
            total = torch.empty_like(self.group.local_chunk(partial))
            pending = self.group.reduce_scatter_async(total, partial)
        else:
            pending = self.group.all_reduce_async(partial)

        def finish() -> Tensor:
            pending.wait()
            return total

        return finish

    @property
    def sp_group(self) -> Group | None:
        """The ranks over which the gradient of a weight outside the region is spread."""
        return self.group if self.sequence_parallel else None

    def _reduce(self, partial: Tensor) -> Tensor:
        return self.reduce_async(partial)()


def groups_for_context(groups: int, cp: int) -> int:
    """How many key and value heads it takes for every context-parallel rank to get whole ones."""
    return math.lcm(groups, cp)


def tokens_to_heads(x_tHD: Tensor, cp: Group) -> Tensor:
    """From this rank's tokens with all heads, to all tokens with this rank's heads (Ulysses)."""
    x_CthD = x_tHD.unflatten(1, (cp.size, -1)).transpose(0, 1)
    return _communicate(cp, x_CthD, cp.all_to_all, cp.all_to_all).flatten(0, 1)


def heads_to_tokens(x_Tf: Tensor, cp: Group) -> Tensor:
    """The way back, with heads and channels merged into one dimension of features."""
    x_Ctf = _communicate(cp, x_Tf.unflatten(0, (cp.size, -1)), cp.all_to_all, cp.all_to_all)
    return x_Ctf.transpose(0, 1).flatten(1)
