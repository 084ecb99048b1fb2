"""`torch.compile` for the arithmetic between matrix products.

Only pure functions are compiled, so no collective is ever traced: on torch 2.11, tracing one inside
an autograd function gives gradients of zero and no error.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from megatron_lite.kernels.libraries import Unavailable, describe


def compile_over_tokens(
    function: Callable[..., Tensor], backend: str = "inductor"
) -> Callable[..., Tensor]:
    """Compile once for any number of tokens, which is every argument's first dimension.

    Left to itself, torch specialises on the first shape that it sees and generalises later. A
    microbatch could then be recomputed by another graph than the one that first ran it.
    """
    from torch._dynamo import maybe_mark_dynamic

    compiled = torch.compile(function, dynamic=False, backend=backend)

    def call(*arguments: object) -> Tensor:
        for argument in arguments:
            if isinstance(argument, Tensor):
                maybe_mark_dynamic(argument, 0)
        return compiled(*arguments)

    return call


def check_compiler(device: torch.device) -> Unavailable | None:
    """Compile something small now, so that a node with no Triton or C compiler still trains."""

    def is_compiled(x: Tensor) -> Tensor:
        return x + int(torch.compiler.is_compiling())

    try:
        works = torch.compile(is_compiled)(torch.zeros(2, device=device)).all().item()
    except Exception as error:  # each backend raises errors of its own
        return Unavailable(f"it raised {describe(error)}")
    return None if works else Unavailable("it is switched off in the environment")
