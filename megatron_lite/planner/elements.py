"""How many elements of a model's parameters fall to one rank by TP and EP, before any sharding."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from megatron_lite.config import ParallelConfig
from megatron_lite.spec.model import LayerSpec, MoeSpec
from megatron_lite.spec.tensors import ParamSpec


class Elements(NamedTuple):
    held: int = 0
    trained: int = 0
    matrices: int = 0  # the part of `held` that ZeRO-2 and 3 shard: not norms or biases
    trained_matrices: int = 0


def total(counts: Iterable[Elements]) -> Elements:
    return Elements(*map(sum, zip(*counts, strict=True)))


def count_elements(tally: Mapping[ParamSpec, int], tp: int) -> Elements:
    def of(parameter: ParamSpec, size: int) -> Elements:
        matrix = size * (len(parameter.shape) > 1)
        return Elements(size, size * parameter.trains, matrix, matrix * parameter.trains)

    return total(of(p, n * math.prod(p.local_shape(tp))) for p, n in tally.items())


@lru_cache(maxsize=4096)  # the layout search asks again for each candidate
def dense_elements(layer: LayerSpec, tp: int) -> Elements:
    return count_elements({p: n for p, n in layer.tally.items() if not p.is_expert}, tp)


def expert_elements(layers: Sequence[LayerSpec], layout: ParallelConfig) -> Elements:
    """The experts' elements on the EP rank that trains the most, since --freeze may be uneven."""
    moes = (layer.mlp for layer in layers if isinstance(layer.mlp, MoeSpec))
    by_layer = [_expert_elements_by_rank(moe, layout.ep, layout.expert_tp) for moe in moes]
    ranks = max(map(len, by_layer), default=0)
    by_rank = (total(each[rank % len(each)] for each in by_layer) for rank in range(ranks))
    return max(by_rank, default=Elements())


@lru_cache(maxsize=4096)
def _expert_elements_by_rank(moe: MoeSpec, ep: int, etp: int) -> list[Elements]:
    """One entry stands for all EP ranks, where they are alike."""
    experts, local = [Elements()] * moe.num_experts, moe.num_experts // ep
    for expert, numbers in moe.expert_kinds.items():
        each = count_elements(dict.fromkeys(expert.parameters, 1), etp)
        for number in numbers:
            experts[number] = each
    by_rank = [total(experts[rank * local : (rank + 1) * local]) for rank in range(ep)]
    return by_rank if len(set(by_rank)) > 1 else by_rank[:1]
