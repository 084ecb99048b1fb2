"""The `plan` record of --dry-run, and its advice on whether a job fits a GPU's memory."""

from collections.abc import Iterator

from megatron_lite.config import Config, ParallelConfig
from megatron_lite.planner import memory
from megatron_lite.planner.layout_search import USABLE_SHARE, best_layouts, layout_flags
from megatron_lite.planner.memory import GIB, format_bytes
from megatron_lite.planner.steps import flops_per_step, microbatches_per_step, pipeline_bubble
from megatron_lite.spec.model import count_active_parameters, count_parameters
from megatron_lite.spec.stages import layers_per_stage


def plan_record(config: Config) -> dict[str, object]:
    microbatches = microbatches_per_step(config)
    return {
        "event": "plan",
        "parameters": count_parameters(config.model),
        "active_parameters": count_active_parameters(config.model),
        "flops_per_step": flops_per_step(config),
        "layers_per_stage": layers_per_stage(config),
        "memory_bytes_per_stage": [stage.total for stage in memory.memory_per_stage(config)],
        "pipeline_bubble": pipeline_bubble(config.layout, microbatches),
        "vocab_size": config.model.vocab_size,
    }


def describe_fit(config: Config, gib: float) -> str:
    peak = memory.peak_memory(config)
    needs = f"its fullest stage needs {format_bytes(peak)}"
    if peak > gib * GIB:
        return f"This layout does not fit in {gib:g} GiB: {needs}."
    if peak > USABLE_SHARE * gib * GIB:
        return (
            f"This layout only just fits in {gib:g} GiB: {needs}, which may leave too little for "
            "CUDA and NCCL."
        )
    return f"This layout fits in {gib:g} GiB: {needs}."


def describe_best_layouts(config: Config, gib: float) -> Iterator[str]:
    world, spare = config.layout.world_size, f"with {1 - USABLE_SHARE:.0%} to spare"
    candidates = best_layouts(config, gib * GIB)
    if not candidates:
        fp32 = ", --bf16" if config.kernels.dtype == "float32" else ""
        yield (
            f"No layout of this batch fits {spare} at --world-size {world}; try more ranks{fp32} "
            "or a shorter --seq-length."
        )
        return
    yield f"The best layouts that fit {spare}, likely fastest first."
    leftovers = " and ".join(_flags_to_remove(config.layout))
    yield "Add one line to your flags" + (f", and remove {leftovers}:" if leftovers else ":")
    for candidate in candidates:
        layout = candidate.config.layout
        bubble = pipeline_bubble(layout, microbatches_per_step(candidate.config))
        replicas = f"DP {layout.dp}" + f", EDP {layout.expert_dp}" * bool(config.model.num_experts)
        yield f"\n  # {replicas}, {format_bytes(candidate.peak_bytes)}, bubble {bubble:.1%}"
        yield f"  {layout_flags(candidate.config)}"


def _flags_to_remove(layout: ParallelConfig) -> list[str]:
    """Those that no later flag can undo."""
    recompute = layout.recompute_granularity, layout.recompute_modules, layout.moe_layer_recompute
    flags = {
        "the virtual-stage flags": layout.virtual_stages > 1
        and not layout.pipeline_model_parallel_layout,
        "the recompute flags": any(recompute),
        "--sequence-parallel": layout.sequence_parallel,
        "--decoder-first-pipeline-num-layers": layout.decoder_first_pipeline_num_layers,
        "--decoder-last-pipeline-num-layers": layout.decoder_last_pipeline_num_layers,
        "--pipeline-model-parallel-layout": layout.pipeline_model_parallel_layout,
        "--account-for-embedding-in-pipeline-split": layout.account_for_embedding_in_pipeline_split,
        "--account-for-loss-in-pipeline-split": layout.account_for_loss_in_pipeline_split,
    }
    return [flag for flag, given in flags.items() if given]
