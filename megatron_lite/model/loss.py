"""The output projection and the cross-entropy, fused, chunked and split over the vocabulary.

The logits of a whole microbatch would dominate both time and memory. Here only one chunk of them
exists at a time: it is turned into its own gradient in place and used at once, which is possible
because the factor on the loss is known before the forward pass starts.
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
) -> tuple[Tensor, Tensor | None]:
    """Each target's loss, and this rank's share of the gradient of `scale` times their sum.

    The gradient of the output matrix is added to its buffer. With no scale there are no gradients.
    """
    weight_vH, tp = output.weight, output.tp
    gain = FP16_GAIN if x_NH.dtype == torch.float16 else 1.0
    losses_N = x_NH.new_empty(len(x_NH), dtype=accumulation_dtype(x_NH.dtype))
    grad_NH = None if scale is None else torch.empty_like(x_NH)
    columns_N, here_N = output.find(labels_N)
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
        if scale is None or grad_NH is None:
            continue

        grad_nv = logits_nv  # the softmax over this rank's rows, so far
        if tp.size > 1:
            grad_nv.mul_((own_n - total_n).exp()[:, None])
        # Probability minus one is taken from the loss: in 16 bits the subtraction would cancel.
        at_target_n1 = (gain * torch.expm1(-losses_N[chunk, None])).to(grad_nv.dtype)
        grad_nv.scatter_(
            1, column_n1, at_target_n1.where(here_n[:, None], grad_nv.gather(1, column_n1))
        )
        grad_NH[chunk].addmm_(grad_nv, weight_vH, beta=0, alpha=scale / gain)
        accumulate_wgrad_(main_grad(weight_vH), grad_nv.T, x_nH, alpha=scale / gain)
    return losses_N, grad_NH


def _matrix(buffer: Tensor, rows: int, columns: int) -> Tensor:
    """A CPU writes a very wide product a third faster by columns. A GPU reduces rows best."""
    cells = buffer[: rows * columns]
    by_columns = buffer.is_cpu and buffer.dtype.itemsize >= 4  # in 16 bits it would lose precision
    return cells.view(columns, rows).T if by_columns else cells.view(rows, columns)
