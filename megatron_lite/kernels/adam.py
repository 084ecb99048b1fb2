"""Fused AdamW: from Transformer Engine, else apex, else torch.

The kernels are called directly, without the libraries' optimizer classes. The moments and the step
are then ours alone, so a checkpoint is the same whichever kernel made it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_lite.config import OptimizerConfig
from megatron_lite.kernels.interface import Adam
from megatron_lite.kernels.libraries import Unavailable, load

# Both libraries hand their kernel chunks of this many elements.
_CHUNK = 2048 * 32
# Some releases index a tensor with 32 bits, and a flat buffer can be longer than that.
_LONGEST_TENSOR = 2**30


@dataclass(frozen=True)
class AdamBuffers:
    """Flat buffers of one length, and the spans of them that belong to one parameter group."""

    main_params: Tensor
    grads: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    model_params: Tensor | None  # the 16-bit copy of `main_params`, where there is one
    spans: Sequence[slice]


def choose_adam(config: OptimizerConfig, device: torch.device) -> Adam:
    # `amp_C` is apex's extension: apex itself imports even where that was never built.
    for name in ("transformer_engine.pytorch.optimizers", "amp_C"):
        library = load(name, device)
        if not isinstance(library, Unavailable):
            return MultiTensorAdam(config, library.multi_tensor_adam)
    return TorchAdam(config)


@dataclass(frozen=True)
class TorchAdam:
    config: OptimizerConfig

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
        if not weights:
            return

        def scalar(value: float) -> Tensor:  # a fill, where a copy would wait for the device
            return torch.full((), value, dtype=torch.float32, device=weights[0].device)

        # The kernel divides the gradients as it reads them, but only by an fp32 number.
        divisor = None
        if weights[0].dtype == torch.float64 or grad_factor < torch.finfo(torch.float32).tiny:
            torch._foreach_mul_(list(grads), grad_factor)
        elif grad_factor != 1:
            divisor = scalar(1 / grad_factor)
        torch._fused_adamw_(
            list(weights),
            list(grads),
            list(exp_avg),
            list(exp_avg_sq),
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


@dataclass(frozen=True)
class MultiTensorAdam:
    """Transformer Engine's kernel descends from apex's, and takes the same arguments."""

    config: OptimizerConfig
    kernel: Callable[..., None]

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
        lists = [_pieces(tensors) for tensors in (grads, weights, exp_avg, exp_avg_sq)]
        if not lists[0]:
            return
        if grad_factor != 1:
            torch._foreach_mul_(lists[0], grad_factor)
        skip_update = torch.zeros(1, dtype=torch.int32, device=weights[0].device)
        decoupled_decay = bias_correction = 1
        self.kernel(
            _CHUNK,
            skip_update,
            lists,
            lr,
            self.config.adam_beta1,
            self.config.adam_beta2,
            self.config.adam_eps,
            step,
            decoupled_decay,
            bias_correction,
            weight_decay,
        )


def _pieces(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [piece for t in tensors if t.numel() for piece in t.view(-1).split(_LONGEST_TENSOR)]
