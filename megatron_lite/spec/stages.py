"""Which layers each pipeline stage holds.

With V virtual stages there are PP x V stages in all, and stage s lives on pipeline rank s mod PP.
"""

import heapq
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, chain, pairwise

from megatron_lite.config import Config, ParallelConfig
from megatron_lite.errors import ConfigError
from megatron_lite.spec.flops import layer_flops, mtp_flops, output_flops, sample_counts
from megatron_lite.spec.model import ModelSpec, spec_of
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
    return _ranges(layers_per_stage(config))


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
    return 1 - _busiest(balanced, costs, layout.pp, output_cost) / now


def recompute_blocks(layers: int, layout: ParallelConfig) -> list[tuple[slice, bool]]:
    """Split a chunk's layers by --recompute-method: each block, and whether it is recomputed."""
    count = layout.recompute_num_layers if layout.recompute_granularity == "full" else 0
    if count and layout.recompute_method == "uniform":
        return [(slice(i, i + count), True) for i in range(0, layers, count)]
    return [(slice(i, i + 1), i < count) for i in range(layers)]


def recomputes_mtp(layout: ParallelConfig) -> bool:
    """Whether each MTP depth recomputes its transformer layer. `block` leaves MTP alone."""
    return layout.recompute_granularity == "full" and layout.recompute_method == "uniform"


@lru_cache(maxsize=1024)  # each step, and each candidate of the layout search, asks again
def weighted_split(
    costs: tuple[int, ...], pp: int, chunks: int, output_cost: int
) -> tuple[int, ...]:
    """Minimise the busiest rank's load, where layers are dense or sparse, trained or frozen.

    The result is the best possible if the layers cost the same, or if there is one chunk.
    """
    alike = balanced_split(len(costs), pp, chunks, output_cost * len(costs) / sum(costs))
    if len(set(costs)) == 1:
        return tuple(alike)
    # Cut the model into a part for each chunk. Deal each part out to the ranks, from the last part
    # back, so that it evens out the loads that they have by then.
    counts: list[int] = []
    loads = [0] * (pp - 1) + [output_cost]
    for part in _ranges(_partition(costs, [0] * (chunks - 1) + [output_cost]))[::-1]:
        own = costs[part.start : part.stop]
        counts[:0] = dealt = _partition(own, loads)
        loads = [a + b for a, b in zip(loads, _sums(own, dealt), strict=True)]
    splits = (counts, alike, _spread(len(costs), pp * chunks))
    return tuple(min(splits, key=lambda split: _busiest(split, costs, pp, output_cost)))


def balanced_split(layers: int, pp: int, chunks: int, output_cost: float) -> list[int]:
    """Minimise the busiest rank's load, counting the output layer as `output_cost` layers."""
    # Ties go to the later rank, which keeps fewer microbatches in flight and so has more room.
    loads = [(output_cost if rank == pp - 1 else 0.0, -rank) for rank in range(pp)]
    heapq.heapify(loads)
    per_rank = [0] * pp
    for _ in range(layers):
        load, negated_rank = loads[0]
        per_rank[-negated_rank] += 1
        heapq.heapreplace(loads, (load + 1, negated_rank))
    return _split_over_chunks(per_rank, chunks, output_cost)


@lru_cache(maxsize=32)
def _costs(spec: ModelSpec, seq_length: int) -> tuple[tuple[int, ...], int]:
    """The FLOPs of one sample in each layer, and in what follows them: MTP and the output."""
    work = sample_counts(spec, seq_length)
    layers = tuple(layer_flops(layer, work) for layer in spec.layers)
    return layers, mtp_flops(spec, work) + output_flops(spec, work)


def _partition(costs: Sequence[int], loads: Sequence[int]) -> list[int]:
    """Linear partitioning: the lengths of the runs of `costs` to add to each of `loads` in turn.

    It minimises the largest total, and breaks ties by the sum of the totals' squares.
    """
    before = list(accumulate(costs, initial=0))
    # Filling each load in turn up to this limit would place every cost, so the best stays below it.
    limit = max(*loads, (before[-1] + sum(loads)) // len(loads) + max(costs, default=0) + 1)
    best: dict[int, tuple[int, int, list[int]]] = {0: (0, 0, [])}  # by the number of costs placed
    for load in loads:
        earlier, best = best, {}
        for start, (largest, squares, counts) in earlier.items():
            for stop in range(start, len(before)):
                if (total := load + before[stop] - before[start]) > limit:
                    break
                option = (max(largest, total), squares + total**2, [*counts, stop - start])
                best[stop] = min(option, best.get(stop, option))
    return best[len(costs)][2]


def _busiest(counts: Sequence[int], costs: Sequence[int], pp: int, output_cost: int) -> int:
    stages = _sums(costs, counts)
    stages[-1] += output_cost
    return max(sum(stages[rank::pp]) for rank in range(pp))


def _sums(costs: Sequence[int], counts: Sequence[int]) -> list[int]:
    return [sum(costs[run.start : run.stop]) for run in _ranges(counts)]


def _ranges(counts: Sequence[int]) -> list[range]:
    return [range(*edge) for edge in pairwise(accumulate(counts, initial=0))]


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
    middle = _spread(rest, others)[::-1] if others else []
    per_rank = [count for count in (first, *middle, last) if count is not None]
    return _split_over_chunks(per_rank, layout.virtual_stages, output_cost=0.0)


def _split_over_chunks(per_rank: list[int], chunks: int, output_cost: float) -> list[int]:
    """Even out each rank's layers over its chunks; the very last also holds the output layer."""
    counts = [_spread(layers, chunks) for layers in per_rank]
    if chunks > 1:
        final = max(0, int((per_rank[-1] + output_cost) / chunks - output_cost + 0.5))
        counts[-1] = [*_spread(per_rank[-1] - final, chunks - 1), final]
    return [of_rank[chunk] for chunk in range(chunks) for of_rank in counts]


def _spread(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]
