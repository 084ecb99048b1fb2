"""Running microbatches through the model, one chunk at a time."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from megatron_lite.data.batch import NO_TARGET, Ids, MicroBatch
from megatron_lite.kernels.interface import Segments
from megatron_lite.model.blocks import Surroundings
from megatron_lite.model.gpt import GPT
from megatron_lite.model.loss import cross_entropy
from megatron_lite.model.rotary import rotary_table
from megatron_lite.model.seeds import Dropout
from megatron_lite.parallel.sharded_module import Sharded
from megatron_lite.parallel.transfers import to_device

Gate = Callable[[Sequence[Sharded], Tensor], Tensor]
"""Told which blocks are about to run, and on what. Returns the input to use instead.

This is where the optimizer waits for weights, and learns when gradients are complete.
"""


class Pass:
    """Some microbatches on their way through the model: what the pipeline executor drives.

    With an `iteration` it is a training pass, whose gradients are those of `scale` times the
    summed loss. Without one there is no dropout, and no gradient.
    """

    def __init__(
        self,
        model: GPT,
        microbatches: Sequence[MicroBatch],
        gate: Gate = lambda blocks, x: x,
        iteration: int | None = None,
        scale: float = 1.0,
    ) -> None:
        self.model, self.microbatches, self.gate = model, microbatches, gate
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
        model, sharers = self.model, self.model.region.token_sharers
        ranks = model.parallel.cp.size * (sharers.size if sharers else 1)
        shape = (len(self.microbatches[microbatch].tokens) // ranks, model.config.model.hidden_size)
        return torch.empty(shape, dtype=model.dtype, device=model.parallel.device)

    def forward(
        self, chunk: int, microbatch: int, x: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """A chunk's output. The model's last chunk also gives the gradient to start from."""
        model = self.model
        with torch.set_grad_enabled(not self.forward_only), model.kernels.forward_region():
            x_tH = self.hidden_states(chunk, microbatch, x)
            if model.head is None or chunk < len(model.chunks) - 1:
                return x_tH, None
            x_TH = model.region(model.head.norm(self.gate([model.head], x_tH)))
            return self._score(x_TH, self.microbatches[microbatch])

    def hidden_states(self, chunk: int, microbatch: int, x_tH: Tensor | None) -> Tensor:
        model, batch = self.model, self.microbatches[microbatch]
        positions_T = self._own_tokens(batch.positions)
        around = Surroundings(
            self._segments(batch),
            None if model.frequencies is None else rotary_table(positions_T, model.frequencies),
            self._dropout(microbatch),
        )
        if x_tH is None:
            assert model.embedding is not None
            tokens_T = self.gate([model.embedding], self._own_tokens(batch.tokens))
            x_tH = model.embedding(tokens_T, positions_T, around.dropout)
        for span in model.chunks[chunk]:
            x_tH = self.gate(span.layers, x_tH)
            if span.recomputed and not self.forward_only:
                x_tH = model.kernels.recompute(partial(span, around=around), x_tH)
            else:
                x_tH = span(x_tH, around)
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
        losses_N, grad_NH = cross_entropy(x_NH, labels_N, model.output, model.kernels, scale)
        if parallel.tp.rank == 0:
            self.loss += losses_N.sum(dtype=torch.float64)
        return x_NH, grad_NH

    def _own_tokens(self, values: Ids) -> Tensor:
        parallel = self.model.parallel
        return to_device(values.reshape(parallel.cp.size, -1)[parallel.cp.rank], parallel.device)

    def _segments(self, batch: MicroBatch) -> Segments:
        edges = np.cumsum((0, *batch.segments), dtype=np.int32)
        device = self.model.parallel.device
        return Segments(batch.segments, max(batch.segments), to_device(edges, device))

    def _dropout(self, microbatch: int) -> Dropout:
        if self.iteration is None:
            return Dropout(None)
        config, parallel = self.model.config, self.model.parallel
        key = (config.training.seed, self.iteration, microbatch, parallel.dp.rank, parallel.cp.rank)
        return Dropout(key, parallel.tp.rank, config.layout.sequence_parallel)
