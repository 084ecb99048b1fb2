"""Stand-ins for Transformer Engine, apex and the GPU's attention kernels, in plain torch.

They take only the arguments that `test_signatures.py` finds in the real library, and enforce the
rules that its source does. FP8 layers keep delayed scales and a cached weight as the real ones do,
and round through torch's own FP8 types.
"""

import enum
import importlib.machinery
import json
import os
import sys
from collections import Counter, deque
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from types import ModuleType

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from megatron_lite import cli
from megatron_lite.kernels import choose, libraries
from megatron_lite.kernels.attention import te as te_attention


@dataclass
class State:
    recipe: object = None  # inside a region of FP8
    amax_group: object = None
    fp8_available: bool = True
    is_first_fp8_module: bool = False
    checkpoint_phase: str | None = None  # "first" or "recompute", inside `checkpoint`
    delayed_modules: list = field(default_factory=list)
    # The batch formats for which each of Transformer Engine's fused backends can run.
    te_backends: dict = field(default_factory=lambda: {"FUSED": {"bshd", "thd"}, "FLASH": set()})
    seen: set = field(default_factory=set)
    counts: Counter = field(default_factory=Counter)


state = State()


class Format(enum.Enum):
    E4M3 = enum.auto()
    HYBRID = enum.auto()


@dataclass(kw_only=True)
class DelayedScaling:
    margin: int = 0
    fp8_format: Format = Format.HYBRID
    amax_history_len: int = 1024
    amax_compute_algo: str = "max"
    reduce_amax: bool = True


@dataclass(kw_only=True)
class Float8CurrentScaling:
    fp8_format: Format = Format.HYBRID


@dataclass(kw_only=True)
class Float8BlockScaling:
    fp8_format: Format = Format.E4M3


@dataclass(kw_only=True)
class MXFP8BlockScaling:
    fp8_format: Format = Format.E4M3


def is_fp8_available(*, return_reason=False):
    answer = (state.fp8_available, "Device compute capability 8.9 or higher required.")
    return answer if return_reason else answer[0]


is_mxfp8_available = is_fp8_block_scaling_available = is_fp8_available


@contextmanager
def autocast(*, enabled=True, recipe=None, amax_reduction_group=None):
    assert enabled
    state.is_first_fp8_module, state.amax_group = True, amax_reduction_group
    with _using(recipe):
        yield
    if torch.is_grad_enabled():
        _update_scales("scaling_fwd", recipe)


@contextmanager
def _using(recipe, phase=None):
    before = state.recipe, state.checkpoint_phase
    state.recipe, state.checkpoint_phase = recipe, phase
    try:
        yield
    finally:
        state.recipe, state.checkpoint_phase = before


def _fp8_dtype(recipe, key):
    hybrid_gradient = key == "scaling_bwd" and recipe.fp8_format is Format.HYBRID
    return torch.float8_e5m2 if hybrid_gradient else torch.float8_e4m3fn


def _update_scales(key, recipe):
    """`reduce_and_update_fp8_tensors`: for every module that has run, not only the latest."""
    metas = [module.fp8_meta[key] for module in state.delayed_modules]
    if not metas:
        return
    amaxes = torch.cat([meta.amax_history[0] for meta in metas])
    # As in the real one, no group means every rank, and so a pipeline that gives none hangs.
    if recipe.reduce_amax and dist.is_initialized():
        dist.all_reduce(amaxes, dist.ReduceOp.MAX, group=state.amax_group)
        state.seen.add(f"amax over {dist.get_world_size(state.amax_group)} ranks")
    for meta, amax in zip(metas, amaxes.split([len(m.scale) for m in metas]), strict=True):
        history = meta.amax_history
        history[0] = amax
        if recipe.amax_compute_algo == "max":
            amax = history.amax(dim=0)
        scale = torch.finfo(_fp8_dtype(recipe, key)).max / amax / 2**recipe.margin
        meta.scale.copy_(torch.where((amax > 0) & amax.isfinite(), scale, meta.scale))
        history.copy_(history.roll(-1, 0))
        history[0] = 0


