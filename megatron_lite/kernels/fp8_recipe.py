"""Builds Transformer Engine's FP8 recipe from the flags, and refuses settings it cannot run."""

from __future__ import annotations

from importlib import import_module
from types import ModuleType

from megatron_lite.config import Fp8Config, ParallelConfig
from megatron_lite.errors import ConfigError


def build_recipe(te: ModuleType, fp8: Fp8Config, reduce_amax: bool) -> object:
    is_available = {
        "blockwise": te.is_fp8_block_scaling_available,
        "mxfp8": te.is_mxfp8_available,
    }.get(fp8.recipe, te.is_fp8_available)
    available, reason = is_available(return_reason=True)
    if not available:
        raise ConfigError(
            f"--fp8-recipe {fp8.recipe} cannot run on this GPU: {reason.rstrip('.')}. Choose "
            "another recipe, or leave --fp8-format out."
        )
    recipes = import_module("transformer_engine.common.recipe")
    fp8_format = recipes.Format[fp8.format.upper()]
    if fp8.recipe == "delayed":
        return recipes.DelayedScaling(
            fp8_format=fp8_format,
            margin=fp8.margin,
            amax_history_len=fp8.amax_history_len,
            amax_compute_algo=fp8.amax_compute_algo,
            reduce_amax=reduce_amax,  # with no group it would span all ranks, and hang a pipeline
        )
    stateless = {
        "tensorwise": recipes.Float8CurrentScaling,
        "blockwise": recipes.Float8BlockScaling,
        "mxfp8": recipes.MXFP8BlockScaling,
    }
    return stateless[fp8.recipe](fp8_format=fp8_format)


def check_backward_override(recipe: object, layout: ParallelConfig) -> None:
    """Newer releases can run backward on the 16-bit weights, which --fp8-param-gather has freed."""
    reads_weights = getattr(recipe, "backward_override", None) == "high_precision"
    if reads_weights and layout.fp8_param_gather and not layout.shards_params:
        raise ConfigError(
            "NVTE_BACKWARD_OVERRIDE=high_precision needs the 16-bit weights in the backward pass, "
            "and --fp8-param-gather keeps only their FP8 copies; unset the variable or remove the "
            "flag."
        )


def check_fp8_shape(fp8: Fp8Config, inputs: int, outputs: int) -> None:
    multiple = fp8.size_multiple
    if inputs % multiple or outputs % multiple:
        raise ConfigError(
            f"--fp8-recipe {fp8.recipe} needs each rank's matrix sizes to be multiples of "
            f"{multiple}, but one is {outputs} x {inputs}. Change --hidden-size, --ffn-hidden-size "
            "or --tensor-model-parallel-size, or leave --fp8-format out."
        )
