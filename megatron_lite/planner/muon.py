"""Muon's share of a pipeline stage's parameters, and the memory in which it orthogonalises them."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from megatron_lite.config import Config, OptimizerConfig
from megatron_lite.planner.activations import BYTES
from megatron_lite.spec.model import LayerSpec
from megatron_lite.spec.muon import ROUND_ELEMENTS, muon_matrices
from megatron_lite.spec.tensors import ParamSpec


class _Kind(NamedTuple):
    is_expert: bool
    rows: int
    columns: int
    is_interleaved: bool  # TP splits its columns, so joining the shards takes a copy
    local_elements: int  # on one TP rank


def muon_tally(
    config: Config, ends: Iterable[ParamSpec], layers: Sequence[LayerSpec]
) -> Counter[_Kind]:
    """The number of each kind of matrix in a stage, with the experts of all its EP ranks."""
    if config.optimizer.optimizer != "muon":
        return Counter()
    settings = config.optimizer, config.layout.tp, config.layout.expert_tp
    found = _tally(dict.fromkeys(ends, 1), *settings)
    for layer in layers:
        found.update(_tally_of_layer(layer, *settings))
    return found


def muon_dense_elements(tally: Counter[_Kind]) -> int:
    """The elements outside the experts that Muon updates, on one TP rank."""
    return sum(count * kind.local_elements for kind, count in tally.items() if not kind.is_expert)


def muon_workspace_bytes(config: Config, tally: Counter[_Kind], grad_size: int) -> int:
    """The matrices that a rank owns in one round, and the iteration's tensors for one batch."""
    stage, wide = config.layout.world_size // config.layout.pp, max(4, BYTES[config.kernels.dtype])
    on_gpu = config.cluster.distributed_backend == "nccl"
    size = 2 if on_gpu and config.optimizer.muon_fp32_matmul_prec != "high" else wide
    peak = 0
    for of_experts in (False, True):
        counts = {kind: count for kind, count in tally.items() if kind.is_expert == of_experts}
        sizes = {kind: kind.rows * kind.columns for kind in counts}
        budget = max([ROUND_ELEMENTS, *sizes.values()])
        owned = min(budget, sum(counts[kind] * sizes[kind] for kind in counts) // stage)
        for kind, count in counts.items():
            batch = min(math.ceil(count / stage), budget // sizes[kind])
            copy = sizes[kind] * wide * (size == wide and (kind.is_interleaved or grad_size < wide))
            # X before and after a step, and the polynomial of its Gram matrix.
            iteration = (2 * sizes[kind] + min(kind.rows, kind.columns) ** 2) * size
            workspace = max(owned, batch * sizes[kind]) * grad_size
            peak = max(peak, workspace + batch * (copy + iteration))
    return peak


@lru_cache(maxsize=4096)  # the layout search asks again for each candidate
def _tally_of_layer(
    layer: LayerSpec, settings: OptimizerConfig, tp: int, etp: int
) -> Counter[_Kind]:
    return _tally(layer.tally, settings, tp, etp)


def _tally(
    tensors: Mapping[ParamSpec, int], settings: OptimizerConfig, tp: int, etp: int
) -> Counter[_Kind]:
    found: Counter[_Kind] = Counter()
    for of_experts, ranks in ((False, tp), (True, etp)):
        alike = (tensor for tensor in tensors if tensor.is_expert == of_experts)
        for matrix in muon_matrices(alike, settings, ranks):
            local = sum(math.prod(part.local_shape(ranks)) for part in matrix.parts)
            is_interleaved = matrix.column_shards(ranks) > 1
            kind = _Kind(of_experts, *matrix.shape, is_interleaved, local // matrix.blocks)
            found[kind] += tensors[matrix.parts[0]]
    return found
