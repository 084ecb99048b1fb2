"""The FP8 copies that Transformer Engine keeps of the layers' matrices."""

import math
from collections.abc import Sequence
from functools import lru_cache

from megatron_lite.config import Config
from megatron_lite.spec.model import LayerSpec, MoeSpec, spec_of

COPY_BYTES = 2  # one copy for the forward product, and a transposed one for the backward product


def runs_in_fp8(config: Config, layer: LayerSpec) -> bool:
    settings = config.kernels
    if not settings.fp8 or config.training.skip_train:
        return False
    if not settings.first_last_layers_bf16:
        return True
    layers, last = spec_of(config).layers, settings.num_layers_at_end_in_bf16
    return layer not in (*layers[: settings.num_layers_at_start_in_bf16], *layers[::-1][:last])


def cached_fp8_bytes(config: Config, layers: Sequence[LayerSpec]) -> int:
    """The copies that all microbatches of a step share."""
    cached = _cached(config, layers)
    return COPY_BYTES * sum(sum(_elements(config, layer)) for layer in cached)


def saved_fp8_bytes(config: Config, layer: LayerSpec) -> int:
    """The copies that an FP8 layer saves for each backward pass, if it has no cached ones."""
    return 0 if _cached(config, [layer]) else COPY_BYTES * sum(_elements(config, layer))


def replaced_elements(config: Config, layers: Sequence[LayerSpec]) -> tuple[int, int]:
    """The dense and the expert elements whose 16-bit weights --fp8-param-gather shards."""
    if not config.layout.fp8_param_gather:
        return 0, 0
    counts = [_elements(config, layer, only_trained=True) for layer in _cached(config, layers)]
    return sum(dense for dense, _ in counts), sum(experts for _, experts in counts)


def _cached(config: Config, layers: Sequence[LayerSpec]) -> list[LayerSpec]:
    """Under ZeRO-3 no layer has a cache, and a repeated layer of MTP never has."""
    if not config.kernels.fp8 or config.layout.shards_params:
        return []
    of_mtp = [depth.layer for depth in spec_of(config).mtp]
    return [layer for layer in layers if runs_in_fp8(config, layer) and of_mtp.count(layer) < 2]


def _elements(config: Config, layer: LayerSpec, only_trained: bool = False) -> tuple[int, int]:
    layout = config.layout
    return _fp8_elements(layer, layout.tp, layout.ep, layout.expert_tp, only_trained)


@lru_cache(maxsize=4096)
def _fp8_elements(
    layer: LayerSpec, tp: int, ep: int, etp: int, only_trained: bool
) -> tuple[int, int]:
    """One rank's elements of the matrices that run in FP8: the dense ones, and the experts'."""
    router = layer.mlp.router.weight if isinstance(layer.mlp, MoeSpec) else None
    dense = experts = 0
    for parameter, count in layer.tally.items():
        is_left_out = parameter.is_adapter or (only_trained and not parameter.trains)
        if parameter.role != "matrix" or is_left_out:
            continue
        if parameter.is_expert:
            experts += count * math.prod(parameter.local_shape(etp))
        elif parameter is not router:
            dense += math.prod(parameter.local_shape(tp))
    return dense, experts // ep
