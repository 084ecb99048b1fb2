"""Megatron's forward step: one microbatch through one model chunk, and the loss after the last."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megatron_lite.data.batch import NO_TARGET, MicroBatch
from megatron_lite.data.objective import MEAN_CROSS_ENTROPY, Objective, PairObjective
from megatron_lite.kernels.functions import accumulation_dtype
from megatron_lite.kernels.wgrad_queue import WgradQueue
from megatron_lite.model.blocks.losses import BlockLossBatch, BlockLossStep
from megatron_lite.model.gpt import GPTModel
from megatron_lite.model.loss import fused_linear_cross_entropy
from megatron_lite.model.moe.balancing import RoutingBatch, RoutingStep
from megatron_lite.model.mtp_loss import MtpStep
from megatron_lite.model.pair_loss import PairLoss
from megatron_lite.model.seeds import NO_DROPOUT, Dropout
from megatron_lite.model.user_loss import linear_user_loss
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
        self.pair_scores: dict[int, Tensor] = {}  # by microbatch, under a `PairObjective`
        self._routing = self._mtp = self._block_losses = None
        if iteration is None:
            return
        config, parallel = model.config, model.parallel
        work = sum((microbatch.work for microbatch in microbatches), TokenCounts())
        normalizer = objective.normalizer(work)
        if model.spec.moe_layers:
            self._routing = RoutingStep(config, parallel, iteration, work, normalizer, scale)
        if model.spec.mtp:
            self._mtp = MtpStep(model, microbatches, objective)
        if any(block.loss_names for block in config.model.blocks):
            self._block_losses = BlockLossStep(config.model, parallel, work, normalizer, scale)

    def __len__(self) -> int:
        return len(self.microbatches)

    def sums(self) -> list[Tensor]:
        """This rank's terms of the sums that `report` needs."""
        parts = (part.sums() for part in (self._block_losses, self._mtp, self._routing) if part)
        return [*self.metrics.values(), *parts]

    def report(
        self, sums: Sequence[float], work: TokenCounts
    ) -> tuple[dict[str, float], Routing | None]:
        """A step's named metrics, and where its tokens went, from the whole job's sums and work."""
        normalizer = max(self.objective.normalizer(work), 1)
        metrics = {name: sums[index] / normalizer for index, name in enumerate(self.metrics)}
        sums = sums[len(metrics) :]
        if self._block_losses:
            metrics |= self._block_losses.report(
                sums[: (count := len(self._block_losses.totals))], work
            )
            sums = sums[count:]
        if self._mtp:
            metrics |= self._mtp.report(sums[: (count := self._mtp.sums().numel())])
            sums = sums[count:]
        if self._routing is None:
            return metrics, None
        routing = self._routing.report(sums, work)
        return metrics | routing.metrics, routing

    def recv_buffer(self, chunk: int, microbatch: int, backward: bool) -> Tensor:
        """A buffer for the hidden states that pass between stages, or for their gradient."""
        model, own = self.model, self.model.own_tokens(len(self.microbatches[microbatch].tokens))
        sender = model.stage_of(chunk) - (not backward)
        depths = self._mtp.depths if self._mtp and sender >= model.mtp_stage else 0
        shape = (own.stop - own.start, (1 + depths) * model.config.model.hidden_size)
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
        shifted = self._mtp.batches[microbatch][1:] if self._mtp else []
        runs_mtp, losses = model.stage_of(chunk) == model.mtp_stage, self._block_losses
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
                mtp_ids=[to_device(each.tokens, device) for each in shifted if runs_mtp],
                block_losses=losses and BlockLossBatch(losses, batch.work.tokens),
                return_logits=False,
            )
            if not model.is_last_stage(chunk):
                return x, None
            with model.output_layer.whole():
                return self._loss(x, microbatch, [batch, *shifted])

    def wgrad_queue(self, chunk: int) -> WgradQueue | None:
        model = self.model
        return model.kernels.wgrads if model.splits_backward[model.stage_of(chunk)] else None

    def _loss(
        self, x: Tensor, microbatch: int, batches: Sequence[MicroBatch]
    ) -> tuple[Tensor, Tensor | None]:
        """Run the output layer at this rank's N target positions only.

        `batches` are the microbatch and its shift for each MTP depth. `x` has the hidden states of
        them all, side by side.
        """
        parallel, x_TH = self.model.parallel, x
        first = parallel.cp.rank * len(x)
        targets = [np.flatnonzero(b.labels[first : first + len(x)] != NO_TARGET) for b in batches]
        if self._mtp is None:
            if len(targets[0]) < len(x_TH):
                x_TH = x_TH.index_select(0, to_device(targets[0], parallel.device))
            if isinstance(self.objective, PairObjective):
                return x_TH, self._pair_loss(self.objective, x_TH, microbatch, first + targets[0])
            return x_TH, self._cross_entropy(0, x_TH, batches[0], first + targets[0])

        rows = np.concatenate([own * len(batches) + depth for depth, own in enumerate(targets)])
        x = x.reshape(len(x) * len(batches), -1).index_select(0, to_device(rows, parallel.device))
        grads = []
        for depth, x_NH in enumerate(x.split([len(own) for own in targets])):
            # MTP may train on top of a frozen model, whose own loss then needs no gradient.
            x_NH = x_NH if depth or self.model.spec.output.needs_dgrad else x_NH.detach()
            grad_NH = self._cross_entropy(depth, x_NH, batches[depth], first + targets[depth])
            grads.append(torch.zeros_like(x_NH) if grad_NH is None else grad_NH)
        return x, torch.cat(grads)

    def _cross_entropy(
        self, depth: int, x_NH: Tensor, batch: MicroBatch, targets: NDArray[np.intp]
    ) -> Tensor | None:
        """Add up the loss of the next token, or of an MTP depth. Returns the input's gradient."""
        model, device, mtp = self.model, self.model.parallel.device, self._mtp if depth else None
        labels_N = to_device(batch.labels[targets], device)
        weights = self.objective.token_weights(batch)
        factors_N = weights_N = None if weights is None else to_device(weights[targets], device)
        if mtp:
            factor = mtp.factors_D[depth - 1].to(accumulation_dtype(x_NH.dtype))
            factors_N = factor.expand(len(targets)) if weights_N is None else factor * weights_N
        scale = None if self.forward_only else self.scale
        is_top_N = torch.zeros_like(labels_N, dtype=torch.bool) if mtp else None
        given = (x_NH, labels_N, model.output_layer, model.kernels, scale, factors_N, is_top_N)
        if function := self.objective.function_of_logits:
            losses_N, cross_entropy_N, grad_NH = linear_user_loss(function, *given)
        else:
            losses_N, grad_NH = fused_linear_cross_entropy(*given)
            cross_entropy_N = losses_N
        if model.parallel.tp.rank > 0:
            return grad_NH
        loss = (losses_N if weights_N is None else losses_N * weights_N).sum(dtype=torch.float64)
        if mtp and is_top_N is not None:
            mtp.add(depth, loss, is_top_N)
            return grad_NH
        self.loss += loss
        for name, total in self.objective.metric_sums(cross_entropy_N, labels_N).items():
            self.metrics[name] += total
        return grad_NH

    def _pair_loss(
        self, objective: PairObjective, x_NH: Tensor, microbatch: int, targets: NDArray[np.intp]
    ) -> Tensor | None:
        """Add up the losses of a microbatch's pairs. Returns the input's gradient."""
        pairs = PairLoss(self.model, objective, self.microbatches[microbatch], targets)
        grad_NH = pairs.run(x_NH, None if self.forward_only else self.scale)
        if self.model.parallel.tp.rank == self.model.parallel.cp.rank == 0:
            self.pair_scores[microbatch] = scores_P2 = pairs.scores_P2
            self.loss += objective.pair_losses(scores_P2, pairs.constants)[0].sum()
            for name, total in objective.pair_metrics(scores_P2, pairs.constants).items():
                self.metrics[name] += total
        return grad_NH

    def _dropout(self, microbatch: int) -> Dropout:
        if self.iteration is None:
            return NO_DROPOUT
        config, parallel = self.model.config, self.model.parallel
        key = (config.training.seed, self.iteration, microbatch, parallel.dp.rank, parallel.cp.rank)
        return Dropout(key, parallel.tp.rank, config.layout.sequence_parallel)
