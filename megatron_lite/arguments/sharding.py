"""The flags that shard a model's state over its data-parallel replicas: ZeRO-1, 2 and 3."""

from dataclasses import replace

from megatron_lite.arguments.flag import Flag, Flags
from megatron_lite.arguments.values import RANKS, Choice
from megatron_lite.config import Config, ParallelConfig
from megatron_lite.errors import ConfigError
from megatron_lite.spec.layout_checks import divisors, one_of
from megatron_lite.spec.model import spec_of

_STRATEGIES = ("no_shard", "optim", "optim_grads", "optim_grads_params")  # ZeRO-0 to ZeRO-3
_INSTANCES = "--num-distributed-optimizer-instances"
_EXPERT_INSTANCES = "--expert-num-distributed-optimizer-instances"
_OUTER = "--outer-dp-sharding-strategy"

SHARDING = (
    Flag("--use-distributed-optimizer", None, "ZeRO-1: shard the optimizer state over DP"),
    Flag("--use-megatron-fsdp", None, "ZeRO-3: shard the gradients and the weights too"),
    Flag("--data-parallel-sharding-strategy", Choice(*_STRATEGIES),
         "what that shards: nothing, ZeRO-1, ZeRO-2 or ZeRO-3", "optim_grads_params",
         needs="--use-megatron-fsdp"),
    Flag("--megatron-fsdp-main-params-dtype", Choice("fp32"), "the type of its master weights",
         "fp32", needs="--use-megatron-fsdp"),
    Flag("--megatron-fsdp-main-grads-dtype", Choice("auto", "fp32", "bf16"),
         "the type of its gradients; `auto` follows --grad-reduce-in-bf16", "auto",
         needs="--use-megatron-fsdp"),
    Flag("--megatron-fsdp-grad-comm-dtype", Choice("auto", "fp32", "bf16"),
         "gradients are sent in their own type; another draws a note", "auto",
         needs="--use-megatron-fsdp"),
    Flag("--use-torch-fsdp2", None, "the same ZeRO-3, under its other name"),
    Flag("--torch-fsdp2-no-reshard-after-forward", None, "make that ZeRO-2",
         needs="--use-torch-fsdp2"),
    Flag("--fp8-param-gather", None, "keep only the FP8 copies of the matrices whole, and shard "
         "their 16-bit weights", needs="--fp8-format"),
    Flag(_INSTANCES, RANKS, "keep N copies of the sharded state, each over DP x CP / N ranks"),
    Flag(_EXPERT_INSTANCES, RANKS, "the same for the experts (default: as near N as divides)",
         needs="--num-experts"),
    Flag(_OUTER, Choice("no_shard", "optim"),
         "`optim` shards the optimizer state across those copies as well", "no_shard"),
    Flag("--enable-full-sharding-in-hsdp", alias_for=f"{_OUTER} optim"),
)  # fmt: skip


def with_sharding(layout: ParallelConfig, flags: Flags, world_size: int | None) -> ParallelConfig:
    """`layout` with the sharding that the flags ask for."""
    stage = _zero_stage(flags)
    if flags.overlap_param_gather and not (stage or flags.use_megatron_fsdp):
        raise ConfigError(
            "--overlap-param-gather needs --use-distributed-optimizer, without which no weights "
            "are gathered; add that flag or remove this one."
        )
    layout = replace(
        layout,
        use_distributed_optimizer=stage >= 1,
        shards_grads=stage >= 2,
        shards_params=stage == 3,
        fp8_param_gather=bool(flags.fp8_param_gather and flags.fp8_format),
    )
    replicas = {_INSTANCES: layout.dp * layout.cp, _EXPERT_INSTANCES: layout.expert_dp}
    copies = [name for name in flags.present(*replicas) if flags.given[name] > 1]
    for name in copies:
        if not stage:
            flags.notes.append(f"{name} has no effect without --use-distributed-optimizer")
        elif world_size:
            _check_instances(flags, name, replicas[name])
    if world_size and replicas[_INSTANCES] % layout.num_distributed_optimizer_instances:
        layout = replace(layout, num_distributed_optimizer_instances=1)

    shards_outer = flags.outer_dp_sharding_strategy == "optim"
    if shards_outer and not (stage and copies):
        flags.notes.append(f"{_OUTER} has no effect without sharding and {_INSTANCES} above 1")
    # ZeRO-1 shards only the optimizer state, so sharding that across the copies leaves one copy.
    if not stage or (stage == 1 and shards_outer):
        return replace(
            layout,
            num_distributed_optimizer_instances=1,
            expert_num_distributed_optimizer_instances=None,
        )
    return replace(layout, shards_outer_optimizer=shards_outer and bool(copies))


def fp8_param_gather_notes(config: Config) -> list[str]:
    """Say why the flag shards nothing, if it does not."""
    layout = config.layout
    if not layout.fp8_param_gather:
        return []
    parameters = (parameter for layer in spec_of(config).all_layers for parameter in layer.tally)
    trained = [p for p in parameters if p.trains and p.role == "matrix" and not p.is_adapter]
    has_replicas = {
        False: layout.dp * layout.cp > layout.optimizer_instances,
        True: layout.expert_dp > layout.expert_optimizer_instances,
    }
    if not layout.use_distributed_optimizer:
        reason = "without --use-distributed-optimizer"
    elif layout.shards_params:
        reason = "under ZeRO-3, which already shards the weights"
    elif not trained:
        reason = "here: it shards the layers' trained matrices, and all of them are frozen"
    elif not any(has_replicas[parameter.is_expert] for parameter in trained):
        reason = "with one data-parallel rank in each optimizer instance"
    else:
        return []
    return [f"--fp8-param-gather has no effect {reason}"]


def _zero_stage(flags: Flags) -> int:
    if flags.use_megatron_fsdp and flags.use_torch_fsdp2:
        raise ConfigError(
            "--use-megatron-fsdp and --use-torch-fsdp2 each decide what is sharded; keep one."
        )
    if flags.use_torch_fsdp2:
        return 2 if flags.torch_fsdp2_no_reshard_after_forward else 3
    stage = _STRATEGIES.index(flags.data_parallel_sharding_strategy) * flags.use_megatron_fsdp
    return int(max(stage, flags.use_distributed_optimizer))


def _check_instances(flags: Flags, name: str, replicas: int) -> None:
    if replicas == 1:
        flags.notes.append(f"{name} has no effect with one data-parallel replica")
        return
    which = "DP x CP" if name == _INSTANCES else "of each expert"
    if replicas == flags.given[name] and flags.outer_dp_sharding_strategy != "optim":
        flags.notes.append(
            f"WARNING: {flags.as_typed(name)} gives each of the {replicas} replicas ({which}) an "
            "instance of its own, so nothing is sharded among them"
        )
    if not replicas % flags.given[name]:
        return
    problem = (
        f"{flags.as_typed(name)} does not divide the {replicas} replicas ({which}); "
        f"choose {one_of(divisors(replicas))}."
    )
    # Release 0.1.0 ignored this flag beside --use-distributed-optimizer, and its scripts must run.
    if name != _INSTANCES or flags.use_megatron_fsdp or flags.use_torch_fsdp2:
        raise ConfigError(problem)
    flags.notes.append(f"WARNING: {problem} This run keeps one instance")
