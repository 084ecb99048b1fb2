"""FlashAttention-3 and 4, in plain torch."""

from itertools import pairwise

import torch

from tests.kernels.doubles.shared import attend_sequence, state


def attend_packed(q, k, v, cu_seqlens, max_seqlen, dropout=0.0, seed=0, **options):
    """With the checks of flash attention's `mha_varlen_fwd`."""
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.bfloat16, torch.float16)
    assert cu_seqlens.dtype == torch.int32 and all(x.stride(-1) == 1 for x in (q, k, v))
    assert q.shape[-1] == k.shape[-1] == v.shape[-1]
    assert q.shape[-1] % 8 == 0 and q.shape[-1] <= 256 and q.shape[1] % k.shape[1] == 0
    spans = list(pairwise(cu_seqlens.tolist()))
    assert spans[-1][1] == len(q) and max_seqlen >= max(stop - start for start, stop in spans)
    generator = torch.Generator().manual_seed(int(seed))
    sequences = ((q[a:b], k[a:b], v[a:b]) for a, b in spans)
    return torch.cat([attend_sequence(*each, dropout, generator, **options) for each in sequences])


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
    options = flash_options(softmax_scale, *window_size) | {"sinks": _sinks}
    return attend_packed(q, k, v, cu_seqlens_q, max_seqlen_q, softcap=softcap, **options)


def flash_options(scale=None, window_size_left=-1, window_size_right=-1):
    assert window_size_right == (0 if window_size_left >= 0 else -1)
    return {"scale": scale, "window": window_size_left if window_size_left >= 0 else None}


def flash_attn_4_varlen_func(*qkv, learnable_sink=None, **options):
    return flash_attn_varlen_func(*qkv, _sinks=learnable_sink, **options), None
