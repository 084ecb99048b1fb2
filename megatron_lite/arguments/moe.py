"""Parses the mixture-of-experts flags: those of the architecture, and how the routers train."""

from dataclasses import replace
from typing import Any

from megatron_lite.arguments.flag import Flags
from megatron_lite.config import BALANCING_LOSSES, ModelConfig, RouterConfig
from megatron_lite.errors import ConfigError
from megatron_lite.spec.layout_checks import divisors, one_of

MAX_EXPERTS_IN_ALL_LAYERS = 100_000  # each is described, named and saved by itself

_TYPE, _COEFFICIENT = "--moe-router-load-balancing-type", "--moe-aux-loss-coeff"
_GROUPS, _GROUP_TOPK = "--moe-router-num-groups", "--moe-router-group-topk"
_GROUP_SCORE = "--moe-router-group-score-topk"
_BIAS, _SCALING = "--moe-router-enable-expert-bias", "--moe-router-topk-scaling-factor"


def moe_fields(flags: Flags, num_layers: int, ffn_hidden_size: int) -> dict[str, Any]:
    """The MoE fields of `ModelConfig`. What has no effect keeps its default, to compare equal."""
    names = [name for name in vars(ModelConfig) if name.startswith("moe_")]
    if not flags.num_experts:
        return {name: getattr(ModelConfig, name) for name in names}
    fields = {name: flags.values[name] for name in names}
    fields["moe_ffn_hidden_size"] = flags.moe_ffn_hidden_size or ffn_hidden_size
    fields["moe_layer_freq"] = sparse_layers(flags, num_layers)
    if flags.moe_router_score_function != "softmax" and flags.moe_router_pre_softmax:
        flags.notes.append("--moe-router-pre-softmax has no effect on scores other than softmax")
        fields["moe_router_pre_softmax"] = False
    if not (group_topk := flags.moe_router_group_topk):
        fields["moe_router_num_groups"] = None
    if not group_topk or flags.moe_router_group_score_topk == flags.moe_router_topk // group_topk:
        fields["moe_router_group_score_topk"] = None
    if not flags.moe_shared_expert_intermediate_size:
        fields["moe_shared_expert_gate"] = False
    if "sinkhorn" in flags.moe_router_load_balancing_type:
        fields |= _sinkhorn_weights(flags.moe_router_topk)
        unused = flags.present(_BIAS, _GROUPS, _GROUP_TOPK, _SCALING, "--moe-router-score-function")
        flags.notes += [f"{name} has no effect under {_TYPE} sinkhorn" for name in unused]
    return fields


def sparse_layers(flags: Flags, num_layers: int) -> tuple[int, ...]:
    """--moe-layer-freq as a 0 or 1 for each layer. Empty if all layers have experts."""
    pattern = flags.moe_layer_freq
    if isinstance(pattern, int):
        pattern = tuple(int(layer % pattern == 0) for layer in range(num_layers))
    if len(pattern) != num_layers or not any(pattern):
        raise ConfigError(
            f"--moe-layer-freq lists {len(pattern)} layers, {sum(pattern)} of them with experts; "
            f"give a 0 or 1 for each of the model's {num_layers} layers, and at least one 1."
        )
    return () if all(pattern) else pattern


def check_moe(model: ModelConfig) -> None:
    experts, k = model.num_experts, model.moe_router_topk
    if not experts:
        return
    if (
        experts * (layers := sum(model.moe_layer_freq) or model.num_layers)
        > MAX_EXPERTS_IN_ALL_LAYERS
    ):
        raise ConfigError(
            f"--num-experts {experts} in {layers} layers is above the limit of "
            f"{MAX_EXPERTS_IN_ALL_LAYERS:,} experts in all; give "
            f"{MAX_EXPERTS_IN_ALL_LAYERS // layers} or fewer."
        )
    if k > experts:
        raise ConfigError(
            f"--moe-router-topk {k} is above --num-experts {experts}; give {experts} or less."
        )
    if model.moe_router_score_function == "softmax":
        if k == 1 and not model.moe_router_pre_softmax:
            raise ConfigError(
                "--moe-router-topk 1 would give every token a weight of 1, and the router no "
                "gradient; add --moe-router-pre-softmax, or --moe-router-score-function sigmoid."
            )
        if model.moe_router_enable_expert_bias:
            raise ConfigError(
                f"{_BIAS} does not go with softmax scores; add --moe-router-score-function sigmoid."
            )
    if model.moe_router_group_topk:
        groups = (model.moe_router_num_groups, model.moe_router_group_topk)
        _check_groups(experts, k, *groups, model.moe_router_group_score_topk)


