"""The key-value cache, and attention of one new token over it.

Rows are aligned at their ends, as in a left-padded batch, so all rows add a token in the same
column and a sliding window is one slice. Attention is plain matrix products, which nothing compiles
or plans again when the length changes.

Shapes are in the names: T a pass's tokens, B rows, S columns, A heads, G query groups (KV heads),
R the heads of a group, D head size, N = B * G. All heads are this rank's own.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.kernels.functions import accumulation_dtype, softcap
from megatron_lite.parallel.transfers import to_device
from megatron_lite.spec.core_attention import CoreAttentionSpec

MIN_SPARE_COLUMNS = 64


@dataclass
class _LayerCache:
    k_BGSD: Tensor
    v_BGSD: Tensor
    first: int  # the column that index 0 holds; a window has dropped those before it


class KVCache:
    """The keys and values of a batch of sequences, for each layer that this rank runs.

    The first forward pass is the prefill: the prompts, packed, with these `lengths`. After each
    `advance`, a pass has one token for each row. Any tokens after those of the rows are padding.
    """

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.is_prefill, self._device = True, device
        self._end = max(lengths, default=0)  # the columns in use, this pass's included
        self._starts = self._end - np.array(lengths, dtype=np.int64)  # each row's first column
        self._layers: dict[str, _LayerCache] = {}
        self._masks: dict[int, Tensor | None] = {}

    def advance(self, kept_rows: Sequence[int]) -> None:
        """Prepare for one more token in these rows, and drop the others."""
        if len(kept_rows) < len(self._starts):
            kept = np.array(kept_rows, dtype=np.int64)
            self._starts, kept_B = self._starts[kept], to_device(kept, self._device)
            for layer in self._layers.values():
                layer.k_BGSD, layer.v_BGSD = layer.k_BGSD[kept_B], layer.v_BGSD[kept_B]
        self.is_prefill, self._end, self._masks = False, self._end + 1, {}

    def fill(self, name: str, spec: CoreAttentionSpec, k_TGD: Tensor, v_TGD: Tensor) -> None:
        """Keep a layer's keys and values of the prefill."""
        if not len(self._starts):
            return
        first = self._first_visible(spec)

        def aligned(x_TGD: Tensor) -> Tensor:
            x_BGSD = x_TGD.new_zeros(
                len(self._starts), x_TGD.shape[1], self._end - first, x_TGD.shape[2]
            )
            for row, stop in enumerate(np.cumsum(self._end - self._starts).tolist()):
                count = self._end - max(first, int(self._starts[row]))
                x_BGSD[row, :, -count:] = x_TGD[stop - count : stop].transpose(0, 1)
            return _with_spare_columns(x_BGSD)

        self._layers[name] = _LayerCache(aligned(k_TGD), aligned(v_TGD), first)

    def attend(
        self,
        name: str,
        spec: CoreAttentionSpec,
        q_TAD: Tensor,
        k_TGD: Tensor,
        v_TGD: Tensor,
        sinks_A: Tensor | None = None,
    ) -> Tensor:
        """Add each row's new key and value, and attend to the row. Returns [T, A * D]."""
        (tokens, heads, _), groups, rows = q_TAD.shape, k_TGD.shape[1], len(self._starts)
        if not rows:
            return q_TAD.new_zeros(tokens, heads * spec.v_head_dim)
        first = self._first_visible(spec)
        k_NSD, v_NSD = self._append(self._layers[name], first, k_TGD[:rows], v_TGD[:rows])

        # A group's heads share one product with its keys.
        q_NRD = q_TAD[:rows].reshape(rows * groups, -1, spec.head_dim)
        scores_BAS = _wide_bmm(q_NRD, k_NSD.mT).mul_(spec.softmax_scale).view(rows, heads, -1)
        if spec.softcap:
            scores_BAS = softcap(scores_BAS, spec.softcap)
        if (is_padding_B1S := self._padding_mask(first)) is not None:
            scores_BAS.masked_fill_(is_padding_B1S, -math.inf)
        if sinks_A is None:
            probs_BAS = scores_BAS.softmax(dim=-1)
        else:
            sinks_BA1 = sinks_A.to(scores_BAS.dtype)[:, None].expand(rows, -1, -1)
            probs_BAS = torch.cat([scores_BAS, sinks_BA1], dim=-1).softmax(dim=-1)[..., :-1]
        probs_NRS = probs_BAS.to(v_NSD.dtype).reshape(*q_NRD.shape[:2], -1)
        out_BF = torch.bmm(probs_NRS, v_NSD).view(rows, -1)
        return out_BF if rows == tokens else F.pad(out_BF, (0, 0, 0, tokens - rows))

    def _append(
        self, layer: _LayerCache, first: int, k_BGD: Tensor, v_BGD: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Write the last column. Returns the keys and values from column `first` on."""
        if self._end - layer.first > layer.k_BGSD.shape[2]:
            layer.k_BGSD = _with_spare_columns(layer.k_BGSD[:, :, first - layer.first :])
            layer.v_BGSD = _with_spare_columns(layer.v_BGSD[:, :, first - layer.first :])
            layer.first = first
        start, stop = first - layer.first, self._end - layer.first
        layer.k_BGSD[:, :, stop - 1], layer.v_BGSD[:, :, stop - 1] = k_BGD, v_BGD
        return layer.k_BGSD.flatten(0, 1)[:, start:stop], layer.v_BGSD.flatten(0, 1)[:, start:stop]

    def _first_visible(self, spec: CoreAttentionSpec) -> int:
        """The first column that the last token of any row attends to."""
        first = int(self._starts.min())
        return first if spec.window is None else max(first, self._end - 1 - spec.window)

    def _padding_mask(self, first: int) -> Tensor | None:
        """Which columns from `first` on lie before each row's start. None if there are none."""
        if first not in self._masks:
            is_padding = np.arange(first, self._end) < self._starts[:, None, None]
            self._masks[first] = to_device(is_padding, self._device) if is_padding.any() else None
        return self._masks[first]


def _with_spare_columns(x_BGSD: Tensor) -> Tensor:
    """Grow by a quarter, so that memory follows the text and not --max-new-tokens."""
    return F.pad(x_BGSD, (0, 0, 0, max(MIN_SPARE_COLUMNS, x_BGSD.shape[2] // 4)))


def _wide_bmm(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` in at least fp32, as the training kernels keep their scores."""
    wide = accumulation_dtype(a.dtype)
    if a.dtype == wide:
        return torch.bmm(a, b)
    return torch.bmm(a, b, out_dtype=wide) if a.is_cuda else torch.bmm(a.to(wide), b.to(wide))
