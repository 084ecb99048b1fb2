"""A job shrunk until a laptop can run it, with every feature of its model and layout kept."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from megatron_lite.config import (
    Config,
    KernelConfig,
    OptimizerConfig,
    ParallelConfig,
    PretrainConfig,
    RouterConfig,
    ScheduleConfig,
    TokenizerConfig,
    TrainingConfig,
)
from megatron_lite.spec.stages import layers_per_stage
from megatron_lite.verify.small_model import (
    SEQ_LENGTH,
    VOCABULARY,
    count_kinds_with_blocks,
    small_model,
)

MAX_RANKS = 16
STEPS = 2


def miniature(config: Config) -> Config:
    """The same structure in fp64, with dropout off, since layouts differ in what they drop."""
    layout = _shrink_sizes(config.layout, is_sparse=config.model.num_experts > 0)
    layout = _with_instances(config.layout, layout, is_sparse=config.model.num_experts > 0)
    layers, layout = _shrink_stages(config, layout)
    if layout.pp == 1 and not layout.pipeline_model_parallel_layout:
        layers = max(layers, count_kinds_with_blocks(config))
    training, big = config.training, config.layout
    microbatches = math.ceil(training.global_batch_size / (training.micro_batch_size * big.dp))
    if microbatches < big.pp:
        microbatches = min(microbatches, layout.pp - 1)
    else:
        microbatches = min(microbatches, 2 * layout.pp + (microbatches % big.pp > 0))
    rows = min(training.micro_batch_size, 2)
    batch = rows * microbatches * layout.dp
    model, freeze, lora = small_model(config, layout, layers)
    return Config(
        model,
        TrainingConfig(
            SEQ_LENGTH,
            rows,
            batch,
            STEPS,
            seed=training.seed,
            freeze=freeze,
            mtp_loss_scaling_factor=float(training.mtp_loss_scaling_factor > 0),
        ),
        layout,
        KernelConfig("float64", "local"),
        ScheduleConfig(lr=1e-3, lr_decay_style="constant"),
        _comparable_optimizer(config.optimizer),
        TokenizerConfig("NullTokenizer", vocab_size=VOCABULARY),
        # Where a sample is one sequence, the probe's batches cover every recipe's.
        recipe=config.recipe if config.recipe.sequences_per_sample > 1 else PretrainConfig(),
        router=_shrink_router(config.router, layout),
        lora=lora,
    ).with_vocabulary(VOCABULARY)


def with_bf16_gradients(original: Config, config: Config) -> Config | None:
    """The miniature's first step with the job's own bf16 gradients, or None if it has none.

    Their rounding depends on the layout, so they cannot be part of the exact comparison.
    """
    given = original.optimizer
    if given == _with_exact_gradients(given):
        return None
    optimizer = replace(
        config.optimizer, main_grads_dtype=given.main_grads_dtype, exp_avg_dtype=given.exp_avg_dtype
    )
    return replace(config, optimizer=optimizer, training=replace(config.training, train_iters=1))


def _comparable_optimizer(optimizer: OptimizerConfig) -> OptimizerConfig:
    """The job's optimizer, less what would blow up mere rounding or depend on the layout."""
    return replace(
        _with_exact_gradients(optimizer),
        # Clipping would spread one tensor's fault to all. The norm that decides it is compared.
        clip_grad=math.inf,
        adam_eps=1e-6,  # Adam divides by the size of a gradient
        muon_scalar_optimizer="adam",  # Lion takes its sign
        muon_num_ns_steps=min(optimizer.muon_num_ns_steps, 5),  # each multiplies it by about 4
        muon_extra_scale_factor=1.0,
        muon_tp_mode="duplicated",
    )


def _left_out_of_muon(optimizer: OptimizerConfig) -> list[str]:
    if optimizer.optimizer != "muon":
        return []
    blockwise = ["blockwise Muon"] * (optimizer.muon_tp_mode == "blockwise")
    return blockwise + ["Lion"] * (optimizer.muon_scalar_optimizer == "lion")


def _with_exact_gradients(optimizer: OptimizerConfig) -> OptimizerConfig:
    """A trace reads the gradient from the first moment, so that must be wide too."""
    return replace(optimizer, main_grads_dtype="fp32", exp_avg_dtype="fp32")


