"""Stores a run's reference scores: in each checkpoint, and in a journal while they are computed."""

import hashlib
import json
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

import torch

from megatron_lite.checkpoint.durable_io import (
    replace_file,
)
from megatron_lite.config import Config, ModelSource
from megatron_lite.formats.manifest import REFERENCE_SCORES, Manifest, ReferenceModel, read_verified
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.parallel.sharded_tensor import ShardedTensor

_DIGEST_BYTES = 32
_PIECE = 2**24  # elements; bounds the temporaries of a fingerprint


@dataclass(frozen=True)
class StoredReference:
    """The manifest's entry, and the contents of the file that it describes."""

    entry: ReferenceModel
    content: bytes
    seed: int  # the run's, which drew those of its starting weights that were not loaded

    @classmethod
    def of(cls, weights: ModelSource | None, fingerprint: str, content: bytes, seed: int) -> Self:
        where, commit = (weights.location, weights.commit) if weights else (None, None)
        if where and Path(where).exists():  # otherwise it is a name on the Hub
            where = str(Path(where).absolute())
        entry = ReferenceModel(where, fingerprint, hashlib.sha256(content).hexdigest(), commit)
        return cls(entry, content, seed)

    @classmethod
    def read(cls, folder: Path, manifest: Manifest) -> Self | None:
        if (entry := manifest.reference) is None:
            return None
        content = read_verified(folder, REFERENCE_SCORES, entry.scores_sha256)
        return cls(entry, content, int(manifest.settings.purpose["seed"]))

    @property
    def weights(self) -> ModelSource | None:
        return ModelSource(self.entry.weights, self.entry.commit) if self.entry.weights else None


def weights_fingerprint(
    shards: Sequence[ShardedTensor], dtype: torch.dtype, parallel: ParallelContext
) -> str:
    """A checksum of all weights in bf16. Its sums are exact, and so the same in every layout."""
    total = 0
    for shard in shards:
        for piece in shard.tensor.flatten().split(_PIECE):
            bits = piece.to(dtype).to(torch.bfloat16).view(torch.int16).long()
            total += zlib.crc32(shard.name.encode()) * int((bits * bits).sum())
    return f"{sum(parallel.host.all_gather_object(total)) % 2**64:016x}"


class ScoreJournal:
    """A hidden file in --save with the scores so far, for a job that ends before its first save.

    Its name covers all that a score depends on, so another model never reads it.
    """

    def __init__(self, config: Config, fingerprint: str) -> None:
        model, kernels = replace(config.model, padded_vocab_size=0), config.kernels
        settings = [model, config.lora, config.router, kernels.dtype, kernels.fp8]
        facts = json.dumps([fingerprint, *settings], default=asdict)
        name = f".reference_scores.{hashlib.sha256(facts.encode()).hexdigest()[:16]}"
        owns_folder = config.checkpoint.save and not config.training.skip_train
        self._path = Path(config.checkpoint.save or "", name) if owns_folder else None

    def read(self) -> bytes | None:
        """None if it is missing or damaged, in which case the pairs are scored again."""
        try:
            stored = self._path.read_bytes() if self._path else b""
        except OSError:
            return None
        digest, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        return content if hashlib.sha256(content).digest() == digest else None

    def write(self, content: bytes) -> None:
        if self._path:
            replace_file(self._path, [hashlib.sha256(content).digest(), content])