def checkpoint(function, *args, use_reentrant=True):
    assert use_reentrant and any(x.requires_grad for x in args)
    recipe, phases = state.recipe, iter(("first", "recompute"))

    def run(*inputs):
        phase = next(phases)
        if phase == "recompute":  # the real one enters and leaves an autocast of its own
            state.is_first_fp8_module = True
        with _using(recipe, phase):
            out = function(*inputs)
        if phase == "recompute" and recipe:
            _update_scales("scaling_fwd", recipe)
        return out

    state.seen.add("checkpoint")
    return torch.utils.checkpoint.checkpoint(run, *args, use_reentrant=True)


@dataclass
class DelayedScalingRecipeState:
    scale: torch.Tensor
    amax_history: torch.Tensor


class WeightGradStore:
    def __init__(self, delay_wgrad_compute=False):
        self.enabled, self.context = delay_wgrad_compute, deque()

    def put(self, tensor_list, func):
        self.context.append((tensor_list, func))

    def pop(self):
        assert self.enabled
        tensor_list, func = self.context.popleft()
        return func(*tensor_list), tensor_list


class BaseModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.fp8_meta, self.cached_weights, self.stashed_scales = {}, {}, deque()

    def get_fp8_meta_tensors(self):
        states = self.fp8_meta.items()
        return {key: [s.scale.clone(), s.amax_history.clone()] for key, s in states} or None

    def reset_fp8_meta_tensors(self, fp8_meta_tensors=None):
        for key, meta in self.fp8_meta.items():
            scale, amax_history = fp8_meta_tensors[key] if fp8_meta_tensors else (1, 0)
            meta.scale[:], meta.amax_history[:] = scale, amax_history

    @contextmanager
    def prepare_forward(self, inp, num_gemms=1):
        if isinstance(state.recipe, DelayedScaling) and not self.fp8_meta:
            state.delayed_modules.append(self)
            for key, count in (("scaling_fwd", 3 * num_gemms), ("scaling_bwd", 2 * num_gemms)):
                history = torch.zeros(state.recipe.amax_history_len, count, device=inp.device)
                self.fp8_meta[key] = DelayedScalingRecipeState(history[0] + 1, history)
        meta = self.fp8_meta.get("scaling_fwd") if state.recipe else None
        if meta and state.checkpoint_phase == "first":
            self.stashed_scales.append(
                DelayedScalingRecipeState(*map(torch.clone, vars(meta).values()))
            )
        if meta and state.checkpoint_phase == "recompute":  # with the scales of the first pass
            self.fp8_meta["scaling_fwd"] = self.stashed_scales.popleft()
        yield
        if meta:
            self.fp8_meta["scaling_fwd"] = meta

    def quantize_weight(self, weight, is_first_microbatch, gemm=0):
        if is_first_microbatch is False and gemm in self.cached_weights:
            return self.cached_weights[gemm]
        weight = self.quantize(weight, state.recipe, "scaling_fwd", 3 * gemm + 1)
        state.counts["weights quantised"] += 1
        if is_first_microbatch is not None:
            self.cached_weights[gemm] = weight
        return weight

    def quantize(self, x, recipe, key, slot):
        """Round to FP8 and back. Every recipe but the delayed one scales by the tensor itself."""
        if not x.numel():
            return x
        dtype, amax = _fp8_dtype(recipe, key), x.abs().max().float()
        largest = torch.finfo(dtype).max
        if meta := self.fp8_meta.get(key):
            scale = meta.scale[slot].clone()
            meta.amax_history[0, slot] = meta.amax_history[0, slot].maximum(amax)
        else:
            scale = largest / amax.clamp(min=1e-30)
        return ((x.float() * scale).clamp(-largest, largest).to(dtype).float() / scale).to(x.dtype)


