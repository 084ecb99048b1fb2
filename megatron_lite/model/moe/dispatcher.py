"""The all-to-all token dispatcher, which stands in for all of Megatron's.

Tokens are sorted by expert, sent to their experts' ranks, and sent back. Under expert tensor
parallelism (ETP) each rank's part of an expert counts as an expert of its own: a token goes to all
of them, and the weighted sum at the end also adds up their partial outputs.
Shapes: t tokens, K choices each, N rows sorted by expert, H hidden.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from megatron_lite.kernels.interface import TokensPerExpert
from megatron_lite.kernels.permutation import Permutation
from megatron_lite.model.moe.routing import Routes, count_tokens
from megatron_lite.parallel.mappings import all_to_all_async
from megatron_lite.parallel.sharded_module import LayerBuildContext


class Dispatch:
    """One microbatch's round trip through one layer's experts: `send`, and then `combine`.

    Under expert parallelism it reads the split sizes from the device, once. Without, it reads none.
    """

    def __init__(self, routes: Routes, build: LayerBuildContext) -> None:
        self._group, self._ops = build.parallel.ep, build.kernels.ops
        layout, ranks = build.config.layout, self._group.size
        local = build.config.model.num_experts // layout.ep
        experts_tK, self._weights_tK, kept_tK = routes
        if ranks == 1:  # dropped tokens have a weight of 0; leaving them out would need a read
            self._sorted = Permutation.sorting(experts_tK)
            self.tokens_per_expert = TokensPerExpert(count_tokens(experts_tK, local))
            return

        if (etp := layout.expert_tp) > 1:
            first_tK = experts_tK // local * (etp * local) + experts_tK % local
            parts = local * torch.arange(etp, device=experts_tK.device)
            experts_tK = (first_tK[..., None] + parts).flatten(1)
            self._weights_tK = self._weights_tK.repeat_interleave(etp, dim=1)
            kept_tK = None if kept_tK is None else kept_tK.repeat_interleave(etp, dim=1)
        sent = count_tokens(experts_tK, ranks * local, kept_tK).view(ranks, local)
        received = self._group.all_to_all(sent)
        counts = torch.stack([sent, received]).cpu()
        self._sent, self._received = counts.sum(dim=2).tolist()
        self.tokens_per_expert = TokensPerExpert(received.sum(dim=0), counts[1].sum(dim=0).tolist())
        self._sorted = Permutation.sorting(experts_tK, kept_tK, sum(self._sent))

        # Rows arrive sorted by the rank that sent them, and only then by expert.
        self._regrouped = None
        if local > 1:
            experts = torch.arange(local, device=sent.device).repeat(ranks)
            arriving = experts.repeat_interleave(received.flatten(), output_size=self.num_rows)
            self._regrouped = Permutation.sorting(arriving[:, None])

    @property
    def num_rows(self) -> int:
        """The rows that this rank's experts compute."""
        return sum(self._received) if self._group.size > 1 else len(self._sorted.sources_N)

    def send(self, x_tH: Tensor) -> Callable[[], Tensor]:
        """Start the all-to-all. Call the result to wait for this rank's rows, sorted by expert."""
        x_NH = self._sorted.permute(x_tH, self._ops)
        if self._group.size == 1:
            return lambda: x_NH
        arrive = all_to_all_async(x_NH, self._group, self._sent, self._received)
        if (regrouped := self._regrouped) is None:
            return arrive
        return lambda: regrouped.permute(arrive(), self._ops)

    def combine(self, y_NH: Tensor) -> Tensor:
        """Return the experts' outputs to their tokens, and sum them with the routing weights."""
        if self._group.size > 1:
            if self._regrouped:
                y_NH = self._regrouped.inverse().permute(y_NH, self._ops)
            y_NH = all_to_all_async(y_NH, self._group, self._received, self._sent)()
        return self._sorted.unpermute(y_NH, self._weights_tK, self._ops)
