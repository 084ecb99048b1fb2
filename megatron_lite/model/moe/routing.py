"""Top-k routing, as pure functions of the router's logits. T tokens, E experts, K chosen."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.config import ModelConfig

SINKHORN_TOLERANCE = 1e-4
MAX_SINKHORN_ITERATIONS = 1000
MAX_SINKHORN_LOGIT = 50  # its exponential, times a column's factor, must fit fp32


class Routes(NamedTuple):
    """Each token's experts, and the weights of their outputs."""

    experts_TK: Tensor
    weights_TK: Tensor  # 0 where the token was dropped
    kept_TK: Tensor | None = None  # None: no token was dropped


def topk_routing(
    logits_TE: Tensor, model: ModelConfig, bias_E: Tensor | None, use_sinkhorn: bool = False
) -> Routes:
    """The expert bias and Sinkhorn change which experts are chosen, but never their weights."""
    is_softmax, k = model.moe_router_score_function == "softmax", model.moe_router_topk
    softmax_after = is_softmax and not model.moe_router_pre_softmax
    scores_TE = logits_TE if softmax_after else _scores(logits_TE, model)

    choice_TE = sinkhorn(logits_TE.detach()) if use_sinkhorn else scores_TE.detach()
    if bias_E is not None:
        choice_TE = choice_TE + bias_E
    if model.moe_router_num_groups and model.moe_router_group_topk:
        groups = (model.moe_router_num_groups, model.moe_router_group_topk)
        score_topk = model.moe_router_group_score_topk or k // model.moe_router_group_topk
        choice_TE = _limit_to_best_groups(choice_TE, score_topk, *groups)
    experts_TK = choice_TE.topk(k, dim=-1).indices

    weights_TK = scores_TE.gather(1, experts_TK)
    if softmax_after:
        weights_TK = weights_TK.softmax(dim=-1)
    elif not is_softmax and k > 1:
        weights_TK = _normalized(weights_TK)
    if model.moe_router_topk_scaling_factor:
        weights_TK = weights_TK * model.moe_router_topk_scaling_factor
    return Routes(experts_TK, weights_TK)


def probabilities(logits_TE: Tensor, model: ModelConfig) -> Tensor:
    """Each token's distribution over all experts, on which the load-balancing losses act."""
    scores_TE = _scores(logits_TE, model)
    return scores_TE if model.moe_router_score_function == "softmax" else _normalized(scores_TE)


def drop_over_capacity(routes: Routes, num_experts: int, factor: float, policy: str) -> Routes:
    """Each expert keeps its tokens of the largest weight (`probs`), or its first (`position`)."""
    experts_N, weights_N = routes.experts_TK.flatten(), routes.weights_TK.detach().flatten()
    capacity = math.ceil(len(experts_N) / num_experts * factor)
    ordinals_N = torch.arange(len(experts_N), device=experts_N.device)
    queue_N = weights_N.argsort(descending=True, stable=True) if policy == "probs" else ordinals_N
    sorted_N, by_expert_N = experts_N[queue_N].sort(stable=True)
    place_in_queue_N = ordinals_N - torch.searchsorted(sorted_N, sorted_N)
    kept_N = torch.empty_like(experts_N, dtype=torch.bool)
    kept_N.scatter_(0, queue_N[by_expert_N], place_in_queue_N < min(capacity, len(experts_N)))
    kept_TK = kept_N.view_as(routes.experts_TK)
    return Routes(routes.experts_TK, routes.weights_TK * kept_TK, kept_TK)


def count_tokens(experts: Tensor, num_experts: int, kept: Tensor | None = None) -> Tensor:
    """`torch.bincount`, which on a GPU would wait for the device to learn its output's size."""
    ones = torch.ones_like(experts) if kept is None else kept.long()
    return experts.new_zeros(num_experts).scatter_add_(0, experts.flatten(), ones.flatten())


def sinkhorn(logits_TE: Tensor) -> Tensor:
    """Rescale `exp(logits)` until all tokens, and all experts, have equal sums.

    The test for convergence reads the device in each iteration, as Megatron's does.
    """
    # One overflow would make every factor NaN, and send all tokens to the same experts. Shifting a
    # token's logits only changes its own factor.
    largest_T1 = logits_TE.amax(dim=-1, keepdim=True)
    shift_T1 = largest_T1 * (largest_T1.abs() > MAX_SINKHORN_LOGIT)
    cost_TE, (tokens, experts) = (logits_TE - shift_T1).exp(), logits_TE.shape
    if not tokens:
        return cost_TE
    columns_E = cost_TE.new_ones(experts)
    for _ in range(MAX_SINKHORN_ITERATIONS):
        rows_T = 1 / tokens / (cost_TE @ columns_E + 1e-8)
        columns_E, before_E = 1 / experts / (rows_T @ cost_TE + 1e-8), columns_E
        if not (columns_E - before_E).abs().mean() > SINKHORN_TOLERANCE:  # NaN ends it too
            break
    return rows_T[:, None] * cost_TE * columns_E


def _scores(logits_TE: Tensor, model: ModelConfig) -> Tensor:
    if model.moe_router_score_function == "softmax":
        return logits_TE.softmax(dim=-1)
    if model.moe_router_score_function == "sigmoid":
        return logits_TE.sigmoid()
    # Where softplus underflows to 0, the square root's gradient would be infinite.
    return F.softplus(logits_TE).clamp(min=1e-30).sqrt()


def _normalized(scores: Tensor) -> Tensor:
    return scores / (scores.sum(dim=-1, keepdim=True) + 1e-20)


def _limit_to_best_groups(
    choice_TE: Tensor, score_topk: int, groups: int, group_topk: int
) -> Tensor:
    """DeepSeek's group-limited routing: rule out the experts outside a token's best groups."""
    choice_TGe = choice_TE.unflatten(1, (groups, -1))
    group_scores_TG = choice_TGe.topk(score_topk, dim=-1).values.sum(dim=-1)
    best = group_scores_TG.topk(group_topk, dim=-1).indices
    ruled_out_TG = torch.ones_like(group_scores_TG, dtype=torch.bool).scatter_(1, best, False)
    return choice_TGe.masked_fill(ruled_out_TG[..., None], -math.inf).flatten(1)
