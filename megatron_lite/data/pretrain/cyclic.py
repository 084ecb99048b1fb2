"""Megatron's `cyclic` loader: a new permutation of the dataset in each epoch."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from megatron_lite.data.batch import Ids


@dataclass(frozen=True)
class CyclicOrder:
    """The settings that fix the order. Checkpoints store them, so any layout can resume it."""

    length: int
    micro_batch_size: int
    data_parallel_size: int
    data_sharding: bool

    @property
    def epoch_length(self) -> int:
        return self.length - self.length % (self.micro_batch_size * self.data_parallel_size)


class CyclicSampler:
    """Megatron's MegatronPretrainingRandomSampler, with random access."""

    def __init__(self, order: CyclicOrder) -> None:
        self.order = order
        self._permutation = lru_cache(maxsize=1)(self._permute)

    def sample_at(self, position: int) -> int:
        """The sample at a position of the run. Positions count microbatches rank by rank."""
        size, ranks = self.order.micro_batch_size, self.order.data_parallel_size
        epoch, offset = divmod(position, self.order.epoch_length)
        microbatch, rank = divmod(offset // size, ranks)
        number = microbatch * size + offset % size  # among that rank's samples
        permutation = self._permutation(epoch)
        if self.order.data_sharding:
            return rank * len(permutation) + int(permutation[number])
        return int(permutation[number * ranks + rank])

    def _permute(self, epoch: int) -> Ids:
        import torch

        order = self.order
        if order.data_sharding:
            count = order.epoch_length // order.data_parallel_size
        else:
            count = order.length - order.length % order.micro_batch_size
        generator = torch.Generator().manual_seed(epoch)
        return np.asarray(torch.randperm(count, generator=generator, device="cpu").numpy())
