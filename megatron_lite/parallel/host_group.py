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

_HEADER = struct.Struct("<II")  # of a piece: its sender and its length
_SIGNATURE_BYTES = 32
_MAX_PIECE_BYTES = 2**22  # TCPStore takes at most 8 MiB in a request


@dataclass(eq=False)
class HostGroup:
    """A group of ranks that exchange values. Each operation has one key, to which senders append.

    The store's port is open to the network, so a value is unpickled only if it is signed with
    `secret`, which never passes through the store. The signature covers the whole value, its key
    and its sender, so that nothing read from the store can be cut up or used again.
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
        values = self.broadcast_object(self.gather_object(value))
        assert values is not None
        return values

    def distinct_objects_async(self, value: T) -> Callable[[], list[T]]:
        """An all-gather without duplicates, which stays small in a large job whose ranks agree.

        The value is sent now. The function that is returned waits for the others.
        """
        return self._start(value, senders=self.size, receivers=self.size, distinct=True)

    def _start(
        self, value: T, senders: int, receivers: int, distinct: bool = False
    ) -> Callable[[], list[T]]:
        """An operation from the first `senders` ranks to the first `receivers`."""
        if self.size == 1:
            return lambda: [value]
        self.issued += 1
        store, key = self.barrier.store, f"{self.name}/{self.ranks[0]}/{self.issued}"
        assert store is not None

        def count_key(pickled: bytes) -> str:
            return f"{key}/{self._sign(key, pickled).hex()}"

        if self.rank < senders:
            pickled = pickle.dumps(value)
            if not distinct or store.add(count_key(pickled), 1) == 1:
                self._append(store, key, pickled)
            store.add(f"{key}/sent", 1)

        def receive() -> list[T]:
            if not self.barrier.await_count(f"{key}/sent", senders, receivers, self.timeout):
                raise dist.DistStoreError(f"no answer to {key} within {self.timeout:g} s")
            pickles = self._verified(key, store.get(key))
            if len(pickles) < (1 if distinct else senders):
                raise _foreign_value()
            if store.add(f"{key}/read", 1) == receivers:
                counts = map(count_key, pickles if distinct else ())
                for finished in (key, f"{key}/sent", f"{key}/read", *counts):
                    store.delete_key(finished)
            self.completed += 1
            return [pickle.loads(pickled) for pickled in pickles]

        return receive

    def _append(self, store: Any, key: str, pickled: bytes) -> None:
        signed = self._sign(f"{key} from {self.rank}", pickled) + pickled
        for start in range(0, len(signed), _MAX_PIECE_BYTES):
            piece = signed[start : start + _MAX_PIECE_BYTES]
            store.append(key, _HEADER.pack(self.rank, len(piece)) + piece)

    def _verified(self, key: str, received: bytes) -> list[bytes]:
        """Each sender's pickle, in the order of their ranks."""
        pieces: defaultdict[int, list[bytes]] = defaultdict(list)
        end = 0
        while end + _HEADER.size <= len(received):
            sender, length = _HEADER.unpack_from(received, end)
            end += _HEADER.size + length
            pieces[sender].append(received[end - length : end])
        pickles = []
        for sender in sorted(pieces):
            signed = b"".join(pieces[sender])
            signature, pickled = signed[:_SIGNATURE_BYTES], signed[_SIGNATURE_BYTES:]
            if not hmac.compare_digest(signature, self._sign(f"{key} from {sender}", pickled)):
                raise _foreign_value()
            pickles.append(pickled)
        return pickles

    def _sign(self, label: str, pickled: bytes) -> bytes:
        return hmac.digest(self.secret, f"{label}\n".encode() + pickled, "sha256")


def _foreign_value() -> TrainingError:
    return TrainingError(
        "the job's store holds a value that no rank of this job sent; give each job its own "
        "MASTER_PORT."
    )
