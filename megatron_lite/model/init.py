"""Initial weights that are the same in every layout.

Each logical matrix is cut into fixed tiles with a seed each, and a rank draws only the tiles that
its shards overlap.
"""

import math
from collections.abc import Iterable
from itertools import product

import torch

from megatron_lite.config import ModelConfig
from megatron_lite.model.seeds import derive_seed
from megatron_lite.parallel.sharded_tensor import ShardedTensor

TILE = 512
# A GPU's generator gives other numbers than a CPU's. Up to this size a matrix is drawn on the host,
# so that the small models of tests and of `verify` are the same on both.
DRAWN_ON_THE_HOST = TILE * TILE


def initialize(shards: Iterable[ShardedTensor], model: ModelConfig, seed: int) -> None:
    for shard in shards:
        if len(shard.shape) == 2:
            _draw(shard, _deviation(shard.name, model), seed)
        else:
            is_gain = shard.name.endswith("norm.weight") and not model.apply_layernorm_1p
            shard.tensor.fill_(1.0 if is_gain else 0.0)


def _deviation(name: str, model: ModelConfig) -> float:
    if name.startswith("embedding."):
        return model.embedding_init_method_std
    if name.endswith(("attention.proj.weight", "mlp.down.weight")):
        return model.init_method_std / math.sqrt(2 * model.num_layers)
    return model.init_method_std


def _draw(shard: ShardedTensor, deviation: float, seed: int) -> None:
    on_gpu = shard.tensor.is_cuda and math.prod(shard.shape) > DRAWN_ON_THE_HOST
    device = shard.tensor.device if on_gpu else torch.device("cpu")
    generator = torch.Generator(device)
    spans = [(start, start + n) for start, n in zip(shard.offset, shard.tensor.shape, strict=True)]
    for corner in product(*(range(start - start % TILE, stop, TILE) for start, stop in spans)):
        size = [min(TILE, whole - edge) for whole, edge in zip(shard.shape, corner, strict=True)]
        generator.manual_seed(derive_seed(seed, shard.name, corner))
        tile = torch.empty(size, dtype=torch.float32, device=device)
        tile.normal_(0.0, deviation, generator=generator)
        inside_tile, inside_shard = [], []
        for edge, (start, stop) in zip(corner, spans, strict=True):
            low, high = max(edge, start), min(edge + TILE, stop)
            inside_tile.append(slice(low - edge, high - edge))
            inside_shard.append(slice(low - start, high - start))
        shard.tensor[tuple(inside_shard)] = tile[tuple(inside_tile)].to(shard.tensor.device)
