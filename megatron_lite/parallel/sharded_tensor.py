"""A rank's shard of a logical tensor, as in Megatron's distributed checkpoints.

Initialisation, checkpoints and imports all fill or read a list of these, and never see a layout.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from megatron_lite.spec.tensors import Shape


@dataclass(frozen=True, eq=False)
class ShardedTensor:
    name: str  # of the logical tensor
    shape: Shape  # of the logical tensor
    offset: Shape  # where `tensor` begins in it
    tensor: Tensor  # a contiguous view of live memory: writing to it changes the run

    @property
    def window(self) -> tuple[slice, ...]:
        """Its place in the logical tensor."""
        sizes = zip(self.offset, self.tensor.shape, strict=True)
        return tuple(slice(start, start + size) for start, size in sizes)

    def flat_range(self, start: int, values: Tensor) -> Iterator[ShardedTensor]:
        """Split `values`, this shard's flattened elements from `start` on, into rectangles.

        A flat range of a matrix is at most three: part of a row, whole rows, part of a row.
        """
        if len(self.shape) == 1:
            yield replace(self, offset=(self.offset[0] + start,), tensor=values)
            return
        width = math.prod(self.tensor.shape[1:])
        while len(values):
            row, column = divmod(start, width)
            if column or len(values) < width:
                box = values[: width - column].view(1, -1)
            else:
                box = values[: len(values) // width * width].view(-1, width)
            yield replace(self, offset=(self.offset[0] + row, self.offset[1] + column), tensor=box)
            start, values = start + box.numel(), values[box.numel() :]
