"""The interface that the local, apex and Transformer Engine kernels implement."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from megatron_lite.kernels.adam import Adam
    from megatron_lite.kernels.fused import FusedOps
    from megatron_lite.kernels.wgrad_queue import WgradQueue
    from megatron_lite.spec.core_attention import CoreAttentionSpec


@dataclass(frozen=True)
class PackedSeqParams:
    """The boundaries of the sequences packed into a microbatch. Attention stays within each."""

    lengths: tuple[int, ...]
    max_seqlen: int
    cu_seqlens: Tensor  # cumulative lengths from 0, as int32 on the device


class TPComm(Protocol):
    """The tensor-parallel communication on the input of a linear layer."""

    def all_gather(self, x: Tensor) -> Tensor:
        """Gather all tokens under sequence parallelism, and return `x` as it is otherwise."""

    def all_gather_async(self, x: Tensor) -> Callable[[], Tensor]:
        """Start `all_gather`. Call the result to wait for it and get the gathered tensor."""

    def reduce_async(self, grad: Tensor) -> Callable[[], Tensor]:
        """Start summing the input's gradient over ranks. Call the result to wait and get it."""


class LinearOutput(NamedTuple):
    """A linear layer's output, and the bias whose gradient is left to the operation after it.

    That operation's backward has the output's gradient at hand, and sums it at no extra cost.
    `fused.with_bias` makes an ordinary tensor of it.
    """

    values: Tensor
    bias: Tensor | None = None
    bias_added: bool = True  # False is Megatron's `skip_bias_add`


class Linear(Protocol):
    """A linear layer that adds its weight's gradient straight into `weight.main_grad`.

    A parameter whose `requires_grad` is False is frozen, and needs no `main_grad`.
    """

    weight: nn.Parameter
    bias: nn.Parameter | None

    def __call__(self, x: Tensor, tp_comm: TPComm | None = None) -> LinearOutput: ...


@dataclass
class TokensPerExpert:
    """How many of the rows, which are sorted by expert, belong to each of this rank's experts."""

    counts: Tensor  # on the device
    known_sizes: list[int] | None = None  # the same, where the host has already read them

    @cached_property
    def sizes(self) -> list[int]:
        return self.known_sizes or self.counts.tolist()

    @cached_property
    def ends(self) -> Tensor:
        return self.counts.cumsum(0, dtype=torch.int32)


Experts = Callable[[Tensor, TokensPerExpert], Tensor]
"""The MLPs of this rank's experts, as a function of their rows."""


class GroupedLinear(Protocol):
    """A linear layer for each expert. Like `Linear` it fills `main_grad`, for the biases too."""

    @property
    def weights(self) -> Sequence[nn.Parameter]: ...

    @property
    def biases(self) -> Sequence[nn.Parameter]:
        """Each expert's bias, or nothing if the layers have no bias."""

    def __call__(self, x: Tensor, tokens: TokensPerExpert) -> Tensor: ...


class Norm(Protocol):
    """A module that normalises the last dimension."""

    weight: nn.Parameter
    bias: nn.Parameter | None

    def __call__(self, x: Tensor) -> Tensor: ...


class Attention(Protocol):
    """Causal attention: q [T, heads, d], k [T, groups, d], v [T, groups, e], output [T, heads * e].

    `sinks` is a logit for each head, where the layer's spec has sinks. Dropout draws from the
    device's default generator, which the caller has seeded.
    """

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, packed: PackedSeqParams, sinks: Tensor | None = None
    ) -> Tensor: ...


class Kernels(Protocol):
    """Builds modules with uninitialised parameters. All sizes are this rank's own."""

    description: str  # for the start-up line
    ops: FusedOps  # the work between the matrix products
    adam: type[Adam]
    wgrads: WgradQueue  # takes the weight gradients of the layers that are built with `defers`

    def linear(self, inputs: int, outputs: int, bias: bool, defers: bool = False) -> Linear: ...

    def grouped_linear(
        self, experts: int, inputs: int, outputs: int, bias: bool, defers: bool = False
    ) -> GroupedLinear: ...

    def run_experts(
        self, experts: Experts, x: Tensor, tokens: TokensPerExpert, any_trains: bool
    ) -> Tensor:
        """`experts(x, tokens)`, with any padding that the grouped linear layers need.

        `any_trains` is whether any expert of the layer trains, on any rank.
        """

    def norm(self, size: int, epsilon: float | None = None) -> Norm:
        """A LayerNorm or RMSNorm, with the model's epsilon unless another is given."""

    def attention(self, spec: CoreAttentionSpec, heads: int, groups: int) -> Attention: ...

    def recompute(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Activation checkpointing: save only the inputs, and run `function` again in backward."""

    def without_fp8(self) -> Kernels:
        """The kernels of a layer that stays in the model's own precision, even in an FP8 region."""

    def without_weight_cache(self) -> Kernels:
        """The kernels of a layer that quantises its weights at every use, and keeps no FP8 copy."""

    def forward_region(self, is_first_microbatch: bool) -> AbstractContextManager[None]:
        """Wraps one microbatch's forward pass through one model chunk, to switch FP8 on.

        In a step's first microbatch, FP8 layers quantise their weights for the rest of the step.
        """
