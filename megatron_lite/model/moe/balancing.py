"""The routers' auxiliary losses, and the token counts of one training step.

Every loss is written as a sum over tokens, divided by a count for the whole global batch. Each rank
adds the terms of its own tokens, so neither the layout nor padding changes a loss's strength.
Shapes: t this rank's tokens, S the microbatch's sequences, E experts, L sparse layers.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from megatron_lite.config import Config
from megatron_lite.model.moe.routing import Routes, count_tokens, probabilities
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.parallel.transfers import to_device
from megatron_lite.spec.model import MoeSpec, spec_of
from megatron_lite.state import Routing, TokenCounts


class RoutingStep:
    """What this rank's routers add up over the microbatches of one step.

    The gradients are those of `scale` times the job's summed loss. `work` is this replica's part of
    the global batch, and `normalizer` its term of what that loss will be divided by.
    """

    def __init__(
        self,
        config: Config,
        parallel: ParallelContext,
        iteration: int,
        work: TokenCounts,
        normalizer: int,
        scale: float,
    ) -> None:
        self.config, self.parallel, self.seed = config, parallel, (config.training.seed, iteration)
        self.coefficients = config.router.loss_coefficients
        self.layers = spec_of(config).moe_layers
        # A repeated MTP layer has a row for each depth. This gives the first.
        self.rows = {spec.name: row for row, spec in [*enumerate(self.layers.values())][::-1]}
        self.num_experts = config.model.num_experts

        def zeros(columns: int) -> Tensor:
            shape = len(self.layers), columns
            return torch.zeros(shape, dtype=torch.float64, device=parallel.device)

        self.expert_tokens_LE = zeros(self.num_experts)
        self.losses = zeros(len(self.coefficients))
        self.global_counts_LE = zeros(self.num_experts)  # of the microbatches so far
        self.own_extra_flops = 0.0
        if self.coefficients:
            # The step divides all gradients by the normaliser, which these losses must undo. The
            # totals stay on the device, so that nothing waits for them.
            own = np.array([work.tokens, work.samples, normalizer], dtype=np.float64)
            totals = parallel.dp_cp.all_reduce_(to_device(own, parallel.device)) / parallel.cp.size
            self.tokens, self.sequences, total_normalizer = totals.clamp(min=1)
            self.gradient_scale = scale * total_normalizer

    def sums(self) -> Tensor:
        """This rank's terms of the sums that `report` needs."""
        return torch.cat([self.expert_tokens_LE, self.losses], dim=1)

    def report(self, sums: Sequence[float], work: TokenCounts) -> Routing:
        """`sums` and `work` are those of the whole job."""
        table = np.reshape(sums, (len(self.layers), -1))
        tokens_LE, losses = table[:, : self.num_experts], table[:, self.num_experts :]
        return Routing(
            layers=tuple(self.layers),
            expert_tokens=tokens_LE.astype(np.int64).tolist(),
            assignments=work.tokens * self.config.model.moe_router_topk,
            losses=dict(zip(self.coefficients, losses.T.tolist(), strict=True)),
            own_extra_flops=self.own_extra_flops,
        )


@dataclass
class RoutingBatch:
    """One microbatch's part in a `RoutingStep`. A layer that is recomputed counts only once."""

    step: RoutingStep
    sample_lengths: Sequence[int]
    own_tokens: slice  # where this rank's tokens lie in the microbatch
    repeat: int = 0  # how many earlier MTP depths have used the same layer
    # For each layer that has run: the gradient of each balancing loss for the probabilities.
    _slopes: dict[str, dict[str, Tensor]] = field(default_factory=dict)

    @property
    def even_share(self) -> float:
        """The tokens that this rank would have, were the microbatch's dealt out evenly."""
        parallel = self.step.parallel
        return sum(self.sample_lengths) / (parallel.tp.size * parallel.cp.size)

    def repeated(self, repeat: int) -> RoutingBatch:
        """The same microbatch, for one more use of a layer that has counted it already."""
        return RoutingBatch(self.step, self.sample_lengths, self.own_tokens, repeat)

    def has_counted(self, layer: MoeSpec) -> bool:
        return layer.name in self._slopes

    def auxiliary_loss(self, layer: MoeSpec, logits_tE: Tensor, routes: Routes) -> Tensor | None:
        """Count a layer's tokens and losses. Returns what to add to the step's scaled loss."""
        step, row = self.step, self.step.rows[layer.name] + self.repeat
        is_new, losses = not self.has_counted(layer), {}
        slopes = self._slopes.setdefault(layer.name, {})
        if balancing := [key for key in step.coefficients if key != "z_loss"]:
            probs_tE = probabilities(logits_tE, step.config.model)
            if is_new:
                # A fresh top k, which ignores the expert bias, groups and dropping.
                chosen_tK = probs_tE.detach().topk(layer.topk, dim=-1).indices
                slopes |= {key: self._slope(key, chosen_tK, row) for key in balancing}
            for key, slope in slopes.items():
                slope = slope.to(probs_tE.dtype)
                by_token = slope[self._sequence_ids_t] if slope.ndim == 2 else slope
                losses[key] = (probs_tE * by_token).sum()
        if "z_loss" in step.coefficients:
            losses["z_loss"] = logits_tE.logsumexp(dim=-1).square().sum() / step.tokens

        if is_new:
            counts_E = count_tokens(routes.experts_TK, step.num_experts, routes.kept_TK)
            step.expert_tokens_LE[row] += counts_E
            for column, key in enumerate(step.coefficients):
                step.losses[row, column] += losses[key].detach()
        if not losses:
            return None
        total = sum(coefficient * losses[key] for key, coefficient in step.coefficients.items())
        return total * step.gradient_scale

    def _slope(self, key: str, chosen_tK: Tensor, row: int) -> Tensor:
        """A balancing loss's gradient with respect to the router's probabilities: [E] or [S, E].

        The loss of a set of T tokens is E * sum(share * mean probability), which is 1 when even.
        """
        step, parallel, experts = self.step, self.step.parallel, self.step.num_experts
        sets = 1
        if by_sequence := key == "seq_load_balancing_loss":
            sets = len(self.sample_lengths)
            chosen_tK = chosen_tK + experts * self._sequence_ids_t[:, None]
        counts = parallel.tp.all_reduce_(count_tokens(chosen_tK, max(sets, 1) * experts).double())
        if key == "global_load_balancing_loss":
            counts = step.global_counts_LE[row].add_(parallel.dp_cp.all_reduce_(counts))
        else:
            parallel.cp.all_reduce_(counts)
        counts = counts.view(-1, experts) if by_sequence else counts
        assignments = counts.sum(dim=-1, keepdim=True).clamp(min=1)
        divisor = assignments / chosen_tK.shape[1] * step.sequences if by_sequence else step.tokens
        return experts * counts / assignments / divisor

    @cached_property
    def _sequence_ids_t(self) -> Tensor:
        ids = np.repeat(np.arange(len(self.sample_lengths)), self.sample_lengths)
        return to_device(ids[self.own_tokens], self.step.parallel.device)
