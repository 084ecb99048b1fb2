"""The flags that lower a job's peak memory, for when it does not fit."""

from collections.abc import Iterator
from dataclasses import replace

from megatron_lite.config import Config, OptimizerConfig, ParallelConfig
from megatron_lite.errors import ConfigError
from megatron_lite.planner.memory import format_bytes, peak_memory
from megatron_lite.spec.layout_checks import check_layout, divisors

ZERO_2 = "--use-megatron-fsdp --data-parallel-sharding-strategy optim_grads"
ZERO_3 = f"{ZERO_2}_params"
BF16_GRADS = "--grad-reduce-in-bf16"
BF16_MOMENTS = "--use-precision-aware-optimizer --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16"
ROUNDING = "changes rounding"


def memory_advice(config: Config) -> str:
    """For a job that has run out of memory."""
    if config.cluster.distributed_backend == "nccl":
        more = (
            f"To list the layouts that fit, add --dry-run --world-size {config.layout.world_size} "
            "--gpu-memory-gb G to the same flags."
        )
    else:
        more = "The ranks of a host share its memory, so more of them there need more."
    return "\n".join([*describe_savings(config), more])


def describe_savings(config: Config) -> list[str]:
    """Each single change that lowers the peak, after the peak that it gives."""
    now, lines = peak_memory(config), []
    for savings, caveat in ((_exact_savings, ""), (_rounding_savings, f"  # {ROUNDING}")):
        for flags, changed in savings(config):
            if (peak := peak_memory(changed)) < 0.99 * now:
                lines.append(f"  {format_bytes(peak):>10}  {flags}{caveat}")
    title = f"Each of these lowers the estimated peak from {format_bytes(now)}, cheapest first:"
    return [title, *lines] if lines else []


def zero_stages(config: Config) -> dict[str, ParallelConfig]:
    """The layout under ZeRO-2 and ZeRO-3, by their flags, where they would shard more."""
    layout = config.layout
    if config.optimizer.optimizer == "muon" or layout.shards_params:
        return {}
    zero2 = replace(layout, use_distributed_optimizer=True, shards_grads=True)
    stages = {} if layout.shards_grads or config.training.skip_train else {ZERO_2: zero2}
    return stages | {ZERO_3: replace(zero2, shards_params=True)}


def narrower_state(config: Config) -> Iterator[tuple[str, OptimizerConfig]]:
    """The flags that would store more in bf16, each with the settings that it gives."""
    settings = config.optimizer
    if config.kernels.dtype == "bfloat16" and settings.main_grads_dtype != "bf16":
        yield BF16_GRADS, replace(settings, main_grads_dtype="bf16")
    narrow = replace(settings, exp_avg_dtype="bf16", exp_avg_sq_dtype="bf16")
    if settings.optimizer == "adam" and narrow != settings:
        yield BF16_MOMENTS, narrow


def _exact_savings(config: Config) -> Iterator[tuple[str, Config]]:
    """In the order of what they usually cost in time: first those that are free."""
    layout, layouts = config.layout, {}
    if config.training.seq_length % (layout.tp * layout.cp) == 0:
        layouts["--sequence-parallel"] = replace(layout, sequence_parallel=True)
    layouts["--use-distributed-optimizer"] = replace(layout, use_distributed_optimizer=True)
    layouts["--fp8-param-gather"] = replace(layout, fp8_param_gather=True)
    layouts["--num-distributed-optimizer-instances 1"] = replace(
        layout, num_distributed_optimizer_instances=1
    )
    layouts["--pipeline-schedule 1f1b"] = replace(layout, pipeline_schedule="1f1b")
    yield from ((flags, replace(config, layout=changed)) for flags, changed in layouts.items())
    one_by_one = replace(config.training, micro_batch_size=1)
    yield "--micro-batch-size 1", replace(config, training=one_by_one)

    layouts = zero_stages(config)
    layouts["--recompute-granularity selective"] = replace(
        layout, recompute_granularity="selective"
    )
    if config.model.num_experts:
        layouts.update(_expert_savings(config))
    layouts["--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"] = (
        replace(
            layout, recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1
        )
    )
    yield from ((flags, replace(config, layout=changed)) for flags, changed in layouts.items())


def _rounding_savings(config: Config) -> Iterator[tuple[str, Config]]:
    if config.kernels.dtype == "float32":
        yield "--bf16", replace(config, kernels=replace(config.kernels, dtype="bfloat16"))
    for flags, optimizer in narrower_state(config):
        yield flags, replace(config, optimizer=optimizer)


def _expert_savings(config: Config) -> Iterator[tuple[str, ParallelConfig]]:
    """Every larger EP; trading ETP for EP, which sends each token only once; recomputation."""
    layout, ep_flag = config.layout, "--expert-model-parallel-size"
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
    yield "--moe-layer-recompute", replace(layout, moe_layer_recompute=True)
