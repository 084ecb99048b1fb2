"""CPU kernels for torch's CUDA-only attention operators: FlashAttention-2 and cuDNN."""

from functools import cache

import torch

from tests.kernels.doubles.flash_attention import attend_packed, flash_options
from tests.kernels.doubles.shared import state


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
    out = attend_packed(q, k, v, cu_q, max_q, dropout, seed, **flash_options(**named))
    return out, torch.empty(q.shape[1], len(q)), seed, torch.empty(()), torch.empty(0)


def _flash_backward(
    grad, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, dropout, causal, seed, _, **named
):
    def attend(*qkv):
        return attend_packed(*qkv, cu_q, max_q, dropout, seed, **flash_options(**named))

    return _gradients(attend, grad, q, k, v)


def _attend_dense(q, k, v, dropout, seed, scale):
    batch, _, length, _ = q.shape
    qkv = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
    cu_seqlens = torch.arange(batch + 1, dtype=torch.int32) * length
    out = attend_packed(*qkv, cu_seqlens, length, dropout, seed, scale=scale)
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
def register_cpu_kernels():
    """For torch's CUDA-only operators, whose schemas and autograd formulas stay the real ones."""
    library = torch.library.Library("aten", "IMPL", "CPU")
    library.impl("_flash_attention_forward", _flash_forward)
    library.impl("_flash_attention_backward", _flash_backward)
    library.impl("_scaled_dot_product_cudnn_attention", _cudnn_forward)
    library.impl("_scaled_dot_product_cudnn_attention_backward", _cudnn_backward)
    return library
