"""Seeds derived from names and counters, so that there is no RNG state to save or reshard."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor


def derive_seed(*parts: object) -> int:
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


@dataclass(frozen=True)
class Dropout:
    """One microbatch's dropout. Each named site has its own seed, so recomputation repeats it."""

    key: tuple[int, ...] | None  # None outside training
    tp_rank: int = 0
    sequence_parallel: bool = False

    def hidden(self, x: Tensor, probability: float, site: str) -> Tensor:
        if self.key is None or not probability:
            return x
        # Ranks that hold the same tokens must drop the same elements, or they would drift apart.
        with self.seeded(x.device, site, differs_by_rank=self.sequence_parallel):
            return torch.native_dropout(x, probability, True)[0]

    @contextmanager
    def seeded(self, device: torch.device, site: str, differs_by_rank: bool) -> Iterator[None]:
        """Seed the default generator, which is the only one that fused kernels draw from."""
        cuda = device.type == "cuda"
        generator = torch.cuda.default_generators[device.index] if cuda else torch.default_generator
        state = generator.get_state()
        generator.manual_seed(derive_seed(self.key, site, self.tp_rank if differs_by_rank else 0))
        try:
            yield
        finally:
            generator.set_state(state)


NO_DROPOUT = Dropout(None)
