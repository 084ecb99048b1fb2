"""Warnings for Megatron's memory savers that are accepted and ignored, with the bytes at stake."""

from collections.abc import Container
from dataclasses import replace

from megatron_lite.config import Config
from megatron_lite.planner.memory import format_bytes, memory_per_stage
from megatron_lite.planner.summary import guess_vocabulary


def memory_warnings(config: Config, hints: Container[str]) -> list[str]:
    """`hints` are the ignored flags that the run was given."""
    layout, kernels = config.layout, config.kernels
    offloading = layout.cpu_offloading_num_layers and (
        f"--cpu-offloading-num-layers {layout.cpu_offloading_num_layers}"
    )
    if layout.fine_grained_activation_offloading:
        offloading = "--fine-grained-activation-offloading"
    narrow_weights = "--fp8-param-gather" in hints and kernels.fp8
    if not (offloading or narrow_weights):
        return []

    if not config.model.padded_vocab_size:
        config = config.with_vocabulary(guess_vocabulary(config))
    stages, warnings = list(memory_per_stage(config)), []
    if offloading:
        at_stake = format_bytes(max(stage.activations for stage in stages))
        warnings.append(
            f"WARNING: {offloading} is ignored: activations stay on the device, which may need up "
            f"to {at_stake} more than with offloading. If the job does not fit, add "
            "--recompute-granularity full"
        )
    if narrow_weights:
        plain = replace(config, kernels=replace(kernels, fp8=None))
        at_stake = format_bytes(max(stage.weights for stage in memory_per_stage(plain)))
        warnings.append(
            "WARNING: --fp8-param-gather is ignored: the weights are kept beside their FP8 copies, "
            f"which takes up to {at_stake} more on a device"
        )
    return warnings