def in_one_process(config: Config) -> Config:
    """The same job on a single rank, with no optional feature.

    It runs a single microbatch, unless the routers act on each: then it runs the same ones.
    """
    router, rows = config.router, config.training.global_batch_size
    if config.model.num_experts:
        if "global_load_balancing_loss" in router.loss_coefficients:
            rows = config.training.micro_batch_size * config.layout.dp
        elif "load_balancing_loss" in router.loss_coefficients or _acts_on_a_rank(router):
            rows = config.training.micro_batch_size
    training = replace(config.training, micro_batch_size=rows)
    optimizer = _with_exact_gradients(config.optimizer)
    alone = replace(config, layout=ParallelConfig(), training=training, optimizer=optimizer)
    return alone.with_vocabulary(config.model.vocab_size)


def describe_miniature(original: Config, config: Config) -> str:
    layout, model, training = config.layout, config.model, config.training
    microbatches = training.global_batch_size // (training.micro_batch_size * layout.dp)
    experts = f"; EP {layout.ep}, ETP {layout.expert_tp}, {model.num_experts} experts"
    loses = _loses_instances(original.layout, layout, is_sparse=model.num_experts > 0)
    left_out = _layout_dependent_routing(original.router, layout) + ["optimizer instances"] * loses
    off = ", ".join(["dropout", *left_out, *_left_out_of_muon(original.optimizer)])
    pairs = f" of {config.recipe.title} pairs" * (config.recipe.sequences_per_sample > 1)
    sharding = f"ZeRO-{2 + layout.shards_params}; " * layout.shards_grads
    if (instances := layout.optimizer_instances) > 1:
        sharding += f"{instances} optimizer instances; "
    return (
        f"shrunk to {layout.world_size} ranks (TP {layout.tp}, CP {layout.cp}, DP {layout.dp}, "
        f"PP {layout.pp}{experts * bool(model.num_experts)}); {sharding}"
        f"layers per stage {layers_per_stage(config)}, "
        f"{model.num_attention_heads} heads in {model.num_query_groups} groups, "
        f"{f'LoRA of rank {config.lora.rank}, ' if config.lora else ''}"
        f"{microbatches} microbatches{pairs}; fp64, local kernels, {off} off"
    )


def _shrink_sizes(layout: ParallelConfig, is_sparse: bool) -> ParallelConfig:
    """Two ranks along each axis that has several; three if it is odd, or has middle stages."""
    sizes = {axis: getattr(layout, axis) for axis in ("tp", "cp", "dp", "pp")}
    small = {a: min(n, 3 if n % 2 or a == "pp" else 2) for a, n in sizes.items()}
    etp = ep = 1
    if is_sparse:
        cuts = (layout.tp, layout.cp, layout.dp), (layout.expert_tp, layout.ep, layout.expert_dp)
        (small["tp"], small["cp"], small["dp"]), (etp, ep, _) = _shrink_cuts(cuts)
    for axis in ("pp",) if is_sparse else small:
        if math.prod(small.values()) > MAX_RANKS:
            small[axis] = min(small[axis], 2)
    larger_groups = (layout.microbatch_group_size or 0) > layout.pp
    return replace(
        layout,
        tp=small["tp"],
        cp=small["cp"],
        dp=small["dp"],
        pp=small["pp"],
        ep=ep,
        etp=etp if is_sparse else None,
        virtual_stages=min(layout.virtual_stages, 2),
        microbatch_group_size=small["pp"] + 1 if larger_groups else None,
        # Of a stage's two layers, `block` then leaves one that keeps its activations.
        recompute_num_layers=min(
            layout.recompute_num_layers, 2 - (layout.recompute_method == "block")
        ),
        ddp_bucket_size=1,  # a bucket for every layer, as a large model has
    )


def _with_instances(big: ParallelConfig, small: ParallelConfig, is_sparse: bool) -> ParallelConfig:
    """Several optimizer instances of several ranks each, where the job has those and ranks allow.

    Otherwise one instance remains: instances of a single rank would shard nothing.
    """

    def instances(count: int, replicas: int, few: int) -> int:
        if count == 1 or count == replicas:
            return 1 if count == 1 else few
        return next((n for n in range(2, few) if few % n == 0), 1)

    def with_counts(layout: ParallelConfig) -> ParallelConfig:
        dense = instances(big.optimizer_instances, big.dp * big.cp, layout.dp * layout.cp)
        experts = instances(big.expert_optimizer_instances, big.expert_dp, layout.expert_dp)
        return replace(
            layout,
            num_distributed_optimizer_instances=dense,
            expert_num_distributed_optimizer_instances=experts if is_sparse else None,
        )

    small = with_counts(small)
    if not _loses_instances(big, small, is_sparse):
        return small
    axis = next(axis for axis in ("dp", "cp", "tp") if getattr(small, axis) > 1)
    doubled = replace(small, **{axis: 2 * getattr(small, axis)})
    fewer_stages = replace(doubled, pp=min(small.pp, 2))
    fitting = (each for each in (doubled, fewer_stages) if each.world_size <= MAX_RANKS)
    return with_counts(next(fitting, small))