class Linear(BaseModule):
    def __init__(
        self,
        *,
        in_features,
        out_features,
        fuse_wgrad_accumulation=False,
        init_method=None,
        bias=True,
        params_dtype=None,
        parallel_mode=None,
        device="cuda",
        delay_wgrad_compute=False,
    ):
        super().__init__()
        assert parallel_mode is None and fuse_wgrad_accumulation
        like = {"dtype": params_dtype, "device": device}
        self.weight = nn.Parameter(torch.full((out_features, in_features), torch.nan, **like))
        init_method(self.weight)
        self.bias = nn.Parameter(torch.zeros(out_features, **like)) if bias else torch.empty(0)
        self.wgrad_store = WeightGradStore(delay_wgrad_compute)

    def forward(self, inp, is_first_microbatch=None):
        assert inp.dtype == self.weight.dtype
        if inp.any():  # not the pass that allocates the scales
            state.seen.add(f"linear in {'training' if self.training else 'eval'}: {state.recipe}")
        bias = self.bias if self.bias.numel() else None
        assert not state.recipe or all(n % 16 == 0 for n in (*inp.shape, *self.weight.shape))
        with self.prepare_forward(inp):
            return _Linear.apply(self.weight, inp, bias, self, is_first_microbatch)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight, x, bias, module, is_first_microbatch):
        ctx.module, ctx.recipe, ctx.overwrites = module, state.recipe, is_first_microbatch
        ctx.has_bias, ctx.updates_scales = bias is not None, False
        if ctx.recipe:
            x = module.quantize(x, ctx.recipe, "scaling_fwd", 0)
            weight = module.quantize_weight(weight, is_first_microbatch)
            if any(ctx.needs_input_grad) and state.checkpoint_phase != "first":
                ctx.updates_scales, state.is_first_fp8_module = state.is_first_fp8_module, False
        ctx.save_for_backward(x if ctx.needs_input_grad[0] else None, weight)
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx, grad):
        (x, weight), module = ctx.saved_tensors, ctx.module
        needs_wgrad, needs_dgrad = ctx.needs_input_grad[:2]
        # In FP8 the bias gradient comes with the cast, and otherwise only with the wgrad product.
        bias_grad = grad.sum(dim=0) if ctx.recipe and ctx.has_bias else None
        if ctx.recipe:
            grad = module.quantize(grad, ctx.recipe, "scaling_bwd", 0)
        dgrad = grad @ weight if needs_dgrad else None

        def wgrad_gemm(x, dy):
            total = module.weight.main_grad
            total.addmm_(dy.T.to(total.dtype), x.to(total.dtype), beta=0 if ctx.overwrites else 1)
            return total, dy.sum(dim=0) if ctx.has_bias and not ctx.recipe else None

        if needs_wgrad and module.wgrad_store.enabled:
            module.wgrad_store.put([x, grad], wgrad_gemm)
        elif needs_wgrad:
            by_product = wgrad_gemm(x, grad)[1]
            bias_grad = by_product if bias_grad is None else bias_grad
        if ctx.updates_scales:
            _update_scales("scaling_bwd", ctx.recipe)
        return None, dgrad, bias_grad, None, None