def router_from_flags(flags: Flags, model: ModelConfig) -> RouterConfig:
    if not model.num_experts:
        return RouterConfig()
    types = flags.moe_router_load_balancing_type or RouterConfig.moe_router_load_balancing_type
    coefficients = flags.moe_aux_loss_coeff or (0.0,) * len(types)
    capacity = flags.moe_expert_capacity_factor
    if capacity == 0:
        raise ConfigError(
            "--moe-expert-capacity-factor 0 would drop every token; give about 1 or more, or leave "
            "it out to drop none."
        )
    router = flags.to_config(
        RouterConfig,
        moe_router_load_balancing_type=types,
        moe_aux_loss_coeff=coefficients,
        moe_expert_capacity_factor=capacity if capacity and capacity > 0 else None,
    )
    _check_balancing(flags, router, model)

    is_fine_tuning = (flags.pretrained_checkpoint or flags.finetune) and not flags.moe_use_upcycling
    moves_bias = model.moe_router_enable_expert_bias and router.moe_router_bias_update_rate > 0
    if moves_bias and is_fine_tuning and not flags.present(_BIAS, "--moe-router-bias-update-rate"):
        if not flags.skip_train:
            flags.notes.append(
                "the expert bias stays fixed; --moe-router-bias-update-rate moves it"
            )
        router = replace(router, moe_router_bias_update_rate=0.0)
    is_balanced = moves_bias or "sinkhorn" in types or router.moe_router_force_load_balancing
    if not (is_balanced or any(coefficients) or is_fine_tuning or flags.skip_train):
        flags.notes.append(f"nothing balances the experts' load; {_COEFFICIENT} 0.01 is usual")
    return router


def _sinkhorn_weights(k: int) -> dict[str, Any]:
    """Megatron weights Sinkhorn's choices by a sigmoid, or for k > 1 by the whole softmax."""
    return {
        "moe_router_score_function": "sigmoid" if k == 1 else "softmax",
        "moe_router_pre_softmax": k > 1,
        "moe_router_topk_scaling_factor": None,
        "moe_router_num_groups": None,
        "moe_router_group_topk": None,
        "moe_router_group_score_topk": None,
        "moe_router_enable_expert_bias": False,
    }


def _check_groups(
    experts: int, k: int, groups: int | None, group_topk: int, score_topk: int | None
) -> None:
    if groups is None or experts % groups:
        sizes = divisors(experts)
        sizes = [n for n in sizes if n >= group_topk >= k * n / experts] or sizes
        raise ConfigError(
            f"{_GROUP_TOPK} needs a {_GROUPS} that divides --num-experts {experts}; choose "
            f"{one_of(sizes)}."
        )
    if score_topk and score_topk > (size := experts // groups):
        raise ConfigError(
            f"{_GROUP_SCORE} {score_topk} is above the {size} experts of a group; give {size} or "
            "less."
        )
    fewest, most = -(-k * groups // experts), groups if score_topk else min(groups, k)
    if not fewest <= group_topk <= most:
        raise ConfigError(
            f"{_GROUP_TOPK} {group_topk} cannot give --moe-router-topk {k} experts from {groups} "
            f"groups of {experts // groups}; choose from {fewest} to {most}."
        )


def _check_balancing(flags: Flags, router: RouterConfig, model: ModelConfig) -> None:
    types, coefficients = router.moe_router_load_balancing_type, router.moe_aux_loss_coeff
    if "quantile_balancing" in types:
        raise ConfigError(
            f"{_TYPE} quantile_balancing is not supported; for balancing without a loss, use "
            f"{_BIAS} with --moe-router-score-function sigmoid."
        )
    if len(set(types)) < len(types) or (types[1:] and not BALANCING_LOSSES.keys() >= set(types)):
        raise ConfigError(
            f"{flags.as_typed(_TYPE)}: only {', '.join(BALANCING_LOSSES)} can be combined, each "
            "listed once."
        )
    if len(coefficients) != len(types):
        raise ConfigError(
            f"{flags.as_typed(_COEFFICIENT)} needs one value for each {_TYPE}; give {len(types)}, "
            f"for {' '.join(types)}."
        )
    if types == ("none",) and any(coefficients):
        flags.notes.append(f"{_COEFFICIENT} has no effect under {_TYPE} none")
    if types != ("sinkhorn",):
        return
    if any(coefficients) or router.moe_expert_capacity_factor:
        name = _COEFFICIENT if any(coefficients) else "--moe-expert-capacity-factor"
        raise ConfigError(f"{flags.as_typed(name)} cannot go with {_TYPE} sinkhorn; keep one.")
    if replace(model, **_sinkhorn_weights(model.moe_router_topk)) != model:
        raise ConfigError(
            f"{_TYPE} sinkhorn weights the experts in another way than the checkpoint's router; "
            "balance with aux_loss instead."
        )
