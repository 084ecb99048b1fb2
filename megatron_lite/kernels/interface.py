"""The small interface behind which the model's heavy operations are implemented."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor, nn


@dataclass(frozen=True)
class PackedSeqParams:
    """The runs of tokens that attention stays within."""

    lengths: tuple[int, ...]
    max_seqlen: int
    cu_seqlens: Tensor  # cumulative lengths from 0, as int32 on the device


class TPComm(Protocol):
    """The tensor-parallel communication on the input of a linear layer."""

    def copy_to_tp_region(self, x: Tensor) -> Tensor:
        """Both halves as one differentiable step, for a kernel that cannot overlap them."""

    def all_gather(self, x: Tensor) -> Tensor:
        """The forward half: the input as the matrix product needs it."""

    def reduce_async(self, grad: Tensor) -> Callable[[], Tensor]:
        """The backward half, started. The result waits for it and gives the input's gradient."""


class Linear(Protocol):
    """A module that adds its weight's gradient straight into `weight.main_grad`."""

    weight: nn.Parameter
    bias: nn.Parameter | None

    def __call__(self, x: Tensor, tp_comm: TPComm | None = None) -> Tensor: ...


class Norm(Protocol):
    """A module that normalises the last dimension."""

    weight: nn.Parameter
    bias: nn.Parameter | None

    def __call__(self, x: Tensor) -> Tensor: ...


class Attention(Protocol):
    """Causal attention within segments: [T, heads, d] and two [T, groups, d] to [T, heads * d].

    Dropout draws from the device's default generator, which the caller has seeded.
    """

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, packed: PackedSeqParams) -> Tensor: ...


class Kernels(Protocol):
    """Makes modules whose parameters are not yet initialised. All sizes are this rank's own."""

    description: str  # for the start-up line

    def linear(self, inputs: int, outputs: int, bias: bool) -> Linear: ...

    def norm(self, size: int) -> Norm: ...

    def attention(self, heads: int, groups: int) -> Attention: ...

    def activation(self, x: Tensor) -> Tensor:
        """The MLP's non-linearity. Under SwiGLU, `x` is the gate's columns and then the up's."""

    def apply_rotary_emb(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Turn [T, heads, d] by rotary angles given as [T, 1, pairs]."""

    def logsumexp_(self, logits: Tensor) -> Tensor:
        """Each row's log-sum-exp, in fp32 at least. May destroy `logits`."""

    def softmax_(self, logits: Tensor, gain: float) -> Tensor:
        """As `logsumexp_`, and leaves `gain` times the softmax in `logits`."""

    def recompute(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Call `function`, keep nothing but its inputs, and call it again in backward."""

    def forward_region(self) -> AbstractContextManager[None]:
        """Wraps one microbatch's forward pass through one chunk: where FP8 is switched on."""


class Adam(Protocol):
    """One AdamW update, in place, of flat fp32 tensors. `step` counts from 1."""

    def __call__(
        self,
        weights: Sequence[Tensor],
        grads: Sequence[Tensor],
        exp_avg: Sequence[Tensor],
        exp_avg_sq: Sequence[Tensor],
        *,
        step: int,
        lr: float,
        weight_decay: float,
        grad_factor: float,
    ) -> None:
        """The gradients count as multiplied by `grad_factor`, and may be overwritten."""
