"""The mixture-of-experts layer: a router, the routed experts, and any shared expert.

Shapes: t this rank's tokens, N the rows that its experts compute, H hidden, E experts.
"""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.kernels.functions import accumulation_dtype
from megatron_lite.kernels.fused import with_bias
from megatron_lite.kernels.interface import LinearOutput, TokensPerExpert
from megatron_lite.model.forward_context import ForwardContext, add_auxiliary_loss
from megatron_lite.model.mlp import MLP, recompute_activation
from megatron_lite.model.moe.dispatcher import Dispatch
from megatron_lite.model.moe.routing import Routes, drop_over_capacity, topk_routing
from megatron_lite.parallel.layers import ExpertLinear, ReplicatedLinear
from megatron_lite.parallel.sharded_module import LayerBuildContext, ShardedModule
from megatron_lite.spec.flops import flops_per_expert_token
from megatron_lite.spec.model import MoeSpec


class MoELayer(ShardedModule):
    """Padding reaches no expert. A rank with no tokens runs the same steps, on empty tensors."""

    def __init__(self, spec: MoeSpec, build: LayerBuildContext) -> None:
        super().__init__(build)
        self.spec, self.recomputes = spec, build.config.layout.recomputes("moe")
        self.router = TopKRouter(spec, build)
        self.experts = GroupedMLP(spec, build)
        shared = spec.shared_expert
        self.shared_expert = MLP(shared, build, "shared_experts") if shared else None
        self.shared_gate = ReplicatedLinear(spec.shared_gate, build) if spec.shared_gate else None

    def forward(self, x_tH: Tensor, ctx: ForwardContext) -> LinearOutput:
        if self.recomputes and x_tH.requires_grad:
            return LinearOutput(self.build.kernels.recompute(lambda x: self._forward(x, ctx), x_tH))
        return LinearOutput(self._forward(x_tH, ctx))

    def _forward(self, x_tH: Tensor, ctx: ForwardContext) -> Tensor:
        is_counted = ctx.routing is not None and not ctx.routing.has_counted(self.spec)
        padding = len(x_tH) - len(ctx.own_ids)
        real_tH = x_tH[: len(ctx.own_ids)] if padding else x_tH
        routes = self.router(real_tH, ctx)
        dispatch = Dispatch(routes, self.build)

        arrive = dispatch.send(real_tH)
        shared_tH = self._shared(x_tH, ctx)  # overlaps the all-to-all, and in backward its reverse
        out_tH = dispatch.combine(self.experts(arrive(), dispatch.tokens_per_expert, ctx))

        if ctx.routing and is_counted:
            even = ctx.routing.even_share * self.spec.topk
            rows = dispatch.num_rows / self.build.config.layout.expert_tp
            ctx.routing.step.own_extra_flops += (rows - even) * flops_per_expert_token(self.spec)
        out_tH = F.pad(out_tH, (0, 0, 0, padding)) if padding else out_tH
        return out_tH if shared_tH is None else out_tH + shared_tH

    def _shared(self, x_tH: Tensor, ctx: ForwardContext) -> Tensor | None:
        if self.shared_expert is None:
            return None
        out_tH = with_bias(self.shared_expert(x_tH, ctx))
        gate = self.shared_gate
        return out_tH if gate is None else out_tH * gate(x_tH, ctx.dropout).sigmoid()


