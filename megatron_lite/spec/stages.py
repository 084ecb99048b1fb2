"""Which layers each pipeline stage holds.

With V virtual stages there are PP x V stages in all, and stage s lives on pipeline rank s mod PP.
"""

from functools import lru_cache
from itertools import chain

from megatron_lite.config import Config, ParallelConfig
from megatron_lite.errors import ConfigError
from megatron_lite.spec.flops import layer_flops, mtp_flops, output_flops, sample_counts
from megatron_lite.spec.model import ModelSpec, spec_of
from megatron_lite.spec.stage_balance import (
    busiest_load,
    ranges_of,
    split_over_chunks,
    spread,
    weighted_split,
)
from megatron_lite.spec.tensors import ParamSpec
from megatron_lite.state import Routing, TokenCounts


def layers_per_stage(config: Config) -> list[int]:
    """The layer count of every stage, in the order of the model. Refuses what cannot be split."""
    layout, layers = config.layout, config.model.num_layers
    stages = layout.pp * layout.virtual_stages
    if stages == 1:
        return [layers]
    if layout.pipeline_model_parallel_layout:
        return [stage.count("t") for stage in layout.pipeline_model_parallel_layout.split("|")]
    ends = (layout.decoder_first_pipeline_num_layers, layout.decoder_last_pipeline_num_layers)
    if ends != (None, None):
        return _with_given_ends(layout, layers)

    embedding = layout.account_for_embedding_in_pipeline_split
    loss = layout.account_for_loss_in_pipeline_split
    # Balancing may leave the last stage nothing but the output layer.
    units = layers + embedding + (loss or layout.balance_pipeline_stages)
    if units < stages:
        raise ConfigError(
            f"--num-layers {layers} cannot fill {stages} pipeline stages; choose a "
            f"--pipeline-model-parallel-size of {max(1, units // layout.virtual_stages)} or less."
        )
    if layout.balance_pipeline_stages or units % stages:
        costs, output_cost = _costs(spec_of(config), config.training.seq_length)
        return list(weighted_split(costs, layout.pp, layout.virtual_stages, output_cost))
    counts = [units // stages] * stages
    counts[0] -= embedding
    counts[-1] -= loss
    return counts


def layers_of_stages(config: Config) -> list[range]:
    """The layer numbers of every stage."""
    return ranges_of(layers_per_stage(config))


def layers_of_rank(config: Config, pp_rank: int) -> list[range]:
    """The layer numbers of each model chunk that one pipeline rank holds."""
    return layers_of_stages(config)[pp_rank :: config.layout.pp]


def mtp_stage(layout: ParallelConfig) -> int:
    """The stage of the final norm and any MTP layers: the last, unless a given layout says not."""
    before_mtp, found, _ = (layout.pipeline_model_parallel_layout or "").partition("m")
    return before_mtp.count("|") if found else layout.pp * layout.virtual_stages - 1


def mtp_rank(layout: ParallelConfig) -> int:
    return mtp_stage(layout) % layout.pp


def all_layers_of_rank(config: Config, pp_rank: int) -> list[int]:
    """The numbers in `ModelSpec.all_layers` that one pipeline rank runs, MTP's included."""
    spec, numbers = spec_of(config), list(chain.from_iterable(layers_of_rank(config, pp_rank)))
    of_mtp = range(len(spec.layers), len(spec.all_layers))
    return [*numbers, *of_mtp] if pp_rank == mtp_rank(config.layout) else numbers


def embedding_ranks(config: Config) -> list[int]:
    """The pipeline ranks that hold the word embedding: for the input, MTP, or a tied output."""
    ranks = {0, config.layout.pp - 1} if config.model.tied_embeddings else {0}
    return sorted(ranks | {mtp_rank(config.layout)} if spec_of(config).mtp else ranks)


def end_parameters_of_rank(config: Config, pp_rank: int) -> set[ParamSpec]:
    """What a pipeline rank holds besides transformer layers."""
    spec, layout = spec_of(config), config.layout
    found = spec.end_parameters(first=pp_rank == 0, last=False)
    if pp_rank in embedding_ranks(config):
        found.add(spec.word_embedding)
    if pp_rank == mtp_rank(layout):
        found.update(filter(None, (spec.final_norm.weight, spec.final_norm.bias)))
        found.update(parameter for depth in spec.mtp for parameter in depth.own_parameters)
    if pp_rank == layout.pp - 1:
        found.add(spec.output.weight)
    return found | {rows for matrix, rows in spec.token_rows.items() if matrix in found}


def rank_flops(
    config: Config, pp_rank: int, work: TokenCounts, routing: Routing | None = None
) -> float:
    """One rank's own share of the FLOPs of `work`, the batch of its data-parallel replica.

    With a step's `routing`, its experts count the tokens that they really received.
    """
    layout, spec = config.layout, spec_of(config)
    numbers = chain.from_iterable(layers_of_rank(config, pp_rank))
    flops = sum(layer_flops(spec.layers[number], work) for number in numbers)
    if pp_rank == mtp_rank(layout):
        flops += mtp_flops(spec, work)
    if pp_rank == layout.pp - 1:
        flops += output_flops(spec, work)
    return flops / (layout.tp * layout.cp) + (routing.own_extra_flops if routing else 0)


def balancing_gain(config: Config) -> float:
    """The share of the busiest rank's FLOPs that --balance-pipeline-stages would take off it."""
    layout = config.layout
    costs, output_cost = _costs(spec_of(config), config.training.seq_length)
    balanced = weighted_split(costs, layout.pp, layout.virtual_stages, output_cost)
    sample = sample_counts(spec_of(config), config.training.seq_length)
    now = max(rank_flops(config, rank, sample) for rank in range(layout.pp)) * layout.tp * layout.cp
    return 1 - busiest_load(balanced, costs, layout.pp, output_cost) / now


def recompute_blocks(layers: int, layout: ParallelConfig) -> list[tuple[slice, bool]]:
    """Split a chunk's layers by --recompute-method: each block, and whether it is recomputed."""
    count = layout.recompute_num_layers if layout.recompute_granularity == "full" else 0
    if count and layout.recompute_method == "uniform":
        return [(slice(i, i + count), True) for i in range(0, layers, count)]
    return [(slice(i, i + 1), i < count) for i in range(layers)]


def recomputes_mtp(layout: ParallelConfig) -> bool:
    """Whether each MTP depth recomputes its transformer layer. `block` leaves MTP alone."""
    return layout.recompute_granularity == "full" and layout.recompute_method == "uniform"


@lru_cache(maxsize=32)
def _costs(spec: ModelSpec, seq_length: int) -> tuple[tuple[int, ...], int]:
    """The FLOPs of one sample in each layer, and in what follows them: MTP and the output."""
    work = sample_counts(spec, seq_length)
    layers = tuple(layer_flops(layer, work) for layer in spec.layers)
    return layers, mtp_flops(spec, work) + output_flops(spec, work)


def _with_given_ends(layout: ParallelConfig, layers: int) -> list[int]:
    first, last = layout.decoder_first_pipeline_num_layers, layout.decoder_last_pipeline_num_layers
    ends = {"first": first, "last": last}
    given = {end: count for end, count in ends.items() if count is not None}
    others, rest = layout.pp - len(given), layers - sum(given.values())
    if rest < others or (rest and not others):
        flags = " and ".join(f"--decoder-{e}-pipeline-num-layers {n}" for e, n in given.items())
        wanted = f"at most {layers - others}" if others else f"exactly {layers}"
        raise ConfigError(
            f"{flags} would leave {rest} of --num-layers {layers} for {others} other pipeline "
            f"stages; give those ends {wanted} layers in all."
        )
    middle = spread(rest, others)[::-1] if others else []
    per_rank = [count for count in (first, *middle, last) if count is not None]
    return split_over_chunks(per_rank, layout.virtual_stages, output_cost=0.0)
