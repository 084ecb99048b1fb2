"""What users build a block from. The model fills these in when it takes the block over.

A block with a parallel layer is one tensor-parallel region. Every TP rank gets all of its input,
and holds a partial sum of the gradient of each tensor that is not split. So the gradient of any
plain parameter is right after one all-reduce, wherever in the block it is used.
"""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, Protocol, TypeVar, cast

import torch
from torch import Tensor, nn

from megatron_lite.kernels.fused import with_bias
from megatron_lite.kernels.linear import linear

Function = TypeVar("Function", bound=Callable[..., Any])


def _uncompiled(function: Function) -> Function:
    """Keep `torch.compile` out of our kernels and collectives. Other runs never import dynamo."""
    if torch.compiler.is_compiling():
        return cast(Function, torch.compiler.disable(function))
    return function


class BlockHost(Protocol):
    """The model's side of a block: `UserBlock`."""

    def all_reduce(self, x: Tensor) -> Tensor: ...

    def local_shard(self, x: Tensor, dim: int) -> Tensor: ...

    def rotate(self, q_BSAD: Tensor, k_BSGD: Tensor) -> tuple[Tensor, Tensor]: ...

    def add_loss(self, name: str, values: Tensor) -> None: ...


class Hosted(nn.Module):
    """A module that works only inside a run's model."""

    def attach(self, host: BlockHost) -> None:
        vars(self)["_block_host"] = host  # or torch would make the parent a submodule

    @property
    def _host(self) -> BlockHost:
        if (host := vars(self).get("_block_host")) is None:
            raise RuntimeError(f"{type(self).__name__} runs only in a model that --spec has built")
        return host


class Block(Hosted):
    """An attention or MLP block. Any `nn.Module` can be one; this base class adds the rest.

    `forward(x)` returns the shape that it is given. For attention that is [batch, sequence,
    hidden], with whole sequences. For an MLP it is [tokens, hidden], with any of the tokens.
    """

    flops_per_token: float | None = None
    """Of the forward pass. None counts two for each element of a matrix."""

    flops_per_pair: float | None = None
    """Of the forward pass, for a query and a key. None counts those of ordinary attention."""

    auxiliary_losses: Mapping[str, float] = MappingProxyType({})
    """The names that `add_loss` takes, each with its coefficient."""

    def add_loss(self, name: str, values: Tensor) -> None:
        """Add the mean of `values` to the loss, times the coefficient. Give one for each token."""
        _uncompiled(self._host.add_loss)(name, values)

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum of `x` over the TP ranks, as a sum over a column-parallel output needs."""
        return _uncompiled(self._host.all_reduce)(x)

    def local_shard(self, x: Tensor, dim: int = -1) -> Tensor:
        """This TP rank's part of a whole tensor, to go with a column-parallel output."""
        return self._host.local_shard(x, dim)

    def apply_rotary_emb(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        """The model's RoPE, if it has any, on [batch, sequence, heads, kv_channels]."""
        return _uncompiled(self._host.rotate)(q, k)


class ParallelLinear(Hosted):
    """Its `weight` and `bias` are this rank's shards, and exist once the model is built."""

    weight: nn.Parameter
    bias: nn.Parameter | None
    tp_axis: int

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, init_std: float | None = None
    ) -> None:
        super().__init__()
        for size in (in_features, out_features):
            if not isinstance(size, int) or size < 1:
                raise ValueError(f"{type(self).__name__} needs sizes of 1 or more, not {size!r}")
        self.in_features, self.out_features = in_features, out_features
        self.has_bias, self.init_std = bias, init_std

    def __getattr__(self, name: str) -> Any:
        if name in ("weight", "bias") and name not in self._parameters:
            raise AttributeError(
                f"a parallel layer has no {name} until the model is built; choose its initial "
                "values with init_std, and change how it is used in a subclass's forward"
            )
        return super().__getattr__(name)

    def _product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if x.shape[-1] != self.weight.shape[1]:
            raise ValueError(
                f"{type(self).__name__} takes {self.weight.shape[1]} features on this rank, and "
                f"was given {x.shape[-1]}"
            )
        rows = x.reshape(-1, x.shape[-1]).to(self.weight.dtype)
        out = with_bias(linear(rows, self.weight, bias, None))
        # A copy, since autograd forbids changing a custom function's view in place.
        return (out if bias is None else out.clone()).view(*x.shape[:-1], len(self.weight))


class ColumnParallelLinear(ParallelLinear):
    """A linear layer whose output features are split over the TP ranks.

    Sizes are those of the whole layer. `init_std` defaults to --init-method-std.
    """

    tp_axis = 0

    def forward(self, x: Tensor) -> Tensor:
        return _uncompiled(self._product)(x, self.bias)


class RowParallelLinear(ParallelLinear):
    """A linear layer whose input features are split over the TP ranks. Its output is whole.

    Sizes are those of the whole layer. `init_std` defaults to Megatron's for an output layer.
    """

    tp_axis = 1

    def forward(self, x: Tensor) -> Tensor:
        out = _uncompiled(self._host.all_reduce)(_uncompiled(self._product)(x, None))
        return out if self.bias is None else out + self.bias
