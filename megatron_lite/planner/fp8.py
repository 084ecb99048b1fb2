"""The FP8 copies that Transformer Engine keeps of the layers' matrices."""

import math
from collections.abc import Sequence
from functools import lru_cache

from megatron_lite.config import Config, ParallelConfig
from megatron_lite.spec.model import LayerSpec, MoeSpec

COPY_BYTES = 2  # one copy for the forward product, and a transposed one for the backward product


def fp8_elements(layer: LayerSpec, layout: ParallelConfig) -> tuple[int, int]:
    """One rank's elements of the matrices that run in FP8: the dense ones, and the experts'."""
    return _fp8_elements(layer, layout.tp, layout.ep, layout.expert_tp)


def cached_fp8_bytes(config: Config, layers: Sequence[LayerSpec]) -> int:
    """The copies that all microbatches of a step share. ZeRO-3 and evaluation have none."""
    if not config.kernels.fp8 or config.layout.shards_params or config.training.skip_train:
        return 0
    return COPY_BYTES * sum(sum(fp8_elements(layer, config.layout)) for layer in layers)


def saved_fp8_bytes(config: Config, layer: LayerSpec) -> int:
    """The copies that a layer saves for each microbatch's backward pass, where none are cached."""
    if not (config.kernels.fp8 and config.layout.shards_params):
        return 0
    return COPY_BYTES * sum(fp8_elements(layer, config.layout))


@lru_cache(maxsize=4096)
def _fp8_elements(layer: LayerSpec, tp: int, ep: int, etp: int) -> tuple[int, int]:
    router = layer.mlp.router.weight if isinstance(layer.mlp, MoeSpec) else None
    dense = experts = 0
    for parameter, count in layer.tally.items():
        if parameter.role == "matrix" and parameter.is_expert:
            experts += count * math.prod(parameter.local_shape(etp))
        elif parameter.role == "matrix" and parameter is not router:
            dense += math.prod(parameter.local_shape(tp))
    return dense, experts // ep
