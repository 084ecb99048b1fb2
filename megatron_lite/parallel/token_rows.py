"""The rows of a frozen vocabulary that train under LoRA: those of the added tokens.

They are a small logical tensor of their own, which stands in for those rows of the frozen table.
Every TP rank holds all of it, and computes or receives its whole gradient.
Shapes: K the trained tokens, k those of them in this rank's part of the vocabulary, H hidden.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.kernels.gemm import accumulate_wgrad_
from megatron_lite.kernels.gradients import main_grad
from megatron_lite.parallel.mappings import TPRegion
from megatron_lite.parallel.sharded_module import LayerBuildContext, ShardedModule
from megatron_lite.parallel.transfers import to_device
from megatron_lite.spec.tensors import ParamSpec


class TokenRows(ShardedModule):
    def __init__(self, spec: ParamSpec, own_ids: range, build: LayerBuildContext) -> None:
        """`own_ids` are the tokens whose rows of the frozen table this rank holds."""
        super().__init__(build)
        assert build.config.lora
        self.tp, self.weight = build.parallel.tp, build.new_parameter(spec)
        self.register_shard(spec, self.weight)
        ids_K, device = np.array(build.config.lora.token_ids), build.parallel.device
        slots_V = np.full(build.config.model.padded_vocab_size, -1)
        slots_V[ids_K] = np.arange(len(ids_K))
        slots_k = np.flatnonzero((own_ids.start <= ids_K) & (ids_K < own_ids.stop))
        self.slots_V, self.slots_k = to_device(slots_V, device), to_device(slots_k, device)
        self.rows_k = to_device(ids_K[slots_k] - own_ids.start, device)

    def embed(self, ids_T: Tensor, frozen_TH: Tensor) -> Tensor:
        """This rank's term of the embeddings, given its term from the frozen table."""
        slots_T = self.slots_V[ids_T]
        found_TH = F.embedding(slots_T.clamp(min=0), self.weight)
        if self.tp.rank > 0:  # the ranks' terms are summed, and each rank needs the gradient
            found_TH = found_TH - found_TH.detach()
        return torch.where(slots_T[:, None] >= 0, found_TH, frozen_TH)

    def logits(self, x_TH: Tensor, frozen_vT: Tensor) -> Tensor:
        """This rank's logits, given those of the frozen table."""
        rows_kH = TPRegion(self.tp, False).copy_to_tp_region(self.weight)[self.slots_k]
        return frozen_vT.index_copy(0, self.rows_k, F.linear(rows_kH, x_TH))

    @contextmanager
    def placed_in(self, table_vH: Tensor) -> Iterator[None]:
        """Within the block the frozen table holds these rows, for a kernel that takes it whole."""
        table_vH = table_vH.data
        frozen_kH = table_vH[self.rows_k]
        table_vH[self.rows_k] = self.weight.data[self.slots_k]
        try:
            yield
        finally:
            table_vH[self.rows_k] = frozen_kH

    def accumulate_grad(self, grad_nv: Tensor, x_nH: Tensor, alpha: float) -> None:
        """Add the output layer's gradient for these rows, from that of a chunk of the logits."""
        total_KH = main_grad(self.weight)
        grad_kH = total_KH.new_zeros(len(self.rows_k), x_nH.shape[1])
        accumulate_wgrad_(grad_kH, grad_nv[:, self.rows_k].T, x_nH, alpha)
        grad_KH = torch.zeros_like(total_KH).index_copy_(0, self.slots_k, grad_kH)
        total_KH.add_(self.tp.all_reduce_(grad_KH))
