"""Transformer Engine's linear layers, experts, norms and attention, in 16 bits or in FP8.

Its modules are built with this rank's own sizes and no process group, so the parallel code around
them is the same as for the local kernels. Arguments are passed by keyword, because their positions
differ between releases.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from types import ModuleType
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from megatron_lite.config import Config
from megatron_lite.kernels.attention.te import (
    TEAttention,
    TEAttentionSupport,
    dot_product_attention,
)
from megatron_lite.kernels.fp8_cache import Fp8WeightCache
from megatron_lite.kernels.fp8_recipe import build_recipe, check_backward_override, check_fp8_shape
from megatron_lite.kernels.interface import (
    Attention,
    Experts,
    GroupedLinear,
    Linear,
    Norm,
    TokensPerExpert,
)
from megatron_lite.kernels.libraries import Unavailable, load
from megatron_lite.kernels.local import LocalKernels
from megatron_lite.kernels.te_grouped_linear import (
    TEFp8GroupedLinear,
    TEGroupedLinear,
    expert_parameters,
    run_padded,
)
from megatron_lite.kernels.te_linear import TEFp8Linear, TELinear
from megatron_lite.spec.core_attention import CoreAttentionSpec


def load_transformer_engine(device: torch.device) -> ModuleType | Unavailable:
    te = load("transformer_engine.pytorch", device)
    if isinstance(te, Unavailable) or hasattr(te, "autocast"):
        return te
    return Unavailable("it is older than release 2.9", broken=True)


class TransformerEngineKernels(LocalKernels):
    """`amax_group` holds the ranks of this pipeline stage, and is None for a stage of one rank."""

    description = "transformer_engine"
    _has_local_products = False

    def __init__(
        self,
        te: ModuleType,
        config: Config,
        device: torch.device,
        amax_group: ProcessGroup | None,
        attention_support: Mapping[CoreAttentionSpec, TEAttentionSupport],
    ) -> None:
        super().__init__(config.model, getattr(torch, config.kernels.dtype), device)
        self._te, self._fp8, self._amax_group = te, config.kernels.fp8, amax_group
        self._seq_length, self._attention_support = config.training.seq_length, attention_support
        self._weight_cache = Fp8WeightCache()
        self._has_tp = config.layout.tp > 1
        self._has_sizes_on_host = config.layout.ep * config.layout.expert_tp > 1
        # A grouped product writes all of its weight gradients in the type of the first.
        grad_dtype = (
            torch.bfloat16 if config.optimizer.main_grads_dtype == "bf16" else torch.float32
        )
        self._discarded_grad = cache(
            lambda shape: torch.zeros(shape, dtype=grad_dtype, device=device)
        )
        if not any(support.dense for support in attention_support.values()):
            self.description += ", local attention"
        if self._fp8:
            self._recipe = build_recipe(te, self._fp8, reduce_amax=amax_group is not None)
            check_backward_override(self._recipe, config.layout)
            self.description += f", FP8 ({self._fp8.format}, {self._fp8.recipe} scaling)"
            if (settings := config.kernels).first_last_layers_bf16:
                self.description += (
                    f" but in the first {settings.num_layers_at_start_in_bf16} and the last "
                    f"{settings.num_layers_at_end_in_bf16} layers"
                )

    def linear(self, inputs: int, outputs: int, bias: bool, defers: bool = False) -> Linear:
        if self._has_local_products:
            return super().linear(inputs, outputs, bias, defers)
        delays_wgrad = self._fp8 is not None and (self._has_tp or defers)
        if self._fp8:
            check_fp8_shape(self._fp8, inputs, outputs)
        module = self._te.Linear(
            in_features=inputs,
            out_features=outputs,
            bias=bias,
            parallel_mode=None,
            fuse_wgrad_accumulation=True,
            delay_wgrad_compute=delays_wgrad,
            init_method=lambda weight: None,  # the weights are drawn or loaded later
            params_dtype=self.dtype,
            device=self.device,
        )
        if not self._fp8:
            return TELinear(module, bias, self._queue(defers))
        self._allocate_scales(module, module.weight.new_zeros(16, inputs))
        return TEFp8Linear(module, bias, self._weight_cache, delays_wgrad, self._queue(defers))

    def grouped_linear(
        self, experts: int, inputs: int, outputs: int, bias: bool, defers: bool = False
    ) -> GroupedLinear:
        if not self._runs_experts:
            return super().grouped_linear(experts, inputs, outputs, bias, defers)
        module = self._te.GroupedLinear(
            num_gemms=experts,
            in_features=inputs,
            out_features=outputs,
            bias=bias,
            parallel_mode=None,
            fuse_wgrad_accumulation=True,
            delay_wgrad_compute=defers,
            init_method=lambda weight: None,
            params_dtype=self.dtype,
            device=self.device,
        )
        wgrads = self._queue(defers)
        if not self._fp8:
            local = self._local_experts(*expert_parameters(module), defers)
            return TEGroupedLinear(module, local, wgrads)
        self._allocate_scales(
            module, module.weight0.new_zeros(16 * experts, inputs), [16] * experts
        )
        return TEFp8GroupedLinear(module, self._weight_cache, self._discarded_grad, wgrads)

    def run_experts(
        self, experts: Experts, x: Tensor, tokens: TokensPerExpert, any_trains: bool
    ) -> Tensor:
        if not self._fp8:
            return experts(x, tokens)
        # The first FP8 layer that has a backward pass reduces the gradients' amaxes at its end.
        # That must be the same layer on all ranks, even on one whose own experts are frozen.
        if any_trains and not x.requires_grad:
            x = x.detach().requires_grad_()
        return run_padded(experts, x, tokens, self._fp8.size_multiple)

    def describe_experts(self, why_not_grouped: str | None) -> str:
        if self._runs_experts:
            return "experts: te.GroupedLinear"
        return super().describe_experts(why_not_grouped)

    @property
    def _runs_experts(self) -> bool:
        """Whether TE runs the experts. Outside FP8, not with biases or if it adds a device sync."""
        if self._has_local_products:
            return False
        adds_a_read = self.has_grouped_mm and not self._has_sizes_on_host
        return self._fp8 is not None or not (adds_a_read or self.model.mlp_bias)

    def norm(self, size: int, epsilon: float | None = None) -> Norm:
        has_bias = self.model.normalization == "LayerNorm"
        module = (self._te.LayerNorm if has_bias else self._te.RMSNorm)(
            normalized_shape=size,
            eps=epsilon or self.model.norm_epsilon,
            zero_centered_gamma=self.model.apply_layernorm_1p,
            dtype=self.dtype,
            device=self.device,
        )
        return TENorm(module, has_bias)

    def attention(self, spec: CoreAttentionSpec, heads: int, groups: int) -> Attention:
        local = super().attention(spec, heads, groups)
        support = self._attention_support.get(spec, TEAttentionSupport())
        if not support.dense:
            return local
        module = dot_product_attention(self._te, spec, heads, groups)
        return TEAttention(module, self._seq_length, None if support.packed else local)

    def recompute(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        # A reentrant checkpoint has no backward pass unless an input requires a gradient. Any
        # weights in `function` would then get none.
        if not any(x.requires_grad for x in inputs):
            return function(*inputs)
        # torch's own checkpoint would run the second pass outside FP8.
        out: Tensor = self._te.checkpoint(function, *inputs, use_reentrant=True)
        return out

    def without_fp8(self) -> Self:
        # Transformer Engine's products would follow the FP8 region around them. Ours cannot.
        kernels = copy.copy(self)
        kernels._fp8, kernels._has_local_products = None, True
        return kernels

    def without_weight_cache(self) -> Self:
        kernels = copy.copy(self)
        kernels._weight_cache = Fp8WeightCache()
        kernels._weight_cache.refresh = None
        return kernels

    @contextmanager
    def forward_region(self, is_first_microbatch: bool) -> Iterator[None]:
        # Evaluation does not use FP8. It would leave its maxima in the amax history that training
        # scales by, and a sample's loss would depend on the others in its batch.
        if not self._fp8 or not torch.is_grad_enabled():
            yield
            return
        self._weight_cache.refresh, self._weight_cache.in_fp8_region = is_first_microbatch, True
        try:
            with self._autocast():
                yield
        finally:
            self._weight_cache.refresh = False  # recomputation reuses the quantised weights
            self._weight_cache.in_fp8_region = False

    def _allocate_scales(self, module: Any, *inputs: object) -> None:
        """A module allocates delayed scales, and joins their updates, in its first forward pass.

        A checkpoint is loaded before that would come. Without gradients nothing is reduced.
        """
        if self._fp8 and self._fp8.recipe == "delayed":
            with torch.no_grad(), self._autocast():
                module(*inputs)
            module.reset_fp8_meta_tensors()

    def _autocast(self) -> AbstractContextManager[None]:
        region: AbstractContextManager[None] = self._te.autocast(
            enabled=True, recipe=self._recipe, amax_reduction_group=self._amax_group
        )
        return region


class TENorm(nn.Module):
    def __init__(self, module: Any, has_bias: bool) -> None:
        super().__init__()
        self.module = module
        self.weight: nn.Parameter = module.weight
        self.bias: nn.Parameter | None = module.bias if has_bias else None

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.module(x)
        return out
