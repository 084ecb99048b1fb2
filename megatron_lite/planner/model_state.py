"""The memory of one rank's weights, gradients and optimizer state."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from megatron_lite.config import Config, ParallelConfig
from megatron_lite.planner.activations import BYTES
from megatron_lite.spec.model import (
    LayerSpec,
    MoeSpec,
)
from megatron_lite.spec.stages import (
    end_parameters_of_rank,
)
from megatron_lite.spec.tensors import ParamSpec


class ModelState(NamedTuple):
    """In bytes, on one rank."""

    weights: int
    gradients: int
    optimizer: int
    update: int  # temporaries between the last backward pass and the next forward pass


class Elements(NamedTuple):
    """How many elements of some parameters one rank holds, and how many of those train."""

    held: int
    trained: int


def model_state(config: Config, rank: int, layers: Sequence[LayerSpec]) -> ModelState:
    """The fullest rank of pipeline stage `rank`, which holds `layers`."""
    layout, size = config.layout, BYTES[config.kernels.dtype]
    main_size = max(4, size)
    moments = 2 if config.optimizer.optimizer == "adam" else 1
    state = (moments + (size < main_size)) * main_size  # with the master copy of 16-bit weights
    zero1 = layout.use_distributed_optimizer
    dense_shards, expert_shards = (layout.dp * layout.cp, layout.expert_dp) if zero1 else (1, 1)
    ends = dict.fromkeys(end_parameters_of_rank(config, rank), 1)
    counts = [_elements(ends, layout.tp), *(_dense_elements(n, layout.tp) for n in layers)]
    dense = Elements(*map(sum, zip(*counts, strict=True)))
    experts = _expert_elements(layers, layout)
    sharded = [(dense.trained, dense_shards), (experts.trained, expert_shards)]
    update = 0
    if config.cluster.distributed_backend == "gloo":  # it reduce-scatters a copy of each kind
        update = max((n * main_size for n, shards in sharded if shards > 1), default=0)
    return ModelState(
        weights=(dense.held + experts.held) * size,
        gradients=(dense.trained + experts.trained) * main_size,
        optimizer=sum(n * state // shards for n, shards in sharded if n),
        update=update,
    )


def _elements(tally: Mapping[ParamSpec, int], tp: int) -> Elements:
    sizes = [(n * math.prod(p.local_shape(tp)), p.trains) for p, n in tally.items()]
    return Elements(sum(size for size, _ in sizes), sum(size for size, trains in sizes if trains))


@lru_cache(maxsize=4096)  # the layout search asks again for each candidate
def _dense_elements(layer: LayerSpec, tp: int) -> Elements:
    return _elements({p: n for p, n in layer.tally.items() if not p.is_expert}, tp)


def _expert_elements(layers: Sequence[LayerSpec], layout: ParallelConfig) -> Elements:
    """The experts' elements on the EP rank that trains the most, since --freeze may be uneven."""
    moes = (layer.mlp for layer in layers if isinstance(layer.mlp, MoeSpec))
    by_layer = [_expert_elements_by_rank(moe, layout.ep, layout.expert_tp) for moe in moes]
    by_rank = zip(*(trained for _, trained in by_layer), strict=True)
    return Elements(sum(held for held, _ in by_layer), max(map(sum, by_rank), default=0))


@lru_cache(maxsize=4096)
def _expert_elements_by_rank(moe: MoeSpec, ep: int, etp: int) -> tuple[int, list[int]]:
    """The number of elements that every EP rank holds, and the number that train on each."""
    held, trained, local = 0, [0] * moe.num_experts, moe.num_experts // ep
    for expert, numbers in moe.expert_kinds.items():
        held, each = _elements(dict.fromkeys(expert.parameters, 1), etp)
        for number in numbers:
            trained[number] = each
    return local * held, [sum(trained[rank * local : (rank + 1) * local]) for rank in range(ep)]
