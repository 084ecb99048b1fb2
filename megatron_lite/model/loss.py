"""The output layer fused with the vocab-parallel cross-entropy, a chunk of tokens at a time.

The logits of a whole microbatch would dominate both time and memory. Here only one chunk of them
exists at a time, and it is turned into its own gradient in place and used at once. That is possible
because the factor on each token's loss is known before the forward pass starts.
"""

import torch
from torch import Tensor

from megatron_lite.kernels.functions import accumulation_dtype
from megatron_lite.kernels.gradients import accumulate_wgrad_, main_grad
from megatron_lite.kernels.interface import Kernels
from megatron_lite.parallel.layers import VocabParallelEmbedding
from megatron_lite.spec.loss_chunks import loss_chunk_rows

# Most probabilities are below fp16's normal range. They are held multiplied by this.
FP16_GAIN = 2.0**14
# Far below any real logit, yet of moderate size: a rank may hold nothing but padding rows, and the
# softmax over them must stay finite, in fp16 and when scaled.
PADDING_LOGIT = -30000.0


@torch.no_grad()
def fused_linear_cross_entropy(
    x_NH: Tensor,
    labels_N: Tensor,
    output: VocabParallelEmbedding,
    kernels: Kernels,
    scale: float | None,
    weights_N: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Each target's loss, and this TP rank's term of the gradient for `x_NH`, if it needs one.

    The gradients are those of `scale * (weights_N * losses).sum()`. The output layer's is added to
    its `main_grad`, unless it is frozen. With no scale there are no gradients.
    """
    weight_vH, tp = output.weight, output.tp
    gain = FP16_GAIN if x_NH.dtype == torch.float16 else 1.0
    losses_N = x_NH.new_empty(len(x_NH), dtype=accumulation_dtype(x_NH.dtype))
    if not (x_NH.requires_grad or weight_vH.requires_grad):
        scale = None
    grad_NH = torch.empty_like(x_NH) if scale is not None and x_NH.requires_grad else None
    columns_N, here_N = output.local_rows(labels_N)
    rows = loss_chunk_rows(len(x_NH), len(weight_vH), on_gpu=x_NH.is_cuda)
    buffer = x_NH.new_empty(rows * len(weight_vH))

    for start in range(0, len(x_NH), rows):
        chunk = slice(start, start + rows)
        x_nH, column_n1, here_n = x_NH[chunk], columns_N[chunk, None], here_N[chunk]
        logits_nv = torch.mm(x_nH, weight_vH.T, out=_matrix(buffer, len(x_nH), len(weight_vH)))
        logits_nv[:, output.real_rows :] = PADDING_LOGIT
        target_n = torch.where(here_n, logits_nv.gather(1, column_n1)[:, 0], 0).to(losses_N.dtype)

        own_n = (
            kernels.logsumexp_(logits_nv) if scale is None else kernels.softmax_(logits_nv, gain)
        )
        total_n = own_n
        if tp.size > 1:
            owns_Rn, targets_Rn = tp.all_gather(torch.stack([own_n, target_n])[None]).unbind(1)
            total_n, target_n = owns_Rn.logsumexp(dim=0), targets_Rn.sum(dim=0)
        losses_N[chunk] = total_n - target_n
        if scale is None:
            continue

        grad_nv = logits_nv  # the softmax over this rank's rows, so far
        if tp.size > 1:
            grad_nv.mul_((own_n - total_n).exp()[:, None])
        # Probability minus one is taken from the loss: in 16 bits the subtraction would cancel.
        at_target_n1 = (gain * torch.expm1(-losses_N[chunk, None])).to(grad_nv.dtype)
        grad_nv.scatter_(
            1, column_n1, at_target_n1.where(here_n[:, None], grad_nv.gather(1, column_n1))
        )
        # A token's weight scales its row of either product, which is cheaper than its logits.
        if grad_NH is not None:
            grad_NH[chunk].addmm_(grad_nv, weight_vH, beta=0, alpha=scale / gain)
        if weight_vH.requires_grad:
            x_nH = x_nH if weights_N is None else (x_nH * weights_N[chunk, None]).to(x_nH.dtype)
            accumulate_wgrad_(main_grad(weight_vH), grad_nv.T, x_nH, alpha=scale / gain)
    if grad_NH is not None and weights_N is not None:
        grad_NH.mul_(weights_N[:, None])
    return losses_N, grad_NH


def _matrix(buffer: Tensor, rows: int, columns: int) -> Tensor:
    """A CPU writes a very wide product a third faster by columns. A GPU reduces rows best."""
    cells = buffer[: rows * columns]
    by_columns = buffer.is_cpu and buffer.dtype.itemsize >= 4  # in 16 bits it would lose precision
    return cells.view(columns, rows).T if by_columns else cells.view(rows, columns)