class TopKRouter(ShardedModule):
    """Jitter, Sinkhorn and dropping act only in training, so that evaluation stays exact."""

    def __init__(self, spec: MoeSpec, build: LayerBuildContext) -> None:
        super().__init__(build)
        self.spec, self.settings = spec, build.config.router
        self.linear = ReplicatedLinear(spec.router, build)
        self.expert_bias = build.new_parameter(spec.expert_bias) if spec.expert_bias else None
        self.register_shard(spec.expert_bias, self.expert_bias)

    def forward(self, x_tH: Tensor, ctx: ForwardContext) -> Routes:
        settings, model, batch = self.settings, self.build.config.model, ctx.routing
        logits_tE = self._logits(x_tH, ctx)
        use_sinkhorn = batch is not None and "sinkhorn" in settings.moe_router_load_balancing_type
        routes = topk_routing(logits_tE, model, self.expert_bias, use_sinkhorn)
        if batch is None:
            return routes
        if factor := settings.moe_expert_capacity_factor:
            policy = settings.moe_token_drop_policy
            routes = drop_over_capacity(routes, model.num_experts, factor, policy)
        loss = batch.auxiliary_loss(self.spec, logits_tE, routes)
        return routes._replace(weights_TK=add_auxiliary_loss(routes.weights_TK, loss))

    def _logits(self, x_tH: Tensor, ctx: ForwardContext) -> Tensor:
        settings, name = self.settings, self.spec.name
        if ctx.routing and (epsilon := settings.moe_input_jitter_eps):
            noise_tH = ctx.token_noise(f"{name}.jitter", x_tH.shape[1])
            x_tH = x_tH * (1 + epsilon * noise_tH).to(x_tH.dtype)
        if settings.moe_router_dtype:
            wide = torch.float64 if settings.moe_router_dtype == "fp64" else torch.float32
            x_tH = x_tH.to(torch.promote_types(x_tH.dtype, wide))
        logits_tE: Tensor = self.linear(x_tH, ctx.dropout).to(accumulation_dtype(x_tH.dtype))
        if settings.moe_router_force_load_balancing and ctx.kv_cache is None:
            # Random routing, through which the gradient passes straight.
            normal_tE = (
                math.sqrt(2) * ctx.token_noise(f"{name}.logits", logits_tE.shape[1]).erfinv()
            )
            logits_tE = logits_tE - logits_tE.detach() + normal_tE
        return logits_tE

    @torch.no_grad()
    def update_expert_bias(self, tokens_E: Tensor) -> None:
        """DeepSeek-V3's loss-free balancing: raise the bias of experts below the mean load."""
        if self.expert_bias is not None and self.spec.updates_expert_bias:
            direction_E = (tokens_E.sum() - len(tokens_E) * tokens_E).sign()
            rate = self.settings.moe_router_bias_update_rate
            self.expert_bias.add_(direction_E.to(self.expert_bias.dtype), alpha=rate)


class GroupedMLP(ShardedModule):
    """This rank's experts, or under expert tensor parallelism its part of each."""

    def __init__(self, spec: MoeSpec, build: LayerBuildContext) -> None:
        super().__init__(build)
        layout = build.config.layout
        count, ep_rank = len(spec.experts) // layout.ep, build.parallel.ep.rank // layout.expert_tp
        own = slice(ep_rank * count, (ep_rank + 1) * count)
        self.recomputes = layout.recomputes("moe_act")
        self.any_expert_trains = any(expert.trains for expert in spec.experts)
        self.fc1 = ExpertLinear([expert.fc1 for expert in spec.experts], own, build)
        self.fc2 = ExpertLinear([(expert.down,) for expert in spec.experts], own, build)

    def forward(self, x_NH: Tensor, tokens: TokensPerExpert, ctx: ForwardContext) -> Tensor:
        trains = self.any_expert_trains and self.training
        out_NH = self.build.kernels.run_experts(partial(self._mlps, ctx), x_NH, tokens, trains)
        # Even if this rank's experts are frozen, it must join the all-to-all of the gradients.
        return out_NH.requires_grad_() if trains else out_NH

    def _mlps(self, ctx: ForwardContext, x_NH: Tensor, tokens: TokensPerExpert) -> Tensor:
        x_Nf = LinearOutput(self.fc1(x_NH, tokens, ctx.dropout))
        activation = self.build.kernels.ops.activation

        def fc2(x: Tensor) -> LinearOutput:
            return LinearOutput(self.fc2(x, tokens, ctx.dropout))

        if self.recomputes and self.training:
            return recompute_activation(activation, x_Nf, fc2).values
        return fc2(activation(x_Nf)).values
