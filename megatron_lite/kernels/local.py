"""The kernels that need nothing but torch, and run on every device."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megatron_lite.config import ModelConfig
from megatron_lite.kernels.adam import Adam, TorchAdam
from megatron_lite.kernels.attention.local import AttentionBackends, LocalAttention
from megatron_lite.kernels.cpu import CpuOps
from megatron_lite.kernels.fused import FusedOps
from megatron_lite.kernels.grouped_linear import LocalGroupedLinear
from megatron_lite.kernels.grouped_mm import GroupedMMLinear
from megatron_lite.kernels.interface import (
    Attention,
    Experts,
    GroupedLinear,
    Linear,
    Norm,
    TokensPerExpert,
)
from megatron_lite.kernels.linear import LocalLinear
from megatron_lite.kernels.norm import LocalNorm
from megatron_lite.kernels.wgrad_queue import WgradQueue
from megatron_lite.spec.core_attention import CoreAttentionSpec


class LocalKernels:
    """`choose_kernels` replaces `ops` and the attributes below with the device's best."""

    description = "local"
    adam: type[Adam] = TorchAdam
    attention_backends: Mapping[CoreAttentionSpec, AttentionBackends] = {}
    has_grouped_mm = False

    def __init__(self, model: ModelConfig, dtype: torch.dtype, device: torch.device) -> None:
        self.model, self.dtype, self.device = model, dtype, device
        self.ops = (
            CpuOps(model) if device.type == "cpu" and dtype.itemsize >= 4 else FusedOps(model)
        )
        self.wgrads = WgradQueue()

    def linear(self, inputs: int, outputs: int, bias: bool, defers: bool = False) -> Linear:
        weight, wgrads = self._empty(outputs, inputs), self._queue(defers)
        return LocalLinear(weight, self._empty(outputs) if bias else None, wgrads)

    def grouped_linear(
        self, experts: int, inputs: int, outputs: int, bias: bool, defers: bool = False
    ) -> GroupedLinear:
        weights = [self._empty(outputs, inputs) for _ in range(experts)]
        biases = [self._empty(outputs) for _ in range(experts * bias)]
        return self._local_experts(weights, biases, defers)

    def run_experts(
        self, experts: Experts, x: Tensor, tokens: TokensPerExpert, any_trains: bool
    ) -> Tensor:
        return experts(x, tokens)

    def describe_experts(self, why_not_grouped: str | None) -> str:
        """For the start-up line on a GPU."""
        if self.has_grouped_mm:
            return "experts: grouped_mm"
        return f"experts: a loop; grouped_mm is not used, {why_not_grouped}"

    def norm(self, size: int, epsilon: float | None = None) -> Norm:
        bias = self._empty(size) if self.model.normalization == "LayerNorm" else None
        return LocalNorm(self._empty(size), bias, self.model, epsilon)

    def attention(self, spec: CoreAttentionSpec, heads: int, groups: int) -> Attention:
        return LocalAttention(spec, self.attention_backends.get(spec, AttentionBackends()))

    def recompute(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        # Dropout seeds itself, so there is no random state to replay.
        out: Tensor = checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)
        return out

    def without_fp8(self) -> Self:
        return self

    def without_weight_cache(self) -> Self:
        return self

    def forward_region(self, is_first_microbatch: bool) -> AbstractContextManager[None]:
        return nullcontext()

    def _local_experts(
        self, weights: Sequence[nn.Parameter], biases: Sequence[nn.Parameter], defers: bool
    ) -> GroupedLinear:
        if self.has_grouped_mm:
            return GroupedMMLinear(weights, biases, self.ops, self._queue(defers))
        return LocalGroupedLinear(weights, biases, self._queue(defers))

    def _queue(self, defers: bool) -> WgradQueue | None:
        return self.wgrads if defers else None

    def _empty(self, *shape: int) -> nn.Parameter:
        return nn.Parameter(torch.empty(shape, dtype=self.dtype, device=self.device))
