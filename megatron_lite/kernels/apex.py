"""The local kernels with apex's fused norms."""

from __future__ import annotations

from types import ModuleType

import torch
from torch import Tensor, nn

from megatron_lite.config import ModelConfig
from megatron_lite.kernels.interface import Norm
from megatron_lite.kernels.libraries import Unavailable, load
from megatron_lite.kernels.local import LocalKernels
from megatron_lite.kernels.norm import LocalNorm


def load_apex_norms(device: torch.device) -> ModuleType | Unavailable:
    # apex imports even where its extensions were never built, and fails only when it is called.
    extension = load("fused_layer_norm_cuda", device)
    if isinstance(extension, Unavailable):
        return extension
    return load("apex.normalization.fused_layer_norm", device)


class ApexKernels(LocalKernels):
    description = "local, apex norms"

    def __init__(
        self, norms: ModuleType, model: ModelConfig, dtype: torch.dtype, device: torch.device
    ) -> None:
        super().__init__(model, dtype, device)
        self._norms = norms

    def norm(self, size: int, epsilon: float | None = None) -> Norm:
        plain = super().norm(size)
        return ApexNorm(self._norms, plain.weight, plain.bias, self.model, epsilon)


class ApexNorm(LocalNorm):
    """Calls apex's functions and not its modules, which have no gain centred on zero."""

    def __init__(
        self,
        norms: ModuleType,
        weight: nn.Parameter,
        bias: nn.Parameter | None,
        model: ModelConfig,
        epsilon: float | None,
    ) -> None:
        super().__init__(weight, bias, model, epsilon)
        self._norms = norms

    def forward(self, x: Tensor) -> Tensor:
        gain, shape = self.weight + 1 if self.zero_centered else self.weight, [len(self.weight)]
        out: Tensor
        if self.bias is None:
            out = self._norms.fused_rms_norm_affine(x, gain, shape, eps=self.epsilon)
        else:
            out = self._norms.fused_layer_norm_affine(x, gain, self.bias, shape, eps=self.epsilon)
        return out
