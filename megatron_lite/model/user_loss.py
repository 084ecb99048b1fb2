"""The output layer with a user's function of the logits as its loss, a chunk of tokens at a time.

Every TP rank gathers a chunk's whole logits and calls the function, so that it needs no collective.
Shapes: N targets, n those of a chunk, H hidden, V the vocabulary, v this rank's part of it.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.data.objective import FunctionOfLogits
from megatron_lite.kernels.functions import accumulation_dtype, softcap
from megatron_lite.kernels.gemm import matmul
from megatron_lite.kernels.interface import Kernels
from megatron_lite.model.loss import FP16_GAIN, output_layer_backward
from megatron_lite.parallel.layers import VocabParallelEmbedding
from megatron_lite.spec.loss_chunks import loss_chunk_rows

# Autograd holds several fp32 copies of the logits, where the fused loss holds one buffer.
_SMALLER_CHUNKS = 4


@torch.no_grad()
def linear_user_loss(
    function: FunctionOfLogits,
    x_NH: Tensor,
    labels_N: Tensor,
    output: VocabParallelEmbedding,
    kernels: Kernels,
    scale: float | None,
    weights_N: Tensor | None,
    is_top_N: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """As `fused_linear_cross_entropy`. Returns the losses, the cross-entropies and the gradient."""
    model, tp, wide = kernels.ops.model, output.tp, accumulation_dtype(x_NH.dtype)
    gain = FP16_GAIN if x_NH.dtype == torch.float16 else 1.0
    scale = scale if x_NH.requires_grad or output.trains else None
    losses_N, cross_entropy_N = x_NH.new_empty(2, len(x_NH), dtype=wide)
    grad_NH = torch.empty_like(x_NH) if scale is not None and x_NH.requires_grad else None
    most = loss_chunk_rows(2**30, len(output.weight), on_gpu=x_NH.is_cuda)
    rows = max(1, most // (_SMALLER_CHUNKS * tp.size))

    for start in range(0, len(x_NH), rows):
        chunk = slice(start, start + rows)
        x_nH, labels_n = x_NH[chunk] / model.logits_divisor, labels_N[chunk]
        padded_nV = tp.all_gather(matmul(x_nH, output.weight.T)[None]).transpose(0, 1).flatten(1)
        logits_nV, cap = padded_nV[:, : model.vocab_size].to(wide), model.final_logit_softcapping
        logits_nV = softcap(logits_nV, cap) if cap else logits_nV
        cross_entropy_N[chunk] = F.cross_entropy(logits_nV, labels_n, reduction="none")
        if is_top_N is not None:
            is_top_N[chunk] = logits_nV.argmax(dim=-1) == labels_n
        losses_N[chunk], grad_nV = function(logits_nV, labels_n, scale is not None)
        if scale is None or grad_nV is None:
            continue
        grad_nV = grad_nV * (gain * (1 - (logits_nV / cap).square()) if cap else gain)
        grad_nV = F.pad(grad_nV, (0, padded_nV.shape[1] - model.vocab_size))
        grad_nv = grad_nV.chunk(tp.size, dim=1)[tp.rank].to(x_NH.dtype).contiguous()
        factors_n = None if weights_N is None else weights_N[chunk]
        grad_nH = None if grad_NH is None else grad_NH[chunk]
        divisor = model.logits_divisor
        output_layer_backward(output, x_nH, grad_nv, factors_n, scale / gain, divisor, grad_nH)
    return losses_N, cross_entropy_N, grad_NH
