"""Fused AdamW from Transformer Engine, apex or torch. The Triton one is in `triton.adam`.

The kernels are called directly, without the libraries' optimizer classes. The moments and the step
count are then ours alone, so a checkpoint is the same whichever kernel made it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_lite.config import OptimizerConfig
from megatron_lite.kernels.libraries import Unavailable, load

# Both libraries hand their kernel chunks of this many elements.
_CHUNK = 2048 * 32
# Some releases index a tensor with 32 bits, and a flat buffer can be longer than that.
MAX_TENSOR_ELEMENTS = 2**30


@dataclass(frozen=True)
class FlatBuffers:
    """One bucket's buffers, all of one length, and the spans of one parameter group in them."""

    main_params: Tensor
    grads: Tensor
    moments: Sequence[Tensor]
    model_params: Tensor | None  # the 16-bit copy of `main_params`, where there is one
    spans: Sequence[slice]  # at least one, and none empty


def tensor_lists(buffers: Sequence[FlatBuffers]) -> list[list[Tensor]]:
    """The spans as views, for a multi-tensor kernel: the weights, the gradients, each moment."""
    rows = [
        [tensor[span] for tensor in (each.main_params, each.grads, *each.moments)]
        for each in buffers
        for span in each.spans
    ]
    return [list(column) for column in zip(*rows, strict=True)]


class Adam(ABC):
    """The AdamW update of one parameter group, in place."""

    is_single_pass = False  # whether it also writes `model_params` and clears the gradients
    reads_bf16 = False  # whether the gradients and moments may be bf16; see `narrow_state`

    def __init__(self, config: OptimizerConfig, buffers: Sequence[FlatBuffers]) -> None:
        self.config, self.tensors = config, tensor_lists(buffers)

    @abstractmethod
    def __call__(self, *, step: int, lr: float, weight_decay: float, grad_factor: float) -> None:
        """`step` counts from 1. The gradients count times `grad_factor`, and may be overwritten."""


def choose_library_adam(dtype: torch.dtype, device: torch.device) -> type[Adam]:
    """Transformer Engine's, else apex's, else torch's, which alone computes in fp64."""
    # `amp_C` is apex's extension: apex itself imports even where that was never built.
    names = () if dtype == torch.float64 else ("transformer_engine.pytorch.optimizers", "amp_C")
    for name in names:
        if not isinstance(library := load(name, device), Unavailable):
            found = staticmethod(library.multi_tensor_adam)

            class LibraryAdam(MultiTensorAdam):
                kernel = found

            return LibraryAdam
    return TorchAdam


class TorchAdam(Adam):
    def __call__(self, *, step: int, lr: float, weight_decay: float, grad_factor: float) -> None:
        weights, grads, exp_avg, exp_avg_sq = self.tensors

        def scalar(value: float) -> Tensor:  # a fill, where a copy would wait for the device
            return torch.full((), value, dtype=torch.float32, device=weights[0].device)

        # The kernel divides the gradients as it reads them, but only by an fp32 number.
        divisor = None
        if weights[0].dtype == torch.float64 or grad_factor < torch.finfo(torch.float32).tiny:
            torch._foreach_mul_(grads, grad_factor)
        elif grad_factor != 1:
            divisor = scalar(1 / grad_factor)
        torch._fused_adamw_(
            weights,
            grads,
            exp_avg,
            exp_avg_sq,
            [],
            [scalar(step)] * len(weights),
            lr=lr,
            beta1=self.config.adam_beta1,
            beta2=self.config.adam_beta2,
            weight_decay=weight_decay,
            eps=self.config.adam_eps,
            amsgrad=False,
            maximize=False,
            grad_scale=divisor,
        )


class MultiTensorAdam(Adam):
    """Transformer Engine's kernel descends from apex's, and takes the same arguments."""

    kernel: Callable[..., None]

    def __call__(self, *, step: int, lr: float, weight_decay: float, grad_factor: float) -> None:
        weights, grads, exp_avg, exp_avg_sq = (
            [piece for tensor in tensors for piece in tensor.split(MAX_TENSOR_ELEMENTS)]
            for tensors in self.tensors
        )
        if grad_factor != 1:
            torch._foreach_mul_(grads, grad_factor)
        skip_update = torch.zeros(1, dtype=torch.int32, device=weights[0].device)
        decoupled_decay = bias_correction = 1
        self.kernel(
            _CHUNK,
            skip_update,
            [grads, weights, exp_avg, exp_avg_sq],
            lr,
            self.config.adam_beta1,
            self.config.adam_beta2,
            self.config.adam_eps,
            step,
            decoupled_decay,
            bias_correction,
            weight_decay,
        )
