"""Stand-ins for Transformer Engine and apex, which compute on any device in plain torch.

They take only the arguments that `test_signatures.py` finds in the real library, and enforce the
rules that its source does. They do not round to FP8; they note where FP8 was switched on.
"""

import enum
import importlib.machinery
import sys
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from types import ModuleType

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from megatron_lite.kernels import libraries


@dataclass
class State:
    recipe: object = None  # inside a region of FP8
    fp8_available: bool = True
    seen: set = field(default_factory=set)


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
    with _using(recipe if enabled else None):
        yield
    # As in the real one, no group means every rank, and so a pipeline that gives none hangs.
    if enabled and getattr(recipe, "reduce_amax", False) and dist.is_initialized():
        members = torch.ones((), device="cuda" if dist.get_backend() == "nccl" else "cpu")
        dist.all_reduce(members, group=amax_reduction_group)
        state.seen.add(f"amax over {members:.0f} ranks")


@contextmanager
def _using(recipe):
    before, state.recipe = state.recipe, recipe
    try:
        yield
    finally:
        state.recipe = before


def checkpoint(function, *args, use_reentrant=True):
    assert use_reentrant and any(x.requires_grad for x in args)
    recipe = state.recipe

    def run(*inputs):
        with _using(recipe):
            return function(*inputs)

    state.seen.add("checkpoint")
    return torch.utils.checkpoint.checkpoint(run, *args, use_reentrant=True)


class Linear(nn.Module):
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
    ):
        super().__init__()
        assert parallel_mode is None and fuse_wgrad_accumulation
        like = {"dtype": params_dtype, "device": device}
        self.weight = nn.Parameter(torch.full((out_features, in_features), torch.nan, **like))
        init_method(self.weight)
        self.bias = nn.Parameter(torch.zeros(out_features, **like)) if bias else torch.empty(0)

    def forward(self, inp):
        assert inp.dtype == self.weight.dtype
        assert not state.recipe or all(size % 16 == 0 for size in (*inp.shape, *self.weight.shape))
        state.seen.add(f"linear in {'training' if self.training else 'eval'}: {state.recipe}")
        out = _Product.apply(inp, self.weight)
        return out + self.bias if self.bias.numel() else out


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        ctx.main_grad = lambda: weight.main_grad
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        ctx.main_grad().add_(grad.T @ x)
        return grad @ weight, None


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
    ):
        super().__init__()
        self.heads, self.groups = num_attention_heads, num_gqa_groups or num_attention_heads
        self.size, self.dropout = kv_channels, attention_dropout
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
        assert k.shape[-2:] == v.shape[-2:] == (self.groups, self.size)
        assert k.stride() == v.stride() and all(x.is_contiguous() for x in inputs)
        state.seen.add(layout[0])
        if layout == ("bshd", "causal"):
            assert q.ndim == 4
            return torch.stack([self._attend(*row) for row in zip(q, k, v, strict=True)])

        assert layout == ("thd", "padding_causal") and q.ndim == 3
        assert cu_seqlens_q.dtype == torch.int32 and torch.equal(cu_seqlens_q, cu_seqlens_kv)
        spans = list(pairwise(cu_seqlens_q.tolist()))
        assert type(max_seqlen_q) is type(max_seqlen_kv) is int
        assert max_seqlen_q == max_seqlen_kv >= max(stop - start for start, stop in spans)
        return torch.cat([self._attend(*(x[a:b] for x in inputs)) for a, b in spans])

    def _attend(self, q, k, v):
        k, v = (x.repeat_interleave(self.heads // self.groups, dim=1) for x in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q, k) / self.size**0.5
        future = torch.ones_like(scores, dtype=torch.bool).triu(1)
        weights = scores.masked_fill(future, -torch.inf).softmax(-1)
        weights = F.dropout(weights, self.dropout, self.training)
        return torch.einsum("hqk,khd->qhd", weights, v).flatten(1)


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
        Linear LayerNorm RMSNorm DotProductAttention autocast checkpoint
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


def install(monkeypatch, *wanted):
    """Make these libraries importable and the others not, and let the CPU pass for a GPU."""
    monkeypatch.setattr(libraries, "runs_nvidia_kernels", lambda device: True)
    monkeypatch.setitem(globals(), "state", State())
    for library in (TRANSFORMER_ENGINE, APEX):
        for name, members in library.items():
            module = None
            if library in wanted:
                module = ModuleType(name)
                module.__spec__ = importlib.machinery.ModuleSpec(name, None)
                vars(module).update({member: globals()[member] for member in members.split()})
            monkeypatch.setitem(sys.modules, name, module)
