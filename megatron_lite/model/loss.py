"""The output layer fused with the vocab-parallel cross-entropy, a chunk of tokens at a time.

The logits of a whole microbatch would dominate both time and memory. Here only one chunk of them
exists at a time, and it is turned into its own gradient in place and used at once. That is possible
because the factor on each token's loss is known before the forward pass starts, or at least once
its chunk is scored.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from megatron_lite.kernels.functions import PADDING_LOGIT, accumulation_dtype
from megatron_lite.kernels.fused import VocabShard
from megatron_lite.kernels.gemm import accumulate_wgrad_, matmul
from megatron_lite.kernels.gradients import main_grad
from megatron_lite.kernels.interface import Kernels
from megatron_lite.parallel.layers import VocabParallelEmbedding
from megatron_lite.spec.loss_chunks import loss_chunk_rows

# Most probabilities are below fp16's normal range. They are held multiplied by this.
FP16_GAIN = 2.0**14

WeightsOfLosses = Callable[[Tensor], Tensor]
"""Gives the weights once it is shown all of the losses. All targets are then a single chunk."""


@torch.no_grad()
def fused_linear_cross_entropy(
    x_NH: Tensor,
    labels_N: Tensor,
    output: VocabParallelEmbedding,
    kernels: Kernels,
    scale: float | None,
    weights_N: Tensor | WeightsOfLosses | None = None,
    is_top_N: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Each target's loss, and this TP rank's term of the gradient for `x_NH`, if it needs one.

    The gradients are those of `scale * (weights_N * losses).sum()`. The output layer's is added to
    its `main_grad`, unless it is frozen. With no scale there are no gradients. `is_top_N`, if
    given, is filled with whether each label has the largest logit. The logits have the model's
    divisor and soft cap, as those of `GPTModel.forward` do.
    """
    weight_vH, tp, divisor = output.weight, output.tp, kernels.ops.model.logits_divisor
    gain = FP16_GAIN if x_NH.dtype == torch.float16 else 1.0
    losses_N = x_NH.new_empty(len(x_NH), dtype=accumulation_dtype(x_NH.dtype))
    scale = scale if x_NH.requires_grad or output.trains else None
    grad_NH = torch.empty_like(x_NH) if scale is not None and x_NH.requires_grad else None
    vocab = VocabShard(output.first_id, output.real_rows, tp.all_gather if tp.size > 1 else None)
    rows = loss_chunk_rows(len(x_NH), len(weight_vH), on_gpu=x_NH.is_cuda)
    rows = max(rows, len(x_NH)) if callable(weights_N) else rows
    buffer = x_NH.new_empty(rows * len(weight_vH))

    for start in range(0, len(x_NH), rows):
        chunk = slice(start, start + rows)
        x_nH = x_NH[chunk] if divisor == 1 else x_NH[chunk] / divisor
        scoring = labels_N[chunk], losses_N[chunk], vocab, None if scale is None else gain
        if is_top_N is None:
            grad_nv, factors_n = kernels.ops.linear_cross_entropy(x_nH, weight_vH, buffer, *scoring)
        else:  # in two steps, to read the logits before their gradient replaces them
            grad_nv, factors_n = kernels.ops.logits(x_nH, weight_vH, buffer), None
            is_top_N[chunk] = _top_ids(grad_nv, vocab) == labels_N[chunk]
            kernels.ops.cross_entropy_(grad_nv, *scoring)
        if scale is None:
            continue

        if weights_N is not None:
            weights_N = weights_N if isinstance(weights_N, Tensor) else weights_N(losses_N)
            factors_n = weights_N[chunk] if factors_n is None else weights_N[chunk] * factors_n
        grad_nH = None if grad_NH is None else grad_NH[chunk]
        output_layer_backward(output, x_nH, grad_nv, factors_n, scale / gain, divisor, grad_nH)
    return losses_N, grad_NH


def output_layer_backward(
    output: VocabParallelEmbedding,
    x_nH: Tensor,
    grad_nv: Tensor,
    factors_n: Tensor | None,
    scale: float,
    divisor: float,
    grad_nH: Tensor | None,
) -> None:
    """Fill `grad_nH`, and add the weight's gradient, for `scale * factors_n * grad_nv`.

    `x_nH` is the input after its division by `divisor`.
    """
    # A factor on a row of the logits' gradient is applied on the hidden side, which is smaller.
    if grad_nH is not None:
        matmul(grad_nv, output.weight, out=grad_nH, alpha=scale / divisor)
        if factors_n is not None:
            grad_nH.mul_(factors_n[:, None])
    if factors_n is not None and output.trains:
        x_nH = (x_nH * factors_n[:, None]).to(x_nH.dtype)
    if output.rows and output.rows.weight.requires_grad:
        output.rows.accumulate_grad(grad_nv, x_nH, alpha=scale)
    if output.weight.requires_grad:
        accumulate_wgrad_(main_grad(output.weight), grad_nv.T, x_nH, alpha=scale)


def _top_ids(logits_nv: Tensor, vocab: VocabShard) -> Tensor:
    """The vocab-parallel argmax. It overwrites the logits of padding rows."""
    logits_nv[:, vocab.real_size :] = PADDING_LOGIT
    largest_n, columns_n = logits_nv.max(dim=-1)
    ids_n = columns_n + vocab.first_id
    if vocab.all_gather is None:
        return ids_n
    both = vocab.all_gather(torch.stack([largest_n.double(), ids_n.double()])[None])
    return both[:, 1].gather(0, both[:, 0].argmax(dim=0, keepdim=True))[0].long()
