"""Tries whether a user's block reads tokens that it must not. Its loss would look too good."""

from collections.abc import Callable

import torch
from torch import Tensor

_ROUNDING = 0.03  # of the change where one is due: an FFT in bf16 spreads less than this


@torch.no_grad()
def find_leak(call: Callable[[Tensor], Tensor], x: Tensor) -> str | None:
    """Change the end of the first sequence, or the middle token, and see what else changes."""
    is_attention, half = x.ndim == 3, x.shape[-2] // 2
    at = (0, slice(half, None)) if is_attention else (half,)
    other = x.clone()
    other[at] = -x[at].flip(-1)
    change = (call(other).float() - call(x).float()).abs()
    limit = _ROUNDING * change[at].max()
    change[at] = 0
    if not change.max() > limit:
        return None
    if not is_attention:
        return 'mixes tokens, so its results depend on the layout; only an "attention" block may'
    if change[0].max() > limit:
        return "is not causal: a token's output depends on the tokens after it"
    return "mixes the sequences of a batch; its input is [batch, sequence, hidden], as batch_first"
