"""Single changes of flags that lower a job's peak memory, for when it has run out."""

from collections.abc import Iterator
from dataclasses import replace

from megatron_lite.config import Config, ParallelConfig
from megatron_lite.errors import ConfigError
from megatron_lite.planner.memory import format_bytes, peak_memory
from megatron_lite.spec.layout_checks import check_layout, divisors


def memory_advice(config: Config) -> str:
    """The changes of flags that would lower the peak, each with the peak that it gives."""
    now = peak_memory(config)
    peaks = sorted((peak_memory(changed), flags) for flags, changed in _savings(config))
    lines = [f"  {flags}: {format_bytes(peak)}" for peak, flags in peaks if peak < 0.99 * now]
    if lines:
        lines.insert(0, f"Each of these lowers the estimated peak from {format_bytes(now)}:")
    if config.cluster.distributed_backend == "nccl":
        lines.append(
            f"To list the layouts that fit, add --dry-run --world-size {config.layout.world_size} "
            "--gpu-memory-gb G to the same flags."
        )
    else:
        lines.append("The ranks of a host share its memory, so more of them there need more.")
    return "\n".join(lines)


def _savings(config: Config) -> Iterator[tuple[str, Config]]:
    layout = config.layout
    full = replace(
        layout, recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1
    )
    layouts = {
        "--use-distributed-optimizer": replace(layout, use_distributed_optimizer=True),
        "--recompute-granularity selective": replace(layout, recompute_granularity="selective"),
        "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1": full,
    }
    if config.training.seq_length % (layout.tp * layout.cp) == 0:
        layouts["--sequence-parallel"] = replace(layout, sequence_parallel=True)
    if config.model.num_experts:
        layouts.update(_expert_savings(config))
    for flags, changed in layouts.items():
        yield flags, replace(config, layout=changed)
    one_by_one = replace(config.training, micro_batch_size=1)
    yield "--micro-batch-size 1", replace(config, training=one_by_one)
    if config.kernels.dtype == "float32":
        yield "--bf16", replace(config, kernels=replace(config.kernels, dtype="bfloat16"))


def _expert_savings(config: Config) -> Iterator[tuple[str, ParallelConfig]]:
    """Recomputation, every larger EP, and trading ETP for EP, which sends each token only once."""
    layout, ep_flag = config.layout, "--expert-model-parallel-size"
    yield "--moe-layer-recompute", replace(layout, moe_layer_recompute=True)
    larger = [ep for ep in divisors(config.model.num_experts) if ep > layout.ep]
    layouts = {f"{ep_flag} {ep}": replace(layout, ep=ep) for ep in larger}
    if (ep := layout.ep * layout.expert_tp) > layout.ep:
        layouts[f"{ep_flag} {ep} --expert-tensor-parallel-size 1"] = replace(layout, ep=ep, etp=1)
    for flags, changed in layouts.items():
        try:
            check_layout(replace(config, layout=changed), batch_sizes=())
        except ConfigError:
            continue
        yield flags, changed