class GroupedLinear(BaseModule):
    def __init__(
        self,
        *,
        num_gemms,
        in_features,
        out_features,
        fuse_wgrad_accumulation=False,
        init_method=None,
        bias=True,
        params_dtype=None,
        parallel_mode=None,
        device="cuda",
        delay_wgrad_compute=False,
    ):
        super().__init__()
        assert parallel_mode is None and fuse_wgrad_accumulation
        self.num_gemms, self.use_bias = num_gemms, bias
        self.wgrad_store = WeightGradStore(delay_wgrad_compute)
        for n in range(num_gemms):
            weight = torch.full((out_features, in_features), torch.nan, dtype=params_dtype)
            init_method(weight)
            setattr(self, f"weight{n}", nn.Parameter(weight.to(device)))
            zeros = torch.zeros(out_features * bias, dtype=params_dtype, device=device)
            setattr(self, f"bias{n}", nn.Parameter(zeros) if bias else zeros)

    def forward(self, inp, m_splits, is_first_microbatch=None):
        assert inp.dtype == self.weight0.dtype and all(type(n) is int for n in m_splits)
        assert len(m_splits) == self.num_gemms and sum(m_splits) == len(inp) > 0
        if state.recipe:
            multiple = 32 if isinstance(state.recipe, MXFP8BlockScaling) else 16
            assert all(n % multiple == 0 for n in (*m_splits, *self.weight0.shape))
        if inp.any():
            recipe = type(state.recipe).__name__
            state.seen.add(f"experts in {'training' if self.training else 'eval'}: {recipe}")
        kinds = ("weight", "bias")
        tensors = [getattr(self, f"{kind}{n}") for kind in kinds for n in range(self.num_gemms)]
        with self.prepare_forward(inp, self.num_gemms):
            return _GroupedLinear.apply(inp, m_splits, self, is_first_microbatch, *tensors)


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inp, m_splits, module, is_first_microbatch, *tensors):
        weights, biases = tensors[: len(m_splits)], tensors[len(m_splits) :]
        ctx.module, ctx.recipe, ctx.overwrites = module, state.recipe, is_first_microbatch
        ctx.m_splits, ctx.weights, ctx.updates_scales = m_splits, weights, False
        ctx.needs_wgrad = weights[0].requires_grad  # the first speaks for all
        xs = inp.split(m_splits)
        if ctx.recipe:
            xs = [module.quantize(x, ctx.recipe, "scaling_fwd", 3 * n) for n, x in enumerate(xs)]
            weights = [
                module.quantize_weight(w, is_first_microbatch, n) for n, w in enumerate(weights)
            ]
            has_backward = inp.requires_grad or ctx.needs_wgrad or biases[0].requires_grad
            if has_backward and state.checkpoint_phase != "first":
                ctx.updates_scales, state.is_first_fp8_module = state.is_first_fp8_module, False
        ctx.save_for_backward(*xs, *weights)
        products = zip(xs, weights, biases, strict=True)
        return torch.cat([F.linear(x, w, b if module.use_bias else None) for x, w, b in products])

    @staticmethod
    def backward(ctx, grad):
        count, module, saved = len(ctx.m_splits), ctx.module, ctx.saved_tensors
        dgrads, bias_grads, dys, delays = [], [], [], module.wgrad_store.enabled
        for n, dy in enumerate(grad.split(ctx.m_splits)):
            has_bias_grad = module.use_bias and (ctx.recipe or (ctx.needs_wgrad and not delays))
            bias_grads.append(dy.sum(dim=0) if has_bias_grad else None)
            if ctx.recipe:
                dy = module.quantize(dy, ctx.recipe, "scaling_bwd", 2 * n)
            dgrads.append(dy @ saved[count + n])
            dys.append(dy)

        def wgrad_gemm(xs, dys, totals):
            for x, dy, total in zip(xs, dys, totals, strict=True):
                total.addmm_(dy.T.to(total.dtype), x.to(total.dtype), beta=int(not ctx.overwrites))

        if ctx.needs_wgrad:
            tensors = [saved[:count], dys, [weight.main_grad for weight in ctx.weights]]
            if delays:
                module.wgrad_store.put(tensors, wgrad_gemm)
            else:
                wgrad_gemm(*tensors)
        if ctx.updates_scales:
            _update_scales("scaling_bwd", ctx.recipe)
        return torch.cat(dgrads), None, None, None, *[None] * count, *bias_grads


class RMSNorm(nn.Module):
    def __init__(
        self, *, normalized_shape, eps=1e-5, zero_centered_gamma=False, device=None, dtype=None
    ):
        super().__init__()
        self.eps, self.offset = eps, int(zero_centered_gamma)
        self.weight = nn.Parameter(torch.ones(normalized_shape, device=device, dtype=dtype))

    def forward(self, input):
        return F.rms_norm(input, self.weight.shape, self.weight + self.offset, self.eps)


