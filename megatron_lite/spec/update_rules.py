"""Which update rule each trained tensor gets, and the moments that each rule keeps."""

from typing import Literal

from megatron_lite.config import OptimizerConfig
from megatron_lite.spec.tensors import ParamSpec

UpdateRule = Literal["adam", "sgd", "lion", "muon", "user"]

# Each moment has the shape of its tensor. Its name is a prefix in checkpoints, so it never changes.
MOMENTS: dict[UpdateRule, tuple[str, ...]] = {
    "adam": ("exp_avg", "exp_avg_sq"),
    "sgd": ("momentum",),
    "lion": ("exp_avg",),
    "muon": ("momentum",),
    "user": (),  # it keeps its own state, which the manifest describes
}


def update_rule(spec: ParamSpec, config: OptimizerConfig) -> UpdateRule:
    """Muon takes the matrices, and leaves vocabularies, gains and biases to another rule."""
    is_matrix = spec.role == "matrix" and not (spec.is_router and config.moe_router_skip_muon)
    return "muon" if config.optimizer == "muon" and is_matrix else elementwise_rule(config)


def elementwise_rule(config: OptimizerConfig) -> UpdateRule:
    """The rule of every tensor that Muon does not take."""
    return config.muon_scalar_optimizer if config.optimizer == "muon" else config.optimizer