def _loses_instances(big: ParallelConfig, small: ParallelConfig, is_sparse: bool) -> bool:
    counts = [(big.optimizer_instances, small.optimizer_instances)]
    counts += [(big.expert_optimizer_instances, small.expert_optimizer_instances)] * is_sparse
    return any(wanted > 1 and kept == 1 for wanted, kept in counts)


def _shrink_cuts(cuts: Sequence[Sequence[int]]) -> list[list[int]]:
    """Attention and the experts cut up the same ranks. A cut's first axis in use evens them up."""
    shrunk = [[min(size, 2) for size in cut] for cut in cuts]
    ranks = max(map(math.prod, shrunk))
    for cut in shrunk:
        cut[cut.index(max(cut))] *= ranks // math.prod(cut)
    return shrunk


def _shrink_stages(config: Config, layout: ParallelConfig) -> tuple[int, ParallelConfig]:
    """The number of layers, and the layout with its uneven ends scaled to it."""
    chunks, big = layout.virtual_stages, config.layout
    if big.pipeline_model_parallel_layout:
        small = _shrink_given_layout(big.pipeline_model_parallel_layout, layout.pp * chunks)
        return small.count("t"), replace(layout, pipeline_model_parallel_layout=small)
    given = (big.decoder_first_pipeline_num_layers, big.decoder_last_pipeline_num_layers)
    if layout.pp > 1 and given != (None, None):
        first, last = (None if n is None else min(n, chunks) for n in given)
        ends = [n for n in (first, last) if n is not None]
        layout = replace(
            layout, decoder_first_pipeline_num_layers=first, decoder_last_pipeline_num_layers=last
        )
        return max(1, sum(ends)) + 2 * chunks * (layout.pp - len(ends)), layout
    extra = big.account_for_embedding_in_pipeline_split + big.account_for_loss_in_pipeline_split
    uneven = (config.model.num_layers + extra) % (big.pp * big.virtual_stages) > 0
    return 2 * layout.pp * chunks - extra * (layout.pp > 1) + uneven, layout


def _shrink_given_layout(layout: str, stages: int) -> str:
    """Both ends and, as far as there is room, MTP's stage, an empty one and some with layers."""
    first, *middle, last = layout.split("|")
    empty = middle.index("") if "" in middle else None
    by_need = sorted(
        range(len(middle)), key=lambda i: ("m" not in middle[i], i != empty, not middle[i])
    )
    kept = "|".join([first, *(middle[i] for i in sorted(by_need[: stages - 2])), last])
    small = re.sub(r"([tm])\1+", r"\1\1", kept)
    return "E" + "t" * (min(layout.count("t"), 2) - small.count("t")) + small[1:]


def _shrink_router(router: RouterConfig, layout: ParallelConfig) -> RouterConfig:
    """Strong losses, so that a wrong factor shows, and nothing that one process cannot repeat."""
    left_out = _layout_dependent_routing(router, layout)
    losses = zip(router.moe_router_load_balancing_type, router.moe_aux_loss_coeff, strict=True)
    kept = {kind: 0.5 * bool(c) for kind, c in losses if kind not in left_out} or {"none": 0.0}
    capacity = None if "dropping" in left_out else router.moe_expert_capacity_factor
    return replace(
        router,
        moe_router_load_balancing_type=tuple(kept),
        moe_aux_loss_coeff=tuple(kept.values()),
        moe_z_loss_coeff=router.moe_z_loss_coeff and 0.1,
        moe_router_bias_update_rate=router.moe_router_bias_update_rate and 0.05,
        moe_expert_capacity_factor=capacity and min(capacity, 1.0),
    )


def _layout_dependent_routing(router: RouterConfig, layout: ParallelConfig) -> list[str]:
    """What acts on sets of tokens that no choice of microbatches gives to one process."""
    on_a_rank, losses = _acts_on_a_rank(router), router.loss_coefficients
    if layout.dp > 1 and "global_load_balancing_loss" in losses:  # it needs larger microbatches
        return on_a_rank + ["aux_loss"] * ("load_balancing_loss" in losses)
    return on_a_rank if layout.tp * layout.cp > 1 else []


def _acts_on_a_rank(router: RouterConfig) -> list[str]:
    sinkhorn = ["sinkhorn"] * ("sinkhorn" in router.moe_router_load_balancing_type)
    return sinkhorn + ["dropping"] * bool(router.moe_expert_capacity_factor)
