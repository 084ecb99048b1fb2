"""The key-value cache, and attention of one new token over it.

Rows are aligned at their ends, as in a left-padded batch, so all rows add a token in the same
column and a sliding window is one slice.

Shapes are in the names: T a pass's tokens, B rows, S columns, A heads, G query groups (KV heads),
R the heads of a group, D head size, N = B * G. All heads are this rank's own.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.kernels.functions import accumulation_dtype, softcap
from megatron_lite.parallel.transfers import to_device
from megatron_lite.spec.core_attention import CoreAttentionSpec
from megatron_lite.spec.kv_cache import spare_columns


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
        self._starts = [self._end - length for length in lengths]  # each row's first column
        self._layers: dict[str, _LayerCache] = {}
        self._masks: dict[int, Tensor | None] = {}
        self._inputs: dict[str, list[Tensor]] = {}  # of users' blocks, as [tokens, hidden] by row

    def advance(self, kept_rows: Sequence[int]) -> None:
        """Prepare for one more token in these rows, and drop the others."""
        if len(kept_rows) < len(self._starts):
            self._starts = [self._starts[row] for row in kept_rows]
            kept_B = to_device(np.array(kept_rows, dtype=np.int64), self._device)
            for layer in self._layers.values():
                layer.k_BGSD, layer.v_BGSD = layer.k_BGSD[kept_B], layer.v_BGSD[kept_B]
            self._inputs = {n: [rows[i] for i in kept_rows] for n, rows in self._inputs.items()}
        self.is_prefill, self._end, self._masks = False, self._end + 1, {}

    def fill(self, name: str, spec: CoreAttentionSpec, k_TGD: Tensor, v_TGD: Tensor) -> None:
        """Keep a layer's keys and values of the prefill."""
        if not self._starts:
            return
        first = self._first_visible(spec)

        def aligned(x_TGD: Tensor) -> Tensor:
            x_BGSD = x_TGD.new_zeros(
                len(self._starts), x_TGD.shape[1], self._end - first, x_TGD.shape[2]
            )
            for row, stop in enumerate(accumulate(self._end - start for start in self._starts)):
                count = self._end - max(first, self._starts[row])
                x_BGSD[row, :, -count:] = x_TGD[stop - count : stop].transpose(0, 1)
            return _with_spare_columns(x_BGSD)

        self._layers[name] = _LayerCache(aligned(k_TGD), aligned(v_TGD), first)

    def add_inputs(self, name: str, x_TH: Tensor) -> list[Tensor]:
        """Keep this pass's input of a user's attention block. Returns all of each row's so far."""
        if self.is_prefill:
            lengths = [self._end - start for start in self._starts]
            self._inputs[name] = list(x_TH[: sum(lengths)].split(lengths))
        else:
            rows = enumerate(self._inputs[name])
            self._inputs[name] = [torch.cat([x_SH, x_TH[row, None]]) for row, x_SH in rows]
        return self._inputs[name]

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
        if rows < tokens:
            q_TAD, k_TGD, v_TGD = q_TAD[:rows], k_TGD[:rows], v_TGD[:rows]
        k_BGSD, v_BGSD = self._append(self._layers[name], first, k_TGD, v_TGD)
        # A group's heads stand in for a sequence of queries, so its keys are read once.
        q_BGRD, is_real_B11S = q_TAD.view(rows, groups, -1, spec.head_dim), self._mask(first)
        if q_BGRD.is_cpu and sinks_A is None and not spec.softcap:
            out_BGRD = F.scaled_dot_product_attention(
                q_BGRD, k_BGSD, v_BGSD, is_real_B11S, scale=spec.softmax_scale
            )
        else:
            out_BGRD = _attend(spec, q_BGRD, k_BGSD, v_BGSD, is_real_B11S, sinks_A)
        out_BF = out_BGRD.reshape(rows, -1)
        return out_BF if rows == tokens else F.pad(out_BF, (0, 0, 0, tokens - rows))

    def _append(
        self, layer: _LayerCache, first: int, k_BGD: Tensor, v_BGD: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Write the last column. Returns the keys and values from column `first` on."""
        if self._end - layer.first > layer.k_BGSD.shape[2]:
            layer.k_BGSD = _with_spare_columns(layer.k_BGSD[:, :, first - layer.first :])
            layer.v_BGSD = _with_spare_columns(layer.v_BGSD[:, :, first - layer.first :])
            layer.first = first
        start, count = first - layer.first, self._end - first
        k_BGSD, v_BGSD = layer.k_BGSD.narrow(2, start, count), layer.v_BGSD.narrow(2, start, count)
        k_BGSD.select(2, -1).copy_(k_BGD)
        v_BGSD.select(2, -1).copy_(v_BGD)
        return k_BGSD, v_BGSD

    def _first_visible(self, spec: CoreAttentionSpec) -> int:
        """The first column that the last token of any row attends to."""
        first = min(self._starts)
        return first if spec.window is None else max(first, self._end - 1 - spec.window)

    def _mask(self, first: int) -> Tensor | None:
        """Which columns from `first` on each row has a token in. None if all rows have all."""
        if first not in self._masks:
            is_real = np.arange(first, self._end) >= np.reshape(self._starts, (-1, 1, 1, 1))
            self._masks[first] = None if is_real.all() else to_device(is_real, self._device)
        return self._masks[first]


def _attend(
    spec: CoreAttentionSpec,
    q_BGRD: Tensor,
    k_BGSD: Tensor,
    v_BGSD: Tensor,
    is_real_B11S: Tensor | None,
    sinks_A: Tensor | None,
) -> Tensor:
    """Attention as matrix products. On a GPU, cuDNN's would plan again for each new length."""
    rows, groups, _, _ = q_BGRD.shape
    scores_NRS = _wide_bmm(q_BGRD.flatten(0, 1), k_BGSD.flatten(0, 1).mT)
    scores_BGRS = scores_NRS.mul_(spec.softmax_scale).unflatten(0, (rows, groups))
    if spec.softcap:
        scores_BGRS = softcap(scores_BGRS, spec.softcap)
    if is_real_B11S is not None:
        scores_BGRS = scores_BGRS.where(is_real_B11S, -math.inf)
    if sinks_A is None:
        probs_BGRS = scores_BGRS.softmax(dim=-1)
    else:
        sinks_BGR1 = sinks_A.to(scores_BGRS.dtype).view(groups, -1, 1).expand(rows, -1, -1, -1)
        probs_BGRS = torch.cat([scores_BGRS, sinks_BGR1], dim=-1).softmax(dim=-1)[..., :-1]
    return probs_BGRS.to(v_BGSD.dtype) @ v_BGSD


def _with_spare_columns(x_BGSD: Tensor) -> Tensor:
    return F.pad(x_BGSD, (0, 0, 0, spare_columns(x_BGSD.shape[2])))


def _wide_bmm(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` in at least fp32, as the training kernels keep their scores."""
    wide = accumulation_dtype(a.dtype)
    if a.dtype == wide:
        return torch.bmm(a, b)
    return torch.bmm(a, b, out_dtype=wide) if a.is_cuda else torch.bmm(a.to(wide), b.to(wide))
