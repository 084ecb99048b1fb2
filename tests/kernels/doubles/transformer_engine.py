"""Transformer Engine's layers and recipes, in plain torch.

FP8 layers keep delayed scales and a cached weight as the real ones do, and round through torch's
own FP8 types.
"""

import enum
import os
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from tests.kernels.doubles.shared import attend_sequence, state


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
        return attend_sequence(q, k, v, self.dropout * self.training, **options).flatten(1)
