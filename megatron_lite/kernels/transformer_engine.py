"""Transformer Engine's linears, norms and attention, in 16 bits or in FP8.

Its modules are built with this rank's own sizes and know nothing of the other ranks, so the
parallel code around them is the same as under `local`. Arguments go by keyword, because their
positions have moved between releases.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from megatron_lite.config import Config, Fp8Config
from megatron_lite.errors import ConfigError
from megatron_lite.kernels.interface import Attention, Linear, Norm, PackedSeqParams, TPComm
from megatron_lite.kernels.libraries import Unavailable, load
from megatron_lite.kernels.local import Fuse, LocalKernels

# Release 2.9 has no float32 backend for packed batches.
ATTENTION_DTYPES = (torch.bfloat16, torch.float16)


def load_transformer_engine(device: torch.device) -> ModuleType | Unavailable:
    te = load("transformer_engine.pytorch", device)
    if isinstance(te, Unavailable) or hasattr(te, "autocast"):
        return te
    return Unavailable("it is older than release 2.9", broken=True)


class TransformerEngineKernels(LocalKernels):
    """`amax_group` is the ranks of this pipeline stage, or None where it has only this one."""

    description = "transformer_engine"

    def __init__(
        self,
        te: ModuleType,
        config: Config,
        device: torch.device,
        fuse: Fuse,
        amax_group: ProcessGroup | None,
    ) -> None:
        super().__init__(config.model, getattr(torch, config.kernels.dtype), device, fuse)
        self._te, self._fp8, self._amax_group = te, config.kernels.fp8, amax_group
        self._seq_length = config.training.seq_length
        if self.dtype not in ATTENTION_DTYPES:
            self.description += ", local attention"
        if self._fp8:
            self._recipe = _recipe(te, self._fp8, reduce_amax=amax_group is not None)
            self.description += f", FP8 ({self._fp8.format}, {self._fp8.recipe} scaling)"

    def linear(self, inputs: int, outputs: int, bias: bool) -> Linear:
        if self._fp8:
            _check_fp8_shape(self._fp8, inputs, outputs)
        module = self._te.Linear(
            in_features=inputs,
            out_features=outputs,
            bias=bias,
            parallel_mode=None,
            fuse_wgrad_accumulation=True,
            init_method=lambda weight: None,  # the weights are drawn or loaded later
            params_dtype=self.dtype,
            device=self.device,
        )
        return _Linear(module, bias)

    def norm(self, size: int) -> Norm:
        has_bias = self.model.normalization == "LayerNorm"
        module = (self._te.LayerNorm if has_bias else self._te.RMSNorm)(
            normalized_shape=size,
            eps=self.model.norm_epsilon,
            zero_centered_gamma=self.model.apply_layernorm_1p,
            dtype=self.dtype,
            device=self.device,
        )
        return _Norm(module, has_bias)

    def attention(self, heads: int, groups: int) -> Attention:
        if self.dtype not in ATTENTION_DTYPES:
            return super().attention(heads, groups)
        # With no tracker of random states, its dropout draws from the generator that we seed.
        module = self._te.DotProductAttention(
            num_attention_heads=heads,
            kv_channels=self.model.kv_channels,
            num_gqa_groups=groups,
            attention_dropout=self.model.attention_dropout,
            qkv_format="bshd",
            attn_mask_type="causal",
        )
        return _Attention(module, self._seq_length)

    def recompute(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        # torch's own checkpoint would run the second pass outside FP8.
        out: Tensor = self._te.checkpoint(function, *inputs, use_reentrant=True)
        return out

    def forward_region(self) -> AbstractContextManager[None]:
        # Evaluation stays out of FP8. It would leave its maxima in the history that training
        # scales by, and a sample's loss would depend on the others in its batch.
        if not self._fp8 or not torch.is_grad_enabled():
            return nullcontext()
        region: AbstractContextManager[None] = self._te.autocast(
            enabled=True, recipe=self._recipe, amax_reduction_group=self._amax_group
        )
        return region


class _Linear(nn.Module):
    def __init__(self, module: Any, has_bias: bool) -> None:
        super().__init__()
        self.module = module
        self.weight: nn.Parameter = module.weight
        self.bias: nn.Parameter | None = module.bias if has_bias else None  # else an empty tensor

    def forward(self, x: Tensor, tp_comm: TPComm | None = None) -> Tensor:
        whole = tp_comm.copy_to_tp_region(x) if tp_comm else x
        with _gathering_again(whole, x, tp_comm):
            # `is_first_microbatch` is left out: it would overwrite `main_grad`, not add to it.
            out: Tensor = self.module(whole)
        return out


def _gathering_again(
    whole: Tensor, part: Tensor, tp_comm: TPComm | None
) -> AbstractContextManager[None]:
    """Under sequence parallelism, keep this rank's slice for backward in place of all tokens."""
    if tp_comm is None or len(whole) == len(part):
        return nullcontext()
    address, shape, part = whole.data_ptr(), whole.shape, part.detach()

    def pack(saved: Tensor) -> Tensor | None:
        is_input = type(saved) is Tensor and (saved.data_ptr(), saved.shape) == (address, shape)
        return None if is_input else saved.detach()

    return torch.autograd.graph.saved_tensors_hooks(
        pack, lambda packed: tp_comm.all_gather(part) if packed is None else packed
    )


