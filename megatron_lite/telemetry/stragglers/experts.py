"""Separates uneven routing from the speed of a device, for the diagnosis of a sparse model.

A rank's compute time is modelled as speed x (other FLOPs + price x expert FLOPs). The *price* of an
expert's FLOP depends on the kernels and the sizes, so it is fitted to the ranks of each stage.

Shapes: T steps, R ranks, S pipeline stages, P ranks of a stage, L sparse layers, G the EP size,
C candidate prices.
"""

import numpy as np

from megatron_lite.config import Config, ParallelConfig
from megatron_lite.spec.flops import flops_per_expert_token
from megatron_lite.spec.model import spec_of
from megatron_lite.spec.ranks import expert_rank_groups
from megatron_lite.spec.stages import all_layers_of_rank
from megatron_lite.state import Step
from megatron_lite.telemetry.stragglers.timings import AnyArray, JobTimings

_PRICES_C = np.geomspace(1 / 64, 4, 65)  # from a model so small that overheads are all its time
_PRICE_MARGIN = 1.3  # time is not quite linear in the tokens
_OUTLIER = 25.0  # squared sigmas. No rank counts for more in the fit: it may be a slow device.


def expert_work(config: Config, pp_rank: int, ep_rank: int, step: Step) -> tuple[float, ...]:
    """One rank's `expert_flops` and `expert_excess` in a step. Empty for a dense model."""
    if step.routing is None:
        return ()
    layout, own_layers = config.layout, set(all_layers_of_rank(config, pp_rank))
    layers = spec_of(config).moe_layers.items()
    flops_L = np.array([flops_per_expert_token(moe) * (n in own_layers) for n, moe in layers])
    assignments = step.own_tokens * config.model.moe_router_topk / (layout.tp * layout.cp)
    tokens_LG = np.reshape(step.routing.expert_tokens, (len(layers), layout.ep, -1)).sum(axis=-1)
    excess_G = flops_L @ share_of_excess(tokens_LG) / (layout.expert_dp * layout.expert_tp)
    return assignments * flops_L.sum() + step.routing.own_extra_flops, excess_G[ep_rank]


def share_of_excess(tokens_LG: AnyArray) -> AnyArray:
    """Each layer's highest load less its mean, shared out among the ranks above the mean.

    Every layer waits for its own busiest rank, which totals over the layers would hide.
    """
    over_LG = np.maximum(tokens_LG - tokens_LG.mean(axis=-1, keepdims=True), 0)
    total_L = np.maximum(over_LG.sum(axis=-1, keepdims=True), 1e-30)
    return over_LG / total_L * over_LG.max(axis=-1, keepdims=True)


def fit_prices(timings: JobTimings, ranks_SP: AnyArray, sigma: float) -> AnyArray:
    """For each rank, its stage's likeliest price, and the lowest and highest that fit: [3, R].

    `sigma` is the relative spread of healthy devices. Two ranks rule out no price.
    """
    time_SP, experts_SP, other_SP = (
        column.sum(axis=0, dtype=np.float64)[ranks_SP]
        for column in (timings.compute, timings.expert_flops, timings.other_flops)
    )
    # A rank with more or fewer tokens of its own has another speed anyway, and so says less.
    sigma_SP = sigma + np.abs(np.log(other_SP / np.median(other_SP, axis=-1, keepdims=True)))
    cost_CSP = np.log(time_SP / (other_SP + _PRICES_C[:, None, None] * experts_SP))
    usual_CS = np.sort(cost_CSP)[..., (ranks_SP.shape[1] - 1) // 2, None]
    misfit_CS = np.fmin(((cost_CSP - usual_CS) / sigma_SP) ** 2, _OUTLIER).sum(axis=-1)
    likeliest_S = _PRICES_C[(misfit_CS + np.log(_PRICES_C)[:, None] ** 2).argmin(axis=0)]
    fits_CS = misfit_CS <= misfit_CS.min(axis=0) + _OUTLIER
    lowest_S = _PRICES_C[fits_CS.argmax(axis=0)] / _PRICE_MARGIN
    highest_S = _PRICES_C[::-1][fits_CS[::-1].argmax(axis=0)] * _PRICE_MARGIN
    prices = np.empty((3, ranks_SP.size))
    prices[:, ranks_SP] = np.stack([likeliest_S, lowest_S, highest_S])[..., None]
    return prices


def expert_seconds(timings: JobTimings, price_R: AnyArray) -> AnyArray:
    """The part of each rank's compute time that went to its experts: [T, R]."""
    experts_TR = price_R * timings.expert_flops
    return timings.compute * np.nan_to_num(experts_TR / (timings.other_flops + experts_TR))


def with_even_routing(timings: JobTimings, layout: ParallelConfig, price_R: AnyArray) -> JobTimings:
    """The timings as they would be if the ranks of each EP group received equal numbers of rows."""
    groups = np.array(expert_rank_groups(layout, "etp", "ep"))
    even_TR, other_TR = np.empty_like(timings.expert_flops), timings.other_flops
    even_TR[:, groups] = timings.expert_flops[:, groups].mean(axis=-1, keepdims=True)
    ratio_TR = (other_TR + price_R * even_TR) / (other_TR + price_R * timings.expert_flops)
    even = JobTimings(timings.values.copy())
    even.flops[:], even.expert_flops[:] = other_TR + even_TR, even_TR
    even.compute[:] *= np.nan_to_num(ratio_TR, nan=1, posinf=1)
    return even
