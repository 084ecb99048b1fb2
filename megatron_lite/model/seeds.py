"""Seeds derived from names and counters, so that there is no RNG state to save or reshard."""

from __future__ import annotations

import hashlib
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_lite.kernels.fused import Residual, seeded, with_bias
from megatron_lite.kernels.interface import LinearOutput


def derive_seed(*parts: object) -> int:
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


@dataclass(frozen=True)
class Dropout:
    """One microbatch's dropout. Each named site has its own seed, so recomputation repeats it."""

    key: tuple[int, ...] | None  # None outside training
    tp_rank: int = 0
    sequence_parallel: bool = False

    def add(
        self, stream: Tensor | None, update: LinearOutput, probability: float, site: str
    ) -> Residual:
        """`stream + dropout(update)`, left for the next norm to compute."""
        if self.key is None or not probability:
            return Residual(with_bias(update)) if stream is None else Residual(stream, update)
        # Ranks that hold the same tokens must drop the same elements, or they would drift apart.
        seed = derive_seed(self.key, site, self.tp_rank if self.sequence_parallel else 0)
        return Residual(stream, update, probability, seed)

    def in_attention(self, device: torch.device, site: str) -> AbstractContextManager[None]:
        """Seed torch's generator for an attention kernel. Each TP rank has heads of its own."""
        return seeded(device, derive_seed(self.key, site, self.tp_rank))


NO_DROPOUT = Dropout(None)