class _Norm(nn.Module):
    def __init__(self, module: Any, has_bias: bool) -> None:
        super().__init__()
        self.module = module
        self.weight: nn.Parameter = module.weight
        self.bias: nn.Parameter | None = module.bias if has_bias else None

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.module(x)
        return out


class _Attention(nn.Module):
    def __init__(self, module: Any, seq_length: int) -> None:
        super().__init__()
        self.module, self.seq_length = module, seq_length

    def forward(
        self, q_THD: Tensor, k_TGD: Tensor, v_TGD: Tensor, packed: PackedSeqParams
    ) -> Tensor:
        # It guesses the layout from strides, even those of a dimension of one token.
        inputs = [x.reshape(-1).view(x.shape) for x in (q_THD, k_TGD, v_TGD)]
        # cuDNN builds a plan for each dense shape, so only the one that recurs is run as such.
        if set(packed.lengths) == {self.seq_length}:
            out_BSF: Tensor = self.module(*(x.unflatten(0, (-1, self.seq_length)) for x in inputs))
            return out_BSF.flatten(0, 1)
        out_TF: Tensor = self.module(
            *inputs,
            qkv_format="thd",
            attn_mask_type="padding_causal",
            cu_seqlens_q=packed.cu_seqlens,
            cu_seqlens_kv=packed.cu_seqlens,
            max_seqlen_q=packed.max_seqlen,  # known on the host, or each call would wait for it
            max_seqlen_kv=packed.max_seqlen,
        )
        return out_TF


def _recipe(te: ModuleType, fp8: Fp8Config, reduce_amax: bool) -> object:
    is_available = {
        "blockwise": te.is_fp8_block_scaling_available,
        "mxfp8": te.is_mxfp8_available,
    }.get(fp8.recipe, te.is_fp8_available)
    available, reason = is_available(return_reason=True)
    if not available:
        raise ConfigError(
            f"--fp8-recipe {fp8.recipe} cannot run on this GPU: {reason.rstrip('.')}. Choose "
            "another recipe, or leave --fp8-format out."
        )
    recipes = import_module("transformer_engine.common.recipe")
    fp8_format = recipes.Format[fp8.format.upper()]
    if fp8.recipe == "delayed":
        return recipes.DelayedScaling(
            fp8_format=fp8_format,
            margin=fp8.margin,
            amax_history_len=fp8.amax_history_len,
            amax_compute_algo=fp8.amax_compute_algo,
            reduce_amax=reduce_amax,  # with no group it means all ranks, which hangs a pipeline
        )
    stateless = {
        "tensorwise": recipes.Float8CurrentScaling,
        "blockwise": recipes.Float8BlockScaling,
        "mxfp8": recipes.MXFP8BlockScaling,
    }
    return stateless[fp8.recipe](fp8_format=fp8_format)


def _check_fp8_shape(fp8: Fp8Config, inputs: int, outputs: int) -> None:
    multiple = 32 if fp8.recipe == "mxfp8" else 16
    if inputs % multiple or outputs % multiple:
        raise ConfigError(
            f"--fp8-recipe {fp8.recipe} needs each rank's matrices to measure multiples of "
            f"{multiple}, but one is {outputs} x {inputs}. Change --hidden-size, --ffn-hidden-size "
            "or --tensor-model-parallel-size, or leave --fp8-format out."
        )
