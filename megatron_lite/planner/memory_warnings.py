"""Warnings for Megatron's memory savers that are accepted and ignored, with the bytes at stake."""

from collections.abc import Container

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
    trains_in_bf16 = kernels.dtype == "bfloat16" and not config.training.skip_train
    narrow_gradients = "--grad-reduce-in-bf16" in hints and trains_in_bf16
    narrow_weights = "--fp8-param-gather" in hints and kernels.fp8
    if not (offloading or narrow_gradients or narrow_weights):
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
    if narrow_gradients:
        at_stake = format_bytes(max(stage.gradients for stage in stages) // 2)
        warnings.append(
            "WARNING: --grad-reduce-in-bf16 is ignored: gradients stay in fp32, which takes up to "
            f"{at_stake} more on a device"
        )
    if narrow_weights:
        at_stake = format_bytes(max(stage.weights for stage in stages))
        warnings.append(
            "WARNING: --fp8-param-gather is ignored: the weights are kept beside their FP8 copies, "
            f"which takes up to {at_stake} more on a device"
        )
    return warnings
