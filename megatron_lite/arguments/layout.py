"""Parses the parallelism flags into a `ParallelConfig` for a given world size."""

import math

from megatron_lite.arguments.flag import Flags
from megatron_lite.arguments.pipeline_layout import LAYOUT_FLAG, check_pipeline_layout
from megatron_lite.arguments.sharding import with_sharding
from megatron_lite.config import ModelConfig, ParallelConfig
from megatron_lite.errors import ConfigError
from megatron_lite.spec.layout_checks import nearest_multiples

_GROUP_SIZE = "--microbatch-group-size-per-virtual-pipeline-stage"
_FIRST_LAST_STAGE = ("--decoder-first-pipeline-num-layers", "--decoder-last-pipeline-num-layers")
_ACCOUNT_FOR = (
    "--account-for-embedding-in-pipeline-split",
    "--account-for-loss-in-pipeline-split",
)
_VIRTUAL_STAGES = (
    "--num-virtual-stages-per-pipeline-rank",
    "--num-layers-per-virtual-pipeline-stage",
)


def layout_from_flags(flags: Flags, model: ModelConfig, world_size: int | None) -> ParallelConfig:
    """With no world size, the layout gets the fewest ranks that it can have."""
    tp, cp = flags.tensor_model_parallel_size, flags.context_parallel_size
    pp, num_layers = flags.pipeline_model_parallel_size, model.num_layers
    ep = flags.expert_model_parallel_size
    etp = flags.expert_tensor_parallel_size if model.num_experts else None
    least_dp = math.lcm(tp * cp, ep * (etp or tp)) // (tp * cp)
    _check_stage_flags(flags)
    _note_absent_modules(flags, model)
    if given_layout := flags.pipeline_model_parallel_layout if pp > 1 else None:
        check_pipeline_layout(given_layout, model, pp)
        virtual_stages = (given_layout.count("|") + 1) // pp
    else:
        virtual_stages = _virtual_stages(flags, num_layers)
    counted = flags.present(*_ACCOUNT_FOR)
    if (slots := num_layers + len(counted)) % (pp * virtual_stages):
        flags.notes.extend(
            f"{name} has no effect, since {slots} layers and ends do not divide among "
            f"{pp * virtual_stages} stages; they are split by FLOPs"
            for name in counted
        )
    layout = flags.to_config(
        ParallelConfig,
        tp=tp,
        cp=cp,
        dp=_data_parallel_size(flags, tp * cp * pp, world_size) if world_size else least_dp,
        pp=pp,
        ep=ep,
        etp=etp,
        sequence_parallel=flags.sequence_parallel and tp > 1,
        pipeline_schedule=flags.pipeline_schedule if pp > 1 else "1f1b",
        virtual_stages=virtual_stages,
        pipeline_model_parallel_layout=given_layout,
        microbatch_group_size=_microbatch_group_size(flags, virtual_stages),
    )
    return with_sharding(layout, flags, world_size)


def _note_absent_modules(flags: Flags, model: ModelConfig) -> None:
    has = {
        "layernorm": model.norm_placement != "post",  # only a norm before a branch counts
        "mla_up_proj": model.multi_latent_attention,
        "mlp": not model.num_experts or model.moe_layer_freq,
        "moe": model.num_experts,
        "moe_act": model.num_experts,
        "shared_experts": model.moe_shared_expert_intermediate_size,
    }
    if absent := [name for name in flags.recompute_modules if not has.get(name, True)]:
        flags.notes.append(f"--recompute-modules: this model has no {' or '.join(absent)}")


def _data_parallel_size(flags: Flags, replica_size: int, world_size: int) -> int:
    if world_size % replica_size == 0:
        return world_size // replica_size
    names = flags.present(
        "--tensor-model-parallel-size", "--pipeline-model-parallel-size", "--context-parallel-size"
    )
    sizes = " x ".join(flags.as_typed(name) for name in names if flags.given[name] > 1)
    how = "give a --world-size of" if flags.dry_run or flags.show_batch else "launch"
    raise ConfigError(
        f"{sizes} needs a multiple of {replica_size} ranks, and the world size is {world_size}; "
        f"{how} {nearest_multiples(world_size, replica_size)} ranks, or change the layout."
    )


def _check_stage_flags(flags: Flags) -> None:
    ways = (_FIRST_LAST_STAGE, _ACCOUNT_FOR, ("--balance-pipeline-stages",), (LAYOUT_FLAG,))
    used = [given[0] for way in ways if (given := flags.present(*way))]
    if LAYOUT_FLAG in used:
        used += flags.present(*_VIRTUAL_STAGES)
    if len(used) > 1:
        raise ConfigError(f"{' and '.join(used)} each decide how layers are split; keep one.")


def _virtual_stages(flags: Flags, num_layers: int) -> int:
    pp, chunk = flags.pipeline_model_parallel_size, flags.num_layers_per_virtual_pipeline_stage
    if pp == 1:
        return 1
    slots = num_layers + len(flags.present(*_ACCOUNT_FOR))
    most = max(1, slots // pp)
    if chunk is None:
        stages: int = flags.num_virtual_stages_per_pipeline_rank or 1
        if stages > most:
            raise ConfigError(
                f"--num-layers {num_layers} cannot fill {pp} pipeline ranks with "
                f"--num-virtual-stages-per-pipeline-rank {stages}; give {most} or less."
            )
        return stages
    stages = min(most, -(-slots // (pp * chunk)))
    if stages * pp * chunk != slots:
        flags.notes.append(
            f"{num_layers} layers do not make even chunks of {chunk} on {pp} pipeline ranks; "
            f"each rank gets {stages} of uneven size"
        )
    return stages


def _microbatch_group_size(flags: Flags, virtual_stages: int) -> int | None:
    size: int | None = flags.given.get(_GROUP_SIZE)
    pp = flags.pipeline_model_parallel_size
    if size is None or pp == 1:
        return None
    if virtual_stages == 1:
        flags.notes.append(f"{_GROUP_SIZE} has no effect without virtual pipeline stages")
        return None
    if size < pp:
        raise ConfigError(
            f"{_GROUP_SIZE} {size} is below --pipeline-model-parallel-size {pp}; give {pp} or more."
        )
    return size
