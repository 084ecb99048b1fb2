"""Running microbatches through the model, one chunk at a time."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from megatron_lite.data.batch import NO_TARGET, Ids, MicroBatch
from megatron_lite.kernels.interface import PackedSeqParams
from megatron_lite.model.gpt import GPTModel
from megatron_lite.model.loss import fused_linear_cross_entropy
from megatron_lite.model.rotary import rotary_table
from megatron_lite.model.seeds import Dropout
from megatron_lite.model.transformer_layer import ForwardContext
from megatron_lite.parallel.sharded_module import ShardedModule
from megatron_lite.parallel.transfers import to_device

PreForwardHook = Callable[[Sequence[ShardedModule], Tensor], Tensor]
"""Told which blocks are about to run, and on what. Returns the input to use instead.

This is where the optimizer waits for weights, and learns when gradients are complete.
"""


class ForwardStep:
    """Some microbatches on their way through the model: what the pipeline executor drives.

    With an `iteration` it is a training pass, whose gradients are those of `scale` times the
    summed loss. Without one there is no dropout, and no gradient.
    """

    def __init__(
        self,
        model: GPTModel,
        microbatches: Sequence[MicroBatch],
        pre_forward_hook: PreForwardHook = lambda blocks, x: x,
        iteration: int | None = None,
        scale: float = 1.0,
    ) -> None:
        self.model, self.microbatches, self.pre_forward_hook = model, microbatches, pre_forward_hook
        self.iteration, self.scale = iteration, scale
        self.forward_only = iteration is None
        if model.training == self.forward_only:
            model.train(not self.forward_only)
        # Over all ranks this adds up to the summed loss, each target counted once.
        self.loss = torch.zeros((), dtype=torch.float64, device=model.parallel.device)

    def __len__(self) -> int:
        return len(self.microbatches)

    def empty(self, microbatch: int) -> Tensor:
        """A buffer for the hidden states that pass between stages, or for their gradient."""
        model, sp_group = self.model, self.model.region.sp_group
        ranks = model.parallel.cp.size * (sp_group.size if sp_group else 1)
        shape = (len(self.microbatches[microbatch].tokens) // ranks, model.config.model.hidden_size)
        return torch.empty(shape, dtype=model.dtype, device=model.parallel.device)

    def forward(
        self, chunk: int, microbatch: int, x: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """A chunk's output. The model's last chunk also gives the gradient to start from."""
        model = self.model
        region = model.kernels.forward_region(is_first_microbatch=microbatch == 0)
        with torch.set_grad_enabled(not self.forward_only), region:
            x_tH = self.hidden_states(chunk, microbatch, x)
            if model.head is None or chunk < len(model.chunks) - 1:
                return x_tH, None
            x_TH = model.region.copy_to_tp_region(
                model.head.norm(self.pre_forward_hook([model.head], x_tH))
            )
            return self._score(x_TH, self.microbatches[microbatch])

    def hidden_states(self, chunk: int, microbatch: int, x_tH: Tensor | None) -> Tensor:
        model, batch = self.model, self.microbatches[microbatch]
        positions_T = self._own_tokens(batch.positions)
        ctx = ForwardContext(
            self._packed_seq_params(batch),
            None if model.frequencies is None else rotary_table(positions_T, model.frequencies),
            self._dropout(microbatch),
        )
        if x_tH is None:
            assert model.embedding is not None
            tokens_T = self.pre_forward_hook([model.embedding], self._own_tokens(batch.tokens))
            x_tH = model.embedding(tokens_T, positions_T, ctx.dropout)
        for block in model.chunks[chunk]:
            x_tH = self.pre_forward_hook(block.layers, x_tH)
            if block.recomputed and not self.forward_only:
                x_tH = model.kernels.recompute(partial(block, ctx=ctx), x_tH)
            else:
                x_tH = block(x_tH, ctx)
        return x_tH

    def _score(self, x_TH: Tensor, batch: MicroBatch) -> tuple[Tensor, Tensor | None]:
        model, parallel = self.model, self.model.parallel
        labels = batch.labels.reshape(parallel.cp.size, -1)[parallel.cp.rank]
        (targets,) = np.nonzero(labels != NO_TARGET)
        x_NH = x_TH
        if len(targets) < len(labels):
            x_NH = x_TH.index_select(0, to_device(targets, parallel.device))
        labels_N = to_device(labels[targets], parallel.device)
        scale = None if self.forward_only else self.scale
        losses_N, grad_NH = fused_linear_cross_entropy(
            x_NH, labels_N, model.output, model.kernels, scale
        )
        if parallel.tp.rank == 0:
            self.loss += losses_N.sum(dtype=torch.float64)
        return x_NH, grad_NH

    def _own_tokens(self, values: Ids) -> Tensor:
        parallel = self.model.parallel
        return to_device(values.reshape(parallel.cp.size, -1)[parallel.cp.rank], parallel.device)

    def _packed_seq_params(self, batch: MicroBatch) -> PackedSeqParams:
        edges = np.cumsum((0, *batch.segments), dtype=np.int32)
        device = self.model.parallel.device
        return PackedSeqParams(batch.segments, max(batch.segments), to_device(edges, device))

    def _dropout(self, microbatch: int) -> Dropout:
        if self.iteration is None:
            return Dropout(None)
        config, parallel = self.model.config, self.model.parallel
        key = (config.training.seed, self.iteration, microbatch, parallel.dp.rank, parallel.cp.rank)
        return Dropout(key, parallel.tp.rank, config.layout.sequence_parallel)
