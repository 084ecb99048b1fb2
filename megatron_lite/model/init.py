"""Initial weights that are the same in every layout.

Each logical matrix is cut into fixed tiles with a seed each, and a rank draws only the tiles that
its shards overlap. The plain parameters of a user's block keep what its constructor gives them.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import product

import torch

from megatron_lite.config import Config
from megatron_lite.errors import ConfigError
from megatron_lite.model.blocks.describe import build_blocks, parameters_of
from megatron_lite.model.seeds import derive_seed
from megatron_lite.parallel.sharded_tensor import ShardedTensor
from megatron_lite.spec.model import ModelSpec, spec_of

TILE = 512
# A GPU's generator gives other numbers than a CPU's. Up to this size a matrix is drawn on the host,
# so that the small models of tests and of `verify` are the same on both.
MAX_ELEMENTS_ON_CPU = TILE * TILE


def initialize_model(shards: Sequence[ShardedTensor], config: Config, seed: int) -> None:
    """`initialize`, and then each user's block, which is built anew under the seed."""
    initialize(shards, spec_of(config), seed)
    by_name = defaultdict(list)
    for shard in shards:
        by_name[shard.name].append(shard)
    checked: set[str] = set()
    for block in config.model.blocks:
        names = (tensor.name for tensor in block.tensors if tensor.init_std is None)
        plain = {name: by_name[f"{block.place}.{name}"] for name in names}
        if not (config.extensions.spec and any(plain.values())):
            continue
        own_seed = derive_seed(seed, "blocks", block.layer)
        build = partial(build_blocks, config.extensions.spec, config.model, block.layer, own_seed)
        values = parameters_of(build()[block.slot])
        if block.name not in checked:  # or the replicas would start apart
            checked.add(block.name)
            again = parameters_of(build()[block.slot])
            if name := next((name for name in values if not values[name].equal(again[name])), None):
                raise ConfigError(
                    f"{block} gives {name} other initial values each time; fill every torch.empty, "
                    "and draw from the default generator of torch or numpy, which --seed sets."
                )
        for name, parts in plain.items():
            whole = values[name].detach()
            for part in parts:
                part.tensor.copy_(whole.reshape(part.shape)[part.window])


def initialize(shards: Iterable[ShardedTensor], spec: ModelSpec, seed: int) -> None:
    for shard in shards:
        parameter = spec.parameters[shard.name]
        if parameter.init_std is None:
            shard.tensor.fill_(parameter.init_value)
        else:
            _draw(shard, parameter.init_std, parameter.init_uniform, seed)


def _draw(shard: ShardedTensor, std: float, is_uniform: bool, seed: int) -> None:
    on_gpu = shard.tensor.is_cuda and math.prod(shard.shape) > MAX_ELEMENTS_ON_CPU
    device = shard.tensor.device if on_gpu else torch.device("cpu")
    generator = torch.Generator(device)
    spans = [(start, start + n) for start, n in zip(shard.offset, shard.tensor.shape, strict=True)]
    for corner in product(*(range(start - start % TILE, stop, TILE) for start, stop in spans)):
        size = [min(TILE, whole - edge) for whole, edge in zip(shard.shape, corner, strict=True)]
        generator.manual_seed(derive_seed(seed, shard.name, corner))
        tile = torch.empty(size, dtype=torch.float32, device=device)
        if is_uniform:
            tile.uniform_(-math.sqrt(3) * std, math.sqrt(3) * std, generator=generator)
        else:
            tile.normal_(0.0, std, generator=generator)
        inside_tile, inside_shard = [], []
        for edge, (start, stop) in zip(corner, spans, strict=True):
            low, high = max(edge, start), min(edge + TILE, stop)
            inside_tile.append(slice(low - edge, high - edge))
            inside_shard.append(slice(low - start, high - start))
        shard.tensor[tuple(inside_shard)] = tile[tuple(inside_tile)].to(shard.tensor.device)
