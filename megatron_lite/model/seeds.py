"""Seeds derived from names and counters, so that there is no RNG state to save or reshard."""

from __future__ import annotations

import hashlib
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_lite.kernels.fused import Residual, seeded, with_bias
from megatron_lite.kernels.interface import LinearOutput

_LOW_BITS = 2**32 - 1


def derive_seed(*parts: object) -> int:
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def hashed_uniform(seed: int, ids_T: Tensor, positions_T: Tensor, width: int) -> Tensor:
    """[T, width] numbers in (-1, 1), each a hash of the seed, an id, a position and a column."""
    keys_T = _mix(_mix(_mix(ids_T) ^ seed) + positions_T) ^ (seed >> 32)
    bits_TW = _mix(keys_T[:, None] ^ _mix(torch.arange(width, device=ids_T.device)))
    return ((bits_TW >> 9).float() + 0.5) / 2**22 - 1


def _mix(x: Tensor) -> Tensor:
    """A 32-bit integer hash (xorshift and multiply), in int64 so that nothing overflows."""
    x = x & _LOW_BITS
    for _ in range(2):
        x = ((x >> 16) ^ x) * 0x45D9F3B & _LOW_BITS
    return (x >> 16) ^ x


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
        # Ranks that hold the same tokens must drop the same elements, or they would drift apart.
        if not probability or (seed := self.seed(site, is_sharded=False)) is None:
            return Residual(with_bias(update)) if stream is None else Residual(stream, update)
        return Residual(stream, update, probability, seed)

    def seed(self, site: str, is_sharded: bool) -> int | None:
        """None outside training. `is_sharded`: the TP ranks hold different features."""
        rank = self.tp_rank if is_sharded or self.sequence_parallel else 0
        return None if self.key is None else derive_seed(self.key, site, rank)

    def in_attention(self, device: torch.device, site: str) -> AbstractContextManager[None]:
        """Seed torch's generator for an attention kernel. Each TP rank has heads of its own."""
        return seeded(device, derive_seed(self.key, site, self.tp_rank))


NO_DROPOUT = Dropout(None)
