"""Which layers each pipeline stage holds.

With V virtual stages there are PP x V stages in all, and stage s lives on pipeline rank s mod PP.
"""

import heapq
from itertools import accumulate, chain, pairwise

from megatron_lite.config import Config, ParallelConfig
from megatron_lite.errors import ConfigError
from megatron_lite.spec.flops import layer_flops, output_flops
from megatron_lite.spec.model import model_spec, spec_of
from megatron_lite.state import Routing, TokenCounts


def layers_per_stage(config: Config) -> list[int]:
    """The layer count of every stage, in the order of the model. Refuses what cannot be split."""
    layout, layers = config.layout, config.model.num_layers
    stages = layout.pp * layout.virtual_stages
    if stages == 1:
        return [layers]
    ends = (layout.decoder_first_pipeline_num_layers, layout.decoder_last_pipeline_num_layers)
    if ends != (None, None):
        return _with_given_ends(layout, layers)

    embedding = layout.account_for_embedding_in_pipeline_split
    loss = layout.account_for_loss_in_pipeline_split
    units = layers + embedding + loss
    if units < stages:
        raise ConfigError(
            f"--num-layers {layers} cannot fill {stages} pipeline stages; choose a "
            f"--pipeline-model-parallel-size of {max(1, units // layout.virtual_stages)} or less."
        )
    if layout.balance_pipeline_stages or units % stages:
        work = TokenCounts.of([config.training.seq_length])
        spec = model_spec(config.model)  # with nothing frozen
        output_cost = output_flops(spec, work) / layer_flops(spec.layers[0], work)
        return balanced_split(layers, layout.pp, layout.virtual_stages, output_cost)
    counts = [units // stages] * stages
    counts[0] -= embedding
    counts[-1] -= loss
    return counts


def layers_of_stages(config: Config) -> list[range]:
    """The layer numbers of every stage."""
    return [range(*edge) for edge in pairwise(accumulate(layers_per_stage(config), initial=0))]


def layers_of_rank(config: Config, pp_rank: int) -> list[range]:
    """The layer numbers of each model chunk that one pipeline rank holds."""
    return layers_of_stages(config)[pp_rank :: config.layout.pp]


def rank_flops(
    config: Config, pp_rank: int, work: TokenCounts, routing: Routing | None = None
) -> float:
    """One rank's own share of the FLOPs of `work`, the batch of its data-parallel replica.

    With a step's `routing`, its experts count the tokens that they really received.
    """
    layout, spec = config.layout, spec_of(config)
    numbers = chain.from_iterable(layers_of_rank(config, pp_rank))
    flops = sum(layer_flops(spec.layers[number], work) for number in numbers)
    if pp_rank == layout.pp - 1:
        flops += output_flops(spec, work)
    return flops / (layout.tp * layout.cp) + (routing.own_extra_flops if routing else 0)


def recompute_blocks(layers: int, layout: ParallelConfig) -> list[tuple[slice, bool]]:
    """Split a chunk's layers by --recompute-method: each block, and whether it is recomputed."""
    count = layout.recompute_num_layers if layout.recompute_granularity == "full" else 0
    if count and layout.recompute_method == "uniform":
        return [(slice(i, i + count), True) for i in range(0, layers, count)]
    return [(slice(i, i + 1), i < count) for i in range(layers)]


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
