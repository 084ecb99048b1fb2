"""Collectives of small Python values, over the job's key-value store.

Logs, checkpoints and the data loader use these. So a GPU job needs no gloo group, whose mesh has a
socket for every pair of ranks, and none of these values passes through a GPU.
"""

import hmac
import pickle
import struct
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch.distributed as dist

from megatron_lite.errors import TrainingError
from megatron_lite.parallel.barrier import StoreBarrier

T = TypeVar("T")

_HEADER = struct.Struct("<II32s")  # of a piece: its sender, its length and its signature
_MAX_PIECE_BYTES = 2**22  # TCPStore takes at most 8 MiB in a request


@dataclass(eq=False)
class HostGroup:
    """A group of ranks that exchange values. Each operation has one key, to which senders append.

    The store's port is open to the network, so a value is unpickled only if it is signed with
    `secret`, which never passes through the store.
    """

    name: str
    ranks: tuple[int, ...] = (0,)  # global ranks, ascending
    rank: int = 0  # this process's index in `ranks`
    barrier: StoreBarrier = field(default_factory=StoreBarrier)
    timeout: float = 600  # in seconds
    secret: bytes = field(default=b"", repr=False)
    issued: int = 0  # operation counts, as in `Group`
    completed: int = 0

    @property
    def size(self) -> int:
        return len(self.ranks)

    def gather_object(self, value: T) -> list[T] | None:
        """Gather a value on the group's first rank. The others get None, without waiting."""
        receive = self._start(value, senders=self.size, receivers=1)
        return receive() if self.rank == 0 else None

    def broadcast_object(self, value: T) -> T:
        """Broadcast a value from the group's first rank."""
        return self._start(value, senders=1, receivers=self.size)()[0]

    def all_gather_object(self, value: T) -> list[T]:
        return self.all_gather_object_async(value)()

    def all_gather_object_async(self, value: T) -> Callable[[], list[T]]:
        """Send a value now. The function that is returned waits for every rank's."""
        return self._start(value, senders=self.size, receivers=self.size)

    def _start(self, value: T, senders: int, receivers: int) -> Callable[[], list[T]]:
        """An operation from the first `senders` ranks to the first `receivers`."""
        if self.size == 1:
            return lambda: [value]
        self.issued += 1
        store, key = self.barrier.store, f"{self.name}/{self.ranks[0]}/{self.issued}"
        assert store is not None
        if self.rank < senders:
            self._send(store, key, pickle.dumps(value))

        def receive() -> list[T]:
            if not self.barrier.await_count(f"{key}/sent", senders, receivers, self.timeout):
                raise dist.DistStoreError(f"no answer to {key} within {self.timeout:g} s")
            values = self._decode(store.get(key))
            if store.add(f"{key}/read", 1) == receivers:
                for finished in (key, f"{key}/sent", f"{key}/read"):
                    store.delete_key(finished)
            self.completed += 1
            return values

        return receive

    def _send(self, store: Any, key: str, pickled: bytes) -> None:
        for start in range(0, len(pickled), _MAX_PIECE_BYTES):
            piece = pickled[start : start + _MAX_PIECE_BYTES]
            store.append(key, _HEADER.pack(self.rank, len(piece), self._sign(piece)) + piece)
        store.add(f"{key}/sent", 1)

    def _decode(self, received: bytes) -> list[Any]:
        pieces: defaultdict[int, list[bytes]] = defaultdict(list)
        end = 0
        while end < len(received):
            sender, length, signature = _HEADER.unpack_from(received, end)
            end += _HEADER.size + length
            pieces[sender].append(piece := received[end - length : end])
            if not hmac.compare_digest(signature, self._sign(piece)):
                raise TrainingError(
                    "the job's store holds a value that no rank of this job sent; give each job "
                    "its own MASTER_PORT."
                )
        return [pickle.loads(b"".join(pieces[sender])) for sender in sorted(pieces)]

    def _sign(self, piece: bytes) -> bytes:
        return hmac.digest(self.secret, piece, "sha256")
