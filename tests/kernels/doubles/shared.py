"""What the doubles share: their settings and records, and attention in plain torch."""

from collections import Counter
from dataclasses import dataclass, field

import torch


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


def attend_sequence(
    q, k, v, dropout, generator=None, scale=None, window=None, softcap=0.0, sinks=None
):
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
