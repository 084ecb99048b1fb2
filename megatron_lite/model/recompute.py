"""Recomputation of a cheap function's output, without running the layer that consumes it again."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor


def discarding(output: Tensor, recompute: Callable[[], Tensor]) -> AbstractContextManager[None]:
    """Megatron's output-discarding checkpoint.

    What the block saves of `output`, or of a view of it, is dropped, and `recompute` makes it again
    in the backward pass. The graph is unchanged, so no gradient flows through that second run.
    """
    dropped = weakref.ref(_base(output))  # the hooks outlive the block, and must not keep it alive

    def pack(saved: Tensor) -> object:
        if _base(saved) is dropped():
            return saved.shape, saved.stride(), saved.storage_offset()
        return saved.detach()

    def unpack(packed: Any) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        with torch.no_grad():
            return recompute().as_strided(*packed)

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def _base(x: Tensor) -> Tensor:
    return x if x._base is None else x._base