class LayerNorm(nn.Module):
    def __init__(
        self, *, normalized_shape, eps=1e-5, zero_centered_gamma=False, device=None, dtype=None
    ):
        super().__init__()
        self.eps, self.offset = eps, int(zero_centered_gamma)
        self.weight = nn.Parameter(torch.ones(normalized_shape, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.zeros_like(self.weight))

    def forward(self, input):
        gain = self.weight + self.offset
        return F.layer_norm(input, gain.shape, gain, self.bias, self.eps)


class DotProductAttention(nn.Module):
    def __init__(
        self,
        *,
        num_attention_heads,
        kv_channels,
        num_gqa_groups=None,
        attention_dropout=0.0,
        qkv_format="sbhd",
        attn_mask_type="causal",
        window_size=None,
        softcap=0.0,
        softmax_scale=None,
        softmax_type="vanilla",
    ):
        super().__init__()
        assert window_size is None or window_size[1] == 0
        self.options = {"scale": softmax_scale, "window": window_size and window_size[0]}
        self.softcap, self.softmax_type = softcap, softmax_type
        learns = softmax_type == "learnable"
        self.softmax_offset = nn.Parameter(torch.zeros(num_attention_heads)) if learns else None
        self.heads, self.groups = num_attention_heads, num_gqa_groups or num_attention_heads
        self.size, self.v_size = (kv_channels,) * 2 if type(kv_channels) is int else kv_channels
        self.dropout = attention_dropout
        self.format, self.mask = qkv_format, attn_mask_type

    def forward(
        self,
        query_layer,
        key_layer,
        value_layer,
        *,
        qkv_format=None,
        cu_seqlens_q=None,
        cu_seqlens_kv=None,
        max_seqlen_q=None,
        max_seqlen_kv=None,
        attn_mask_type=None,
    ):
        q, k, v = inputs = (query_layer, key_layer, value_layer)
        layout = (qkv_format or self.format, attn_mask_type or self.mask)
        assert q.shape[-2:] == (self.heads, self.size) and q.dtype == k.dtype == v.dtype
        assert (*k.shape[-2:], *v.shape[-2:]) == (self.groups, self.size, self.groups, self.v_size)
        assert [n / self.size for n in k.stride()[:-1]] == [
            n / self.v_size for n in v.stride()[:-1]
        ]
        assert all(x.is_contiguous() for x in inputs)
        backend = self._choose_backend(layout[0])
        if q.any():  # not the trial at start-up
            state.seen |= {layout[0], f"{layout[0]} on {backend}"}
        if layout == ("bshd", "causal"):
            assert q.ndim == 4
            return torch.stack([self._attend(*row) for row in zip(q, k, v, strict=True)])

        assert layout == ("thd", "padding_causal") and q.ndim == 3
        assert cu_seqlens_q.dtype == torch.int32 and torch.equal(cu_seqlens_q, cu_seqlens_kv)
        spans = list(pairwise(cu_seqlens_q.tolist()))
        assert type(max_seqlen_q) is type(max_seqlen_kv) is int
        assert max_seqlen_q == max_seqlen_kv >= max(stop - start for start, stop in spans)
        return torch.cat([self._attend(*(x[a:b] for x in inputs)) for a, b in spans])

    def _choose_backend(self, qkv_format):
        able = [name for name, formats in state.te_backends.items() if qkv_format in formats]
        lacking = {"FUSED": self.softcap, "FLASH": self.softmax_type != "vanilla"}
        for name in (*(name for name in able if not lacking[name]), "UNFUSED"):
            if int(os.environ.get(f"NVTE_{name}_ATTN", "1")):
                return name
        raise ValueError("No dot product attention backend is available for the provided inputs.")

    def _attend(self, q, k, v):
        options = self.options | {"softcap": self.softcap, "sinks": self.softmax_offset}
        return _attend(q, k, v, self.dropout * self.training, **options).flatten(1)


def _attend(q, k, v, dropout, generator=None, scale=None, window=None, softcap=0.0, sinks=None):
    """One sequence, as [tokens, heads, head size]."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k.float()) * (scale or q.shape[-1] ** -0.5)
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    seen = (
        torch.ones_like(scores, dtype=torch.bool)
        .tril()
        .triu(-len(q) if window is None else -window)
    )
    scores = scores.masked_fill(~seen, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float()[:, None, None].expand(-1, len(q), 1)], dim=-1)
    weights = scores.softmax(-1)[..., : len(q)]
    if dropout:
        kept = torch.rand(weights.shape, generator=generator, device=q.device) >= dropout
        weights = weights * kept / (1 - dropout)
    return torch.einsum("hqk,khd->qhd", weights, v.float()).to(q.dtype)


def _attend_packed(q, k, v, cu_seqlens, max_seqlen, dropout=0.0, seed=0, **options):
    """With the checks of flash attention's `mha_varlen_fwd`."""
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.bfloat16, torch.float16)
    assert cu_seqlens.dtype == torch.int32 and all(x.stride(-1) == 1 for x in (q, k, v))
    assert q.shape[-1] == k.shape[-1] == v.shape[-1]
    assert q.shape[-1] % 8 == 0 and q.shape[-1] <= 256 and q.shape[1] % k.shape[1] == 0
    spans = list(pairwise(cu_seqlens.tolist()))
    assert spans[-1][1] == len(q) and max_seqlen >= max(stop - start for start, stop in spans)
    generator = torch.Generator().manual_seed(int(seed))
    sequences = ((q[a:b], k[a:b], v[a:b]) for a, b in spans)
    return torch.cat([_attend(*each, dropout, generator, **options) for each in sequences])


