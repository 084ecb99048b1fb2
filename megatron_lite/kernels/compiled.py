"""`torch.compile` for the arithmetic between matrix products.

Only pure functions are compiled, so no collective is ever traced: on torch 2.11, tracing one inside
an autograd function gives gradients of zero and no error.
"""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from megatron_lite.kernels.libraries import Unavailable, describe_error


def compile_over_tokens(
    function: Callable[..., Any], backend: str = "inductor"
) -> Callable[..., Any]:
    """Compile for any number of tokens, which is the first dimension of every tensor argument.

    That takes two graphs, one with gradients and one without. Dynamo allows a function eight, and
    after that runs it eagerly. Left to itself it would also make one for the first shape that it
    sees, for a single token, and for each mix of grad mode and `requires_grad`.
    """
    from torch._dynamo import maybe_mark_dynamic

    compiled = torch.compile(with_own_graph_limit(function), dynamic=False, backend=backend)

    def call(*arguments: object) -> Any:
        tensors = [x for x in arguments if isinstance(x, Tensor)]
        if len(tensors[0]) < 2:
            return function(*arguments)
        needs_grad = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        if not needs_grad:
            arguments = tuple(x.detach() if isinstance(x, Tensor) else x for x in arguments)
        for argument in arguments:
            if isinstance(argument, Tensor):
                maybe_mark_dynamic(argument, 0)
        with torch.set_grad_enabled(needs_grad):
            return compiled(*arguments)

    return call


def with_own_graph_limit(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of `function`. Dynamo counts graphs by code object, so other models' do not count."""
    code, closure = function.__code__.replace(), function.__closure__
    return FunctionType(code, function.__globals__, None, function.__defaults__, closure)


def check_compiler(device: torch.device) -> Unavailable | None:
    """Compile something small now, so that a node with no Triton or C compiler still trains."""

    def is_compiled(x: Tensor) -> Tensor:
        return x + int(torch.compiler.is_compiling())

    try:
        works = torch.compile(is_compiled)(torch.zeros(2, device=device)).all().item()
    except Exception as error:  # each backend raises errors of its own
        return Unavailable(f"it raised {describe_error(error)}")
    return None if works else Unavailable("it is switched off in the environment")
