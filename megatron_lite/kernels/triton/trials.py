"""Start-up trials: each Triton kernel against plain torch, on this device, at this rank's widths.

A trial runs a few rows forward and backward. It finds a missing compiler or driver, and a kernel
that this GPU or this release of Triton gets wrong, before any weight depends on it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from megatron_lite.config import Config
from megatron_lite.kernels.adam import FlatBuffers, TorchAdam
from megatron_lite.kernels.fused import FusedOps, Residual, VocabShard
from megatron_lite.kernels.gradients import attach_main_grad, main_grad
from megatron_lite.kernels.interface import LinearOutput
from megatron_lite.kernels.libraries import describe_error
from megatron_lite.kernels.norm import LocalNorm
from megatron_lite.kernels.permutation import Permutation
from megatron_lite.kernels.triton import adam
from megatron_lite.kernels.triton.ops import TritonOps
from megatron_lite.spec.kernel_limits import max_add_norm_width

ROWS = 19
# On the norm of the error over that of the result. A 16-bit type gets a few of its roundings.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class _TrialRun:
    """The kernel's or the reference's run of a trial: the same inputs, the reference's in fp32."""

    def __init__(self, config: Config, device: torch.device, is_reference: bool) -> None:
        self.config, self.device, self.is_reference = config, device, is_reference
        self.kernels = TritonOps(config.model, TRIALS)
        self.ops = FusedOps(config.model) if is_reference else self.kernels
        self.dtype: torch.dtype = getattr(torch, config.kernels.dtype)
        self._generator = torch.Generator().manual_seed(0)
        self._inputs: list[Tensor] = []
        self._parameters: list[Tensor] = []

    def draw(self, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=self._generator).to(self.dtype)
        return values.to(self.device, torch.float32 if self.is_reference else self.dtype)

    def input(self, *shape: int) -> Tensor:
        self._inputs.append(self.draw(*shape).requires_grad_())
        return self._inputs[-1]

    def parameter(self, size: int) -> nn.Parameter:
        parameter = nn.Parameter(self.draw(size))
        attach_main_grad(parameter, self.draw(size).float())
        self._parameters.append(parameter)
        return parameter

    def with_gradients(self, *outputs: Tensor) -> list[Tensor]:
        torch.autograd.backward(outputs, [self.draw(*out.shape) for out in outputs])
        grads = [torch.zeros_like(x) if x.grad is None else x.grad for x in self._inputs]
        return [*outputs, *grads, *map(main_grad, self._parameters)]


def _try_add_norm(side: _TrialRun) -> Sequence[Tensor]:
    model = side.config.model
    width, dropout, seed = model.hidden_size, model.hidden_dropout, 2**62 + 1
    shift = side.parameter(width) if model.normalization == "LayerNorm" else None
    norm = LocalNorm(side.parameter(width), shift, model)
    bias = side.parameter(width) if model.mlp_bias or model.projection_bias else None
    update = LinearOutput(side.input(ROWS, width), bias, bias_added=side.config.layout.tp == 1)
    x = Residual(side.input(ROWS, width), update, dropout, seed)
    if side.is_reference and dropout:
        # torch draws other masks, so it is given the kernel's, which must drop the right share.
        ones = LinearOutput(torch.ones(ROWS, width, dtype=side.dtype, device=side.device))
        kept = side.kernels.add(Residual(None, ones, dropout, seed)) != 0
        share = 1 - kept.float().mean().item()
        if abs(share - dropout) > 3 / math.sqrt(kept.numel()):  # six standard deviations or more
            raise ArithmeticError(f"a dropout of {dropout:g} dropped {share:.3f} of the values")
        dropped = side.ops.add(Residual(None, update)) * kept / ((1 - dropout) or 1)
        x = Residual(x.stream, LinearOutput(dropped))
    return side.with_gradients(*side.ops.add_norm(x, norm))


def _try_activation(side: _TrialRun) -> Sequence[Tensor]:
    model = side.config.model
    width = model.ffn_hidden_size // side.config.layout.tp * (1 + model.gated_linear_unit)
    bias = side.parameter(width) if model.mlp_bias else None
    return side.with_gradients(side.ops.activation(LinearOutput(side.input(ROWS, width), bias)))