def flash_attn_varlen_func(
    q,
    k,
    v,
    *,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    deterministic=False,
    _sinks=None,
):
    """FlashAttention-3's."""
    assert causal and cu_seqlens_q is cu_seqlens_k and max_seqlen_q == max_seqlen_k
    state.counts["deterministic " * deterministic + "newer flash"] += 1
    options = _flash_options(softmax_scale, *window_size) | {"sinks": _sinks}
    return _attend_packed(q, k, v, cu_seqlens_q, max_seqlen_q, softcap=softcap, **options)


def _flash_options(scale=None, window_size_left=-1, window_size_right=-1):
    assert window_size_right == (0 if window_size_left >= 0 else -1)
    return {"scale": scale, "window": window_size_left if window_size_left >= 0 else None}


def flash_attn_4_varlen_func(*qkv, learnable_sink=None, **options):
    return flash_attn_varlen_func(*qkv, _sinks=learnable_sink, **options), None


def _draw_seed(dropout):
    return torch.randint(2**62, ()) if dropout else torch.tensor(0)


def _gradients(attend, grad, *qkv):
    # An operator's kernel runs with autograd switched off in the dispatcher.
    autograd = torch._C.DispatchKey.AutogradFunctionality
    with torch._C._SetExcludeDispatchKeyGuard(autograd, False), torch.enable_grad():
        qkv = [x.detach().requires_grad_() for x in qkv]
        return torch.autograd.grad(attend(*qkv), qkv, grad)


def _flash_forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug_mask, **named):
    assert causal and not debug_mask and torch.equal(cu_q, cu_k) and max_q == max_k
    state.counts["flash 2"] += 1
    seed = _draw_seed(dropout)
    out = _attend_packed(q, k, v, cu_q, max_q, dropout, seed, **_flash_options(**named))
    return out, torch.empty(q.shape[1], len(q)), seed, torch.empty(()), torch.empty(0)


def _flash_backward(
    grad, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, dropout, causal, seed, _, **named
):
    def attend(*qkv):
        return _attend_packed(*qkv, cu_q, max_q, dropout, seed, **_flash_options(**named))

    return _gradients(attend, grad, q, k, v)


def _attend_dense(q, k, v, dropout, seed, scale):
    batch, _, length, _ = q.shape
    qkv = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
    cu_seqlens = torch.arange(batch + 1, dtype=torch.int32) * length
    out = _attend_packed(*qkv, cu_seqlens, length, dropout, seed, scale=scale)
    return out.unflatten(0, (batch, length)).transpose(1, 2)


def _cudnn_forward(q, k, v, bias, compute_log_sumexp, dropout, causal, scale=None):
    assert causal and bias is None
    state.counts["cudnn"] += 1
    seed, length = _draw_seed(dropout), q.shape[2]
    lse = torch.empty(q.shape[:3] if compute_log_sumexp else 0)
    out = _attend_dense(q, k, v, dropout, seed, scale)
    cu_q, cu_k, offset, debug_mask = (torch.empty(0) for _ in range(4))
    return out, lse, cu_q, cu_k, length, length, seed, offset, debug_mask


def _cudnn_backward(grad, q, k, v, out, lse, seed, *others, scale=None):
    assert lse.numel()
    *_, dropout, _ = others
    return _gradients(lambda *qkv: _attend_dense(*qkv, dropout, seed, scale), grad, q, k, v)


@cache
def _register_cpu_kernels():
    """For torch's CUDA-only operators, whose schemas and autograd formulas stay the real ones."""
    library = torch.library.Library("aten", "IMPL", "CPU")
    library.impl("_flash_attention_forward", _flash_forward)
    library.impl("_flash_attention_backward", _flash_backward)
    library.impl("_scaled_dot_product_cudnn_attention", _cudnn_forward)
    library.impl("_scaled_dot_product_cudnn_attention_backward", _cudnn_backward)
    return library


