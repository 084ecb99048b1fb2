"""A parameter's initial values as stored chunks, for one that the loaded checkpoint lacks."""

import torch
from torch import Tensor

from megatron_lite.checkpoint.chunks import Slices, StoredChunk
from megatron_lite.model.init import initialize
from megatron_lite.parallel.sharded_tensor import ShardedTensor
from megatron_lite.spec.model import ModelSpec
from megatron_lite.spec.tensors import ParamSpec


def initial_chunks(
    param: ParamSpec, spec: ModelSpec, seed: int, repeats: int = 1
) -> list[StoredChunk]:
    """The values that a new run would draw. Row i holds those of row `i // repeats`."""

    def read(slices: Slices) -> Tensor:
        rows = torch.arange(slices[0].start, slices[0].stop) // repeats
        corner = (int(rows[0]), *(each.start for each in slices[1:]))
        values = torch.empty([each.stop - each.start for each in slices])
        initialize([ShardedTensor(param.name, param.shape, corner, values)], spec, seed)
        return values[rows - corner[0]]

    return [StoredChunk((0,) * len(param.shape), param.shape, read)]
