"""The arithmetic between matrix products, as pure functions that `torch.compile` can fuse."""

import torch
from torch import Tensor

# Far below any real logit, yet of moderate size: a rank may hold nothing but padding rows, and the
# softmax over them must stay finite, in fp16 and when scaled.
PADDING_LOGIT = -30000.0


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which to sum, and to hold angles and master weights: fp32 at the least."""
    return torch.promote_types(dtype, torch.float32)


def apply_rotary_emb(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """RoPE: rotate the leading pairs of channels, computing in the angles' precision."""
    pairs = cos.shape[-1]
    if 2 * pairs < x.shape[-1]:
        turned, rest = x.split([2 * pairs, x.shape[-1] - 2 * pairs], dim=-1)
        return torch.cat([apply_rotary_emb(turned, cos, sin, interleaved), rest], dim=-1)
    axis = -1 if interleaved else -2
    u, v = x.unflatten(-1, (pairs, 2) if interleaved else (2, pairs)).unbind(axis)
    return torch.stack([u * cos - v * sin, v * cos + u * sin], dim=axis).flatten(-2).to(x.dtype)


def apply_rotary_emb_to_both(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool
) -> tuple[Tensor, Tensor]:
    """RoPE on q and k together, so that their different shapes need only one compiled graph."""
    return apply_rotary_emb(q, cos, sin, interleaved), apply_rotary_emb(k, cos, sin, interleaved)


def join_latent_heads(
    q: Tensor, kv: Tensor, key: Tensor, cos: Tensor | None, sin: Tensor | None, interleaved: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """MLA's q, k and v. `kv` is each head's plain key and then its value; `key` is the rotary part
    that all heads share, and the end of each query matches it."""
    plain = q.shape[-1] - key.shape[-1]
    if cos is not None and sin is not None:
        q_plain, turned = q.split([plain, key.shape[-1]], dim=-1)
        turned, key = apply_rotary_emb_to_both(turned, key, cos, sin, interleaved)
        q = torch.cat([q_plain, turned], dim=-1)
    k_plain, v = kv.split([plain, kv.shape[-1] - plain], dim=-1)
    k = torch.cat([k_plain, key.expand(-1, kv.shape[1], -1)], dim=-1)
    return q, k, v.contiguous()  # as a view, v would keep the plain keys alive


def sum_rows(rows_TK: Tensor, x_NH: Tensor, weights_TK: Tensor | None) -> Tensor:
    """For each token, the weighted sum of its K rows, added up in fp32."""
    x_TKH = x_NH[rows_TK].to(accumulation_dtype(x_NH.dtype))
    return (x_TKH if weights_TK is None else x_TKH * weights_TK[..., None]).sum(1).to(x_NH.dtype)


def sum_rows_backward(
    tokens_N: Tensor, grad_TH: Tensor, x_NH: Tensor, weights_N: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of each row and of its weight, given the token that it was added to."""
    grad_NH = grad_TH[tokens_N].to(weights_N.dtype)
    return (grad_NH * weights_N[:, None]).to(x_NH.dtype), (grad_NH * x_NH).sum(dim=1)


def logsumexp(logits: Tensor) -> Tensor:
    return logits.to(accumulation_dtype(logits.dtype)).logsumexp(dim=-1)


def softmax_(logits: Tensor, grad_scale: float) -> Tensor:
    """Leave `grad_scale` times the softmax in `logits`, and return each row's log-sum-exp."""
    total = logsumexp(logits)
    logits.copy_((logits - total[:, None]).exp() * grad_scale)
    return total


def softcap(x: Tensor, cap: float) -> Tensor:
    """Gemma 2's soft cap, which keeps `x` within +- `cap` and leaves small values as they are."""
    return torch.tanh(x / cap) * cap


def capped_softmax_(logits: Tensor, grad_scale: float | None, cap: float, real_size: int) -> Tensor:
    """Each row's log-sum-exp under a soft cap, which must not lift the padding columns.

    With `grad_scale`, it leaves that times the softmax and the cap's slope in `logits`.
    """
    is_padding = torch.arange(logits.shape[1], device=logits.device) >= real_size
    capped = (logits.to(accumulation_dtype(logits.dtype)) / cap).tanh_().mul_(cap)
    total = capped.masked_fill_(is_padding, PADDING_LOGIT).logsumexp(dim=-1)
    if grad_scale is not None:
        probabilities = (capped - total[:, None]).exp_()
        slopes = capped.div_(cap).square_().neg_().add_(1).clamp_(min=0)
        logits.copy_(probabilities.mul_(slopes).mul_(grad_scale))
    return total