def multi_tensor_adam(
    chunk_size,
    noop,
    lists,
    lr,
    beta1,
    beta2,
    eps,
    step,
    adam_w_mode,
    bias_correction,
    weight_decay,
    /,
):
    assert noop.dtype == torch.int32 and not noop.any() and chunk_size == 65536
    assert adam_w_mode == bias_correction == 1 and type(step) is int
    state.seen.add("adam")
    for grad, weight, mean, square in zip(*lists, strict=True):
        assert grad.numel() and grad.dtype == weight.dtype == mean.dtype == torch.float32
        mean.lerp_(grad, 1 - beta1)
        square.lerp_(grad * grad, 1 - beta2)
        update = mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + eps)
        weight -= lr * (update + weight_decay * weight)


def fused_layer_norm_affine(input, weight, bias, normalized_shape, eps=1e-6):
    state.seen.add("apex LayerNorm")
    return F.layer_norm(input, normalized_shape, weight, bias, eps)


def fused_rms_norm_affine(input, weight, normalized_shape, eps=1e-6):
    state.seen.add("apex RMSNorm")
    return F.rms_norm(input, normalized_shape, weight, eps)


TRANSFORMER_ENGINE = {
    "transformer_engine.pytorch": """
        Linear GroupedLinear LayerNorm RMSNorm DotProductAttention autocast checkpoint
        is_fp8_available is_mxfp8_available is_fp8_block_scaling_available""",
    "transformer_engine.pytorch.optimizers": "multi_tensor_adam",
    "transformer_engine.common.recipe": """
        Format DelayedScaling Float8CurrentScaling Float8BlockScaling MXFP8BlockScaling""",
}
APEX = {
    "amp_C": "multi_tensor_adam",
    "fused_layer_norm_cuda": "",
    "apex.normalization.fused_layer_norm": "fused_layer_norm_affine fused_rms_norm_affine",
}
FLASH_ATTENTION_3 = {"flash_attn_interface": "flash_attn_varlen_func"}
FLASH_ATTENTION_4 = {"flash_attn.cute.interface": "flash_attn_varlen_func=flash_attn_4_varlen_func"}


def install(monkeypatch, *wanted):
    """Make these libraries importable and the others not, and let the CPU pass for a GPU."""
    monkeypatch.setattr(libraries, "runs_nvidia_kernels", lambda device: True)
    monkeypatch.setattr(choose, "runs_triton", lambda device: False)
    monkeypatch.setitem(globals(), "state", State())
    for backend in ("FLASH", "FUSED", "UNFUSED"):
        monkeypatch.setenv(f"NVTE_{backend}_ATTN", "1")
    for library in (TRANSFORMER_ENGINE, APEX, FLASH_ATTENTION_3, FLASH_ATTENTION_4):
        for name, members in library.items():
            module = None
            if library in wanted:
                module = ModuleType(name)
                module.__spec__ = importlib.machinery.ModuleSpec(name, None)
                for names in (member.split("=") for member in members.split()):
                    setattr(module, names[0], globals()[names[-1]])
            monkeypatch.setitem(sys.modules, name, module)


def install_gpu_attention(monkeypatch, capability=(9, 0), flash=True, cudnn=True):
    """After `install`: give the device torch's flash and cuDNN attention."""
    _register_cpu_kernels()
    monkeypatch.setattr(libraries, "compute_capability", lambda device: capability)
    monkeypatch.setattr(torch.backends.cuda, "can_use_flash_attention", lambda params: flash)
    monkeypatch.setattr(torch.backends.cuda, "can_use_cudnn_attention", lambda params: cudnn)


def install_flex_attention(monkeypatch):
    """torch's real flex attention, traced but not fused, which needs no GPU for its backward."""
    from megatron_lite.kernels.attention import flex as flex_attention

    monkeypatch.setattr(flex_attention.flex, "_validate_device", lambda *qkv: None)
    monkeypatch.setattr(flex_attention, "COMPILER_BACKEND", "aot_eager")
    monkeypatch.setattr(flex_attention, "_compiled", cache(flex_attention._compiled.__wrapped__))


@dataclass(frozen=True)
class With:
    """A `main` for `launch` that installs these libraries' doubles, and prints what they saw."""

    libraries: list

    def __call__(self, argv):
        install(pytest.MonkeyPatch(), *self.libraries)
        # The double does take float32, in which it can be held closely to `local`.
        te_attention.ATTENTION_DTYPES += ("float32",)
        code = cli.main(argv)
        seen = state.seen | {f"{count} {what}" for what, count in state.counts.items()}
        os.write(1, f"\nseen: {json.dumps(sorted(seen))}\n".encode())
        return code