def _try_qkv(side: _TrialRun) -> Sequence[Tensor]:
    model, tp = side.config.model, side.config.layout.tp
    groups = max(1, model.num_query_groups // tp)
    heads = (model.num_attention_heads // tp, groups, groups)
    width, rotary = sum(heads) * model.kv_channels, None
    if model.position_embedding_type == "rope":
        pairs = math.ceil(int(model.kv_channels * model.rotary_percent) / 2)
        angles = side.draw(ROWS, 1, pairs).float()
        rotary = angles.cos(), angles.sin()
    qkv = LinearOutput(side.input(ROWS, width), side.parameter(width) if model.qkv_bias else None)
    return side.with_gradients(*side.ops.split_qkv(qkv, heads, rotary))


def _try_cross_entropy(side: _TrialRun) -> Sequence[Tensor]:
    """Under tensor parallelism the other ranks are played by copies of this one."""
    tp = side.config.layout.tp
    width = side.config.model.padded_vocab_size // tp

    def all_gather(statistics: Tensor) -> Tensor:
        of_all = statistics.repeat(tp, 1, 1)
        of_all[1:, 1] = 0  # only one rank has the target's logit
        return of_all

    vocab = VocabShard(0, max(1, width - 3), all_gather if tp > 1 else None)
    labels = torch.arange(ROWS, device=side.device) * 7919 % vocab.real_size
    logits, losses = side.draw(ROWS, width) * 4, torch.empty(2, ROWS, device=side.device)
    side.ops.cross_entropy_(logits.clone(), labels, losses[0], vocab, None)
    side.ops.cross_entropy_(logits, labels, losses[1], vocab, 2.0**14)
    return losses, logits


def _try_adam(side: _TrialRun) -> Sequence[Tensor]:
    size, spans = 3 * adam.BLOCK, [slice(0, 2 * adam.BLOCK + 5)]
    main_params, grads, exp_avg, exp_avg_sq = (side.draw(size).float() for _ in range(4))
    exp_avg_sq.square_().add_(0.1)
    model_params = main_params.to(side.dtype, copy=True) if side.dtype.itemsize == 2 else None
    buffers = FlatBuffers(main_params, grads, [exp_avg, exp_avg_sq], model_params, spans)
    update = (TorchAdam if side.is_reference else adam.TritonAdam)(side.config.optimizer, [buffers])
    update(step=3, lr=0.5, weight_decay=0.2, grad_factor=0.7)
    if side.is_reference:
        grads[spans[0]] = 0
    written = main_params if side.is_reference or model_params is None else model_params
    return main_params, grads, exp_avg, exp_avg_sq, written


def _try_moe(side: _TrialRun) -> Sequence[Tensor]:
    """Tokens go to three experts and come back. A fourth expert has no rows."""
    width, choices = side.config.model.hidden_size, side.config.model.moe_router_topk
    choices *= side.config.layout.expert_tp
    slots = torch.arange(ROWS * choices, device=side.device).view(ROWS, choices)
    order = Permutation.sorting(slots * slots // 5 % 3)
    rows = order.permute(side.input(ROWS, width), side.ops) + side.input(ROWS * choices, width)
    out = order.unpermute(rows, side.input(ROWS, choices), side.ops)

    totals, counts = side.draw(3, ROWS, 64).float(), torch.arange(4, device=side.device).flip(0)
    side.ops.add_expert_grads_(totals, side.draw(4, ROWS, 64), counts[:3], counts)
    return [*side.with_gradients(out), totals]


TRIALS: dict[str, Callable[[_TrialRun], Sequence[Tensor]]] = {
    "add-norm": _try_add_norm,
    "activation": _try_activation,
    "qkv": _try_qkv,
    "cross-entropy": _try_cross_entropy,
    "Adam": _try_adam,
    "moe": _try_moe,
}


def find_problem(kernel: str, config: Config, device: torch.device) -> str | None:
    """Why a kernel of `TRIALS` cannot be used here, or None if it can."""
    dtype = getattr(torch, config.kernels.dtype)
    widest = max_add_norm_width(config.model, dtype.itemsize)
    if kernel == "add-norm" and config.model.hidden_size > widest:
        return f"--hidden-size is over its limit of {widest}"
    side = partial(_TrialRun, config, device)
    try:
        with torch.enable_grad():
            actual, expected = TRIALS[kernel](side(False)), TRIALS[kernel](side(True))
        for ours, theirs in zip(actual, expected, strict=True):
            error, size = (ours - theirs).norm().item(), theirs.norm().item()
            # These two round no intermediate value, so their fp32 results are as exact as torch's.
            tolerance = TOLERANCES[ours.dtype if kernel in ("Adam", "cross-entropy") else dtype]
            if not error <= tolerance * size < math.inf:  # also where either is NaN
                return f"its trial differed from torch by {error:.3g} in a result of {size:.3g}"
    except Exception as error:  # Triton, the C compiler and the driver each have their own
        return f"its trial raised {describe_error(error)}"
    return None
