"""A job shrunk until a laptop can run it, with every feature of its model and layout kept."""

import math
from dataclasses import replace
from itertools import count, groupby

from megatron_lite.config import (
    Config,
    KernelConfig,
    ModelConfig,
    ParallelConfig,
    ScheduleConfig,
    TokenizerConfig,
    TrainingConfig,
)
from megatron_lite.spec.model import spec_of
from megatron_lite.spec.stages import layers_per_stage

MAX_RANKS = 16
VOCABULARY = 257  # a prime: some ranks get padding rows, and some may get nothing else
SEQ_LENGTH = 16
STEPS = 2


def miniature(config: Config) -> Config:
    """The same structure in fp64, with dropout off, since layouts differ in what they drop."""
    layout = _shrink_sizes(config.layout)
    layers, layout = _shrink_stages(config, layout)
    training, big = config.training, config.layout
    microbatches = math.ceil(training.global_batch_size / (training.micro_batch_size * big.dp))
    if microbatches < big.pp:
        microbatches = min(microbatches, layout.pp - 1)
    else:
        microbatches = min(microbatches, 2 * layout.pp + (microbatches % big.pp > 0))
    rows = min(training.micro_batch_size, 2)
    batch = rows * microbatches * layout.dp
    freeze = _shrink_freeze(config, layers)
    return Config(
        _shrink_model(config.model, big.tp, layout, layers),
        TrainingConfig(SEQ_LENGTH, rows, batch, STEPS, seed=training.seed, freeze=freeze),
        layout,
        KernelConfig("float64", "local"),
        ScheduleConfig(lr=1e-3, lr_decay_style="constant"),
        # Adam divides by the size of a gradient; a tiny epsilon would blow up mere rounding.
        # Clipping would spread one tensor's fault to all. The norm that decides it is compared.
        replace(config.optimizer, adam_eps=1e-6, clip_grad=math.inf),
        TokenizerConfig("NullTokenizer", vocab_size=VOCABULARY),
    ).with_vocabulary(VOCABULARY)


def in_one_process(config: Config) -> Config:
    """The same job as a single microbatch on a single rank, with no optional feature."""
    training = replace(config.training, micro_batch_size=config.training.global_batch_size)
    alone = replace(config, layout=ParallelConfig(), training=training)
    return alone.with_vocabulary(config.model.vocab_size)


def describe_miniature(config: Config) -> str:
    layout, model, training = config.layout, config.model, config.training
    microbatches = training.global_batch_size // (training.micro_batch_size * layout.dp)
    return (
        f"shrunk to {layout.world_size} ranks (TP {layout.tp}, CP {layout.cp}, DP {layout.dp}, "
        f"PP {layout.pp}); layers per stage {layers_per_stage(config)}, "
        f"{model.num_attention_heads} heads in {model.num_query_groups} groups, "
        f"{microbatches} microbatches; fp64, local kernels, dropout off"
    )


def _shrink_sizes(layout: ParallelConfig) -> ParallelConfig:
    """Two ranks along each axis that has several; three if it is odd, or has middle stages."""
    sizes = {axis: getattr(layout, axis) for axis in ("tp", "cp", "dp", "pp")}
    small = {a: min(n, 3 if n % 2 or a == "pp" else 2) for a, n in sizes.items()}
    for axis in small:
        if math.prod(small.values()) > MAX_RANKS:
            small[axis] = min(small[axis], 2)
    larger_groups = (layout.microbatch_group_size or 0) > layout.pp
    return replace(
        layout,
        tp=small["tp"],
        cp=small["cp"],
        dp=small["dp"],
        pp=small["pp"],
        virtual_stages=min(layout.virtual_stages, 2),
        microbatch_group_size=small["pp"] + 1 if larger_groups else None,
        recompute_num_layers=min(layout.recompute_num_layers, 2),
        ddp_bucket_size=1,  # a bucket for every layer, as a large model has
    )


def _shrink_stages(config: Config, layout: ParallelConfig) -> tuple[int, ParallelConfig]:
    """The number of layers, and the layout with its uneven ends scaled to it."""
    chunks, big = layout.virtual_stages, config.layout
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


def _shrink_model(model: ModelConfig, tp: int, layout: ParallelConfig, layers: int) -> ModelConfig:
    heads = groups = 2 * layout.tp * layout.cp
    if model.num_query_groups < model.num_attention_heads:
        groups = 1 if model.num_query_groups < tp else layout.tp
        groups *= 2 if model.num_query_groups > tp else 1
        heads = math.lcm(2 * groups, layout.tp * layout.cp)
    rotated = (n for n in count(8, 2) if int(n * model.rotary_percent) in range(2, n + 1, 2))
    size = next(rotated) if model.position_embedding_type == "rope" else 8
    usual_width = model.num_attention_heads * model.kv_channels == model.hidden_size
    return replace(
        model,
        num_layers=layers,
        hidden_size=heads * size + (0 if usual_width else 8),
        num_attention_heads=heads,
        num_query_groups=groups,
        kv_channels=size,
        ffn_hidden_size=48,
        max_position_embeddings=SEQ_LENGTH,
        vocab_size=0,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        init_method_std=0.1,  # large enough for attention to be far from uniform
        embedding_init_method_std=0.1,
    )


def _shrink_freeze(config: Config, layers: int) -> tuple[str, ...]:
    """The frozen tensors' names. Each run of layers that are frozen alike keeps a share of them."""
    spec = spec_of(config)
    if config.training.skip_train:
        return ()
    frozen_in = (
        tuple(p.name.removeprefix(layer.name) for p in layer.parameters if not p.trains)
        for layer in spec.layers
    )
    runs = [suffixes for suffixes, _ in groupby(frozen_in)]
    if len(runs) > layers:  # too many runs to keep: keep one of each kind, the least frozen last
        runs = sorted(set(runs), key=lambda suffixes: (-len(suffixes), suffixes))[-layers:]
    ends = sorted(p.name for p in spec.end_parameters(first=True, last=True) if not p.trains)
    inside = (f"layers.{n}{end}" for n in range(layers) for end in runs[n * len(runs) // layers])
    return (*ends, *inside)
