"""The warning for Megatron's activation offloading, whose flags are accepted and not acted on."""

from megatron_lite.config import Config
from megatron_lite.planner.memory import format_bytes, guess_vocabulary, memory_per_stage


def offloading_warnings(config: Config) -> list[str]:
    layout = config.layout
    if not (layout.fine_grained_activation_offloading or layout.cpu_offloading_num_layers):
        return []
    if not config.model.padded_vocab_size:
        config = config.with_vocabulary(guess_vocabulary(config))
    at_stake = max(stage.activations for stage in memory_per_stage(config))
    flag = "--fine-grained-activation-offloading"
    if not layout.fine_grained_activation_offloading:
        flag = f"--cpu-offloading-num-layers {layout.cpu_offloading_num_layers}"
    return [
        f"WARNING: {flag} is ignored: activations stay on the device, which may need up to "
        f"{format_bytes(at_stake)} more than with offloading. If the job does not fit, add "
        "--recompute-granularity full"
    ]
