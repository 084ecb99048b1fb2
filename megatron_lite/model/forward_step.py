"""Megatron's forward step: one microbatch through one model chunk, and the loss after the last."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from megatron_lite.data.batch import NO_TARGET, MicroBatch
from megatron_lite.data.objective import MEAN_CROSS_ENTROPY, Objective
from megatron_lite.model.gpt import GPTModel
from megatron_lite.model.loss import fused_linear_cross_entropy
from megatron_lite.model.moe.balancing import RoutingBatch, RoutingStep
from megatron_lite.model.seeds import NO_DROPOUT, Dropout
from megatron_lite.parallel.transfers import to_device
from megatron_lite.state import Routing, TokenCounts


class ForwardStep:
    """What the pipeline schedule calls, for the microbatches of one step or evaluation round.

    With an `iteration` it trains: the gradients are those of `scale` times the summed loss.
    Without one it evaluates, with no dropout and no gradients.
    """

    def __init__(
        self,
        model: GPTModel,
        microbatches: Sequence[MicroBatch],
        objective: Objective = MEAN_CROSS_ENTROPY,
        iteration: int | None = None,
        scale: float = 1.0,
    ) -> None:
        self.model, self.microbatches, self.objective = model, microbatches, objective
        self.iteration, self.scale = iteration, scale
        self.forward_only = iteration is None
        if model.training == self.forward_only:
            model.train(not self.forward_only)
        # This rank's terms of the job's sums, in which each target counts once.
        self.loss = torch.zeros((), dtype=torch.float64, device=model.parallel.device)
        self.metrics = {name: torch.zeros_like(self.loss) for name in objective.metric_names}
        self._routing = None
        if iteration is not None and model.spec.moe_layers:
            work = sum((microbatch.work for microbatch in microbatches), TokenCounts())
            self._routing = RoutingStep(
                model.config, model.parallel, iteration, work, objective.normalizer(work), scale
            )

    def __len__(self) -> int:
        return len(self.microbatches)

    def sums(self) -> list[Tensor]:
        """This rank's terms of the sums that `report` needs."""
        return [*self.metrics.values(), *([self._routing.sums()] if self._routing else [])]

    def report(
        self, sums: Sequence[float], work: TokenCounts
    ) -> tuple[dict[str, float], Routing | None]:
        """A step's named metrics, and where its tokens went, from the whole job's sums and work."""
        normalizer = max(self.objective.normalizer(work), 1)
        metrics = {name: sums[index] / normalizer for index, name in enumerate(self.metrics)}
        if self._routing is None:
            return metrics, None
        routing = self._routing.report(sums[len(metrics) :], work)
        return metrics | routing.metrics, routing

    def recv_buffer(self, microbatch: int) -> Tensor:
        """A buffer for the hidden states that pass between stages, or for their gradient."""
        model, own = self.model, self.model.own_tokens(len(self.microbatches[microbatch].tokens))
        shape = (own.stop - own.start, model.config.model.hidden_size)
        return torch.empty(shape, dtype=model.dtype, device=model.parallel.device)

    def forward(
        self, chunk: int, microbatch: int, x: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """A chunk's output. After the last chunk, also the gradient of the loss for that output."""
        model, batch, device = self.model, self.microbatches[microbatch], self.model.parallel.device
        if x is not None and not self.forward_only:
            x.requires_grad_(model.input_needs_grad[chunk])
        own = model.own_tokens(len(batch.tokens))
        routing = self._routing and RoutingBatch(self._routing, batch.sample_lengths, own)
        region = model.kernels.forward_region(is_first_microbatch=microbatch == 0)
        with torch.set_grad_enabled(not self.forward_only), region:
            x = model(
                to_device(batch.tokens, device),
                to_device(batch.positions, device),
                batch.segments,
                padding=len(batch.tokens) - batch.work.tokens,
                hidden_states=x,
                chunk=chunk,
                dropout=self._dropout(microbatch),
                routing=routing,
                return_logits=False,
            )
            return self._loss(x, batch) if model.is_last_stage(chunk) else (x, None)

    def _loss(self, x_TH: Tensor, batch: MicroBatch) -> tuple[Tensor, Tensor | None]:
        """Run the output layer at this rank's N target positions only."""
        model, parallel = self.model, self.model.parallel
        first = parallel.cp.rank * len(x_TH)
        (targets,) = np.nonzero(batch.labels[first : first + len(x_TH)] != NO_TARGET)
        x_NH = x_TH
        if len(targets) < len(x_TH):
            x_NH = x_TH.index_select(0, to_device(targets, parallel.device))
        labels_N = to_device(batch.labels[first + targets], parallel.device)
        weights = self.objective.token_weights(batch)
        weights_N = (
            None if weights is None else to_device(weights[first + targets], parallel.device)
        )
        scale = None if self.forward_only else self.scale
        losses_N, grad_NH = fused_linear_cross_entropy(
            x_NH, labels_N, model.output_layer, model.kernels, scale, weights_N
        )
        if parallel.tp.rank == 0:
            weighted_N = losses_N if weights_N is None else losses_N * weights_N
            self.loss += weighted_N.sum(dtype=torch.float64)
            if not self.forward_only:
                for name, total in self.objective.metric_sums(losses_N, labels_N).items():
                    self.metrics[name] += total
        return x_NH, grad_NH

    def _dropout(self, microbatch: int) -> Dropout:
        if self.iteration is None:
            return NO_DROPOUT
        config, parallel = self.model.config, self.model.parallel
        key = (config.training.seed, self.iteration, microbatch, parallel.dp.rank, parallel.cp.rank)
        return Dropout(key, parallel.tp.rank, config.layout.sequence_parallel)
