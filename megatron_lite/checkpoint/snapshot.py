"""The copy of a rank's shards in host memory, from which --async-save writes."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from megatron_lite.errors import CheckpointError
from megatron_lite.parallel.sharded_tensor import ShardedTensor

_PORTABLE = 1  # cudaHostRegisterPortable


class Snapshot:
    """A host buffer that every save reuses, as page faults in a new one cost more than the copy."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._copies: list[Tensor] = []
        self._pinned: Tensor | None = None

    def take(self, shards: Sequence[ShardedTensor]) -> list[ShardedTensor]:
        if list(map(_form, self._copies)) != [_form(shard.tensor) for shard in shards]:
            self.close()  # a user's optimizer may add to its state at any step
        if shards and not self._copies:
            sizes = [-(-shard.tensor.nbytes // 8) * 8 for shard in shards]
            self._copies = [
                part[: shard.tensor.nbytes].view(shard.tensor.dtype).view(shard.tensor.shape)
                for shard, part in zip(shards, self._allocate(sum(sizes)).split(sizes), strict=True)
            ]
        copies = [
            replace(shard, tensor=copy.copy_(shard.tensor.detach(), non_blocking=True))
            for shard, copy in zip(shards, self._copies, strict=True)
        ]
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        return copies

    def close(self) -> None:
        if self._pinned is not None:
            torch.cuda.cudart().cudaHostUnregister(self._pinned.data_ptr())
        self._copies, self._pinned = [], None

    def _allocate(self, size: int) -> Tensor:
        memory = torch.empty(size, dtype=torch.uint8)
        if self._device.type == "cuda" and size:
            # Pinned in place: `pin_memory=True` would round the size up to a power of two.
            if code := int(
                torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), size, _PORTABLE)
            ):
                raise CheckpointError(
                    f"cannot pin {size / 2**30:.2f} GiB of host memory for --async-save (CUDA "
                    f"error {code}); give the job more memory, or leave the flag out."
                )
            self._pinned = memory
        return memory


def _form(tensor: Tensor) -> tuple[torch.Size, torch.dtype]:
    return tensor.shape, tensor.dtype
