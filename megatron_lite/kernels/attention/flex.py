"""torch's flex attention, for the options that the flash kernels lack on a GPU. It has no dropout.

Shapes are in the names: T tokens, H heads, G key and value groups, D head size, N blocks of tokens.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import flex_attention as flex

from megatron_lite.kernels.attention.blockwise import first_keys
from megatron_lite.kernels.compiled import with_own_graph_limit
from megatron_lite.kernels.interface import PackedSeqParams
from megatron_lite.spec.core_attention import CoreAttentionSpec

BLOCK = 128  # the side of a tile of the block mask
COMPILER_BACKEND = "inductor"


def flex_attention(
    spec: CoreAttentionSpec, inputs: Sequence[Tensor], packed: PackedSeqParams
) -> Tensor:
    """`inputs` are q, k, v and any sinks' logits."""
    # Dynamo allows a function eight graphs. So pad to two or more whole blocks, make the inputs
    # contiguous, and require gradients for all or for none. That leaves four graphs: a static and
    # a dynamic length, each with and without gradients.
    tokens = len(inputs[0])
    padding = max(-tokens % BLOCK, 2 * BLOCK - tokens)
    copies = [F.pad(x, (0, 0, 0, 0, 0, padding)).contiguous() for x in inputs[:3]]
    copies += [x.clone() for x in inputs[3:]]  # a view would need a graph for its kind of base
    needs_grad = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
    arguments = [
        x if needs_grad and x.requires_grad else x.detach().requires_grad_(needs_grad)
        for x in copies
    ]
    mask = block_mask(packed.lengths + (padding,) * (padding > 0), spec.window, inputs[0].device)
    with torch.set_grad_enabled(needs_grad):
        out_1HTD = _compiled(spec.softmax_scale, spec.softcap)(mask, *arguments)
    return out_1HTD.squeeze(0).transpose(0, 1)[:tokens]


@lru_cache(maxsize=4)  # a microbatch's layers share it
def block_mask(lengths: tuple[int, ...], window: int | None, device: torch.device) -> Any:
    """The `BlockMask`, built directly: `create_block_mask` would evaluate every pair of tokens."""
    first_T = torch.from_numpy(first_keys(lengths, window)).to(device, non_blocking=True)
    blocks_N = torch.arange(len(first_T) // BLOCK, device=device)
    first_N1, latest_N1 = first_T[::BLOCK, None], first_T[BLOCK - 1 :: BLOCK, None]
    seen_NN = (blocks_N >= first_N1 // BLOCK) & (blocks_N <= blocks_N[:, None])
    whole_NN = (blocks_N * BLOCK >= latest_N1) & (blocks_N < blocks_N[:, None])

    def listed(chosen_NN: Tensor) -> tuple[Tensor, Tensor]:
        order_NN = chosen_NN.int().argsort(dim=1, descending=True, stable=True)
        return chosen_NN.sum(dim=1).int()[None, None], order_NN.int()[None, None]

    def is_seen(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key >= first_T[query])

    return flex.BlockMask.from_kv_blocks(
        *listed(seen_NN & ~whole_NN), *listed(whole_NN), BLOCK_SIZE=BLOCK, mask_mod=is_seen
    )


@cache
def _compiled(scale: float, softcap: float | None) -> Callable[..., Tensor]:
    def capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return score if softcap is None else softcap * torch.tanh(score / softcap)

    def attend(mask: Any, q: Tensor, k: Tensor, v: Tensor, sinks_H: Tensor | None = None) -> Tensor:
        if not torch.compiler.is_compiling():  # it would keep the score of every pair
            raise RuntimeError("torch.compile is switched off in the environment")
        q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
        wanted = flex.AuxRequest(lse=sinks_H is not None)
        result: Any = flex.flex_attention(
            q, k, v, capped, mask, scale, enable_gqa=k.shape[1] != q.shape[1], return_aux=wanted
        )
        out_1HTD: Tensor = result[0]
        if sinks_H is None:
            return out_1HTD
        # A sink takes its share of each row's probability, and adds nothing to the output.
        share_1HT: Tensor = torch.sigmoid(result[1].lse - sinks_H[:, None])
        return (out_1HTD * share_1HT[..., None]).to(q.dtype)

    return torch.compile(with_own_graph_limit(attend), fullgraph=True, backend=COMPILER_BACKEND)
