"""Which update rule each trained tensor gets, and the moments that each rule keeps."""

from typing import Literal

from megatron_lite.config import OptimizerConfig
from megatron_lite.spec.tensors import ParamSpec

UpdateRule = Literal["adam", "sgd", "lion", "muon"]

# Each moment has the shape of its tensor. Its name is a prefix in checkpoints, so it never changes.
MOMENTS: dict[UpdateRule, tuple[str, ...]] = {
    "adam": ("exp_avg", "exp_avg_sq"),
    "sgd": ("momentum",),
    "lion": ("exp_avg",),
    "muon": ("momentum",),
}


def update_rule(spec: ParamSpec, config: OptimizerConfig) -> UpdateRule:
    """Muon takes the matrices, and leaves vocabularies, gains and biases to another rule."""
    if config.optimizer != "muon":
        return config.optimizer
    is_skipped = spec.is_router and config.moe_router_skip_muon
    return "muon" if spec.role == "matrix" and not is_skipped else config.muon_scalar_optimizer
