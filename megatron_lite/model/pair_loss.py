"""The fused output layer and cross-entropy under a `PairObjective`, such as DPO's.

The fused loss makes its gradients while it holds a chunk of logits, but the factor on a token's
loss is known only once both sides of its pair are scored. So a chunk here is a run of whole pairs,
and the logits are computed once. Only the rows that do not fit in a chunk, of a very long pair or
under context parallelism, are scored first and computed again. A frozen output layer needs neither:
its input's gradient can be scaled afterwards.

Shapes: N this rank's targets, P pairs, and 2 for their sides.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megatron_lite.data.batch import MicroBatch
from megatron_lite.data.objective import PairObjective
from megatron_lite.data.pairs import side_edges
from megatron_lite.model.gpt import GPTModel
from megatron_lite.model.loss import WeightsOfLosses, fused_linear_cross_entropy
from megatron_lite.parallel.transfers import to_device
from megatron_lite.spec.loss_chunks import pair_chunk_rows


class PairLoss:
    """One microbatch. `targets` are the positions in it of the rows of `x_NH`."""

    def __init__(
        self,
        model: GPTModel,
        objective: PairObjective,
        batch: MicroBatch,
        targets: NDArray[np.intp],
    ) -> None:
        self._model, self._objective, device = model, objective, model.parallel.device
        self._labels_N = to_device(batch.labels[targets], device)
        side_rows = np.searchsorted(targets, side_edges(batch))
        self._first_rows: list[int] = side_rows[::2].tolist()  # of each pair, and the end
        self._rows_P2 = to_device(np.diff(side_rows).reshape(-1, 2), device)
        self.constants = to_device(objective.pair_constants(batch), device)
        self.scores_P2 = torch.zeros_like(self._rows_P2, dtype=torch.float64)

    @torch.no_grad()
    def run(self, x_NH: Tensor, scale: float | None) -> Tensor | None:
        """Fill `scores_P2`. Returns the input's gradient, as `fused_linear_cross_entropy` does."""
        model, pairs, rows = self._model, len(self.scores_P2), slice(0, len(x_NH))
        if not pairs:
            return self._fused(x_NH, rows, scale)[1]
        if scale is None or not model.spec.output_trains:
            losses_N, grad_NH = self._fused(x_NH, rows, scale)
            self._score(slice(0, pairs), losses_N)
            if grad_NH is None:
                return None
            return grad_NH.mul_(self._weights(slice(0, pairs), losses_N)[:, None])

        limit = pair_chunk_rows(len(model.output_layer.weight), on_gpu=x_NH.is_cuda)
        # Context-parallel ranks share pairs, and would wait for each other at every chunk.
        is_shared = model.parallel.cp.size > 1
        runs = [slice(0, pairs)] if is_shared else whole_pairs(self._first_rows, limit)
        grads = [grad for run in runs for grad in self._train(x_NH, run, limit, scale)]
        if not x_NH.requires_grad:
            return None
        return grads[0] if len(grads) == 1 else torch.cat(grads)

    def _train(self, x_NH: Tensor, pairs: slice, limit: int, scale: float) -> list[Tensor]:
        """The gradients of a run of pairs, whose last `limit` rows are held as one chunk."""
        start, end = self._first_rows[pairs.start], self._first_rows[pairs.stop]
        excess = slice(start, max(start, end - limit))
        excess_losses = [self._fused(x_NH, excess, None)[0]] if excess.stop > start else []
        weights: list[Tensor] = []

        def weigh(held_losses: Tensor) -> Tensor:
            losses = torch.cat([*excess_losses, held_losses])
            self._score(pairs, losses)
            weights.extend(self._weights(pairs, losses).tensor_split([excess.stop - start]))
            return weights[1]

        if start == end:  # a context-parallel rank with no target still takes part in the sum
            weigh(x_NH.new_zeros(0))
        grads = [self._fused(x_NH, slice(excess.stop, end), scale, weigh)[1]]
        if excess_losses:
            grads.insert(0, self._fused(x_NH, excess, scale, weights[0])[1])
        return [grad for grad in grads if grad is not None]

    def _fused(
        self,
        x_NH: Tensor,
        rows: slice,
        scale: float | None,
        weights: Tensor | WeightsOfLosses | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        model, x_nH = self._model, x_NH[rows].detach().requires_grad_(x_NH.requires_grad)
        return fused_linear_cross_entropy(
            x_nH, self._labels_N[rows], model.output_layer, model.kernels, scale, weights
        )

    def _score(self, pairs: slice, losses_n: Tensor) -> None:
        scores_p2 = self.scores_P2[pairs]
        if len(losses_n):
            # Unlike `index_add_`, this adds in a fixed order. `unsafe` spares a device read.
            lengths = self._rows_P2[pairs].flatten()
            sums = torch.segment_reduce(losses_n.double(), "sum", lengths=lengths, unsafe=True)
            scores_p2.sub_(sums.view(-1, 2))
        self._model.parallel.cp.all_reduce_(scores_p2)

    def _weights(self, pairs: slice, losses_n: Tensor) -> Tensor:
        """The factor on each token's cross-entropy, which is minus its term of the score."""
        _, slopes_p2 = self._objective.pair_losses(self.scores_P2[pairs], self.constants[pairs])
        by_side, lengths = -slopes_p2.flatten().to(losses_n.dtype), self._rows_P2[pairs].flatten()
        return by_side.repeat_interleave(lengths, output_size=len(losses_n))


def whole_pairs(first_rows: Sequence[int], limit: int) -> Iterator[slice]:
    """Runs of consecutive pairs with at most `limit` rows. A longer pair is a run by itself."""
    start, count = 0, len(first_rows) - 1
    for pair in range(1, count):
        if first_rows[pair + 1] - first_rows[start] > limit:
            yield slice(start, pair)
            start = pair
    yield slice(start, count)
