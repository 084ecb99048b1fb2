"""The host copy of --async-save. CUDA's runtime is a stand-in that records what is pinned."""

from types import SimpleNamespace

import pytest
import torch

from megatron_lite.checkpoint.snapshot import Snapshot
from megatron_lite.errors import CheckpointError
from megatron_lite.parallel.sharded_tensor import ShardedTensor

SHARDS = [
    ShardedTensor("a", (1025,), (0,), torch.arange(1025.0)),
    ShardedTensor("b", (3,), (0,), torch.ones(3, dtype=torch.bfloat16)),
]


def fake_cuda(monkeypatch, code):
    pinned = {}

    def register(address, size, flags):
        pinned[address] = size
        return code

    runtime = SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=pinned.pop)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(synchronize=list))
    return pinned


def test_only_the_shards_own_size_is_pinned_once_and_then_released(monkeypatch):
    pinned, snapshot = fake_cuda(monkeypatch, 0), Snapshot(torch.device("cuda"))
    snapshot.take(SHARDS)
    copies = snapshot.take(SHARDS)
    assert pinned == {copies[0].tensor.data_ptr(): 4104 + 8}  # each shard is aligned to 8 bytes
    assert all(torch.equal(a.tensor, b.tensor) for a, b in zip(copies, SHARDS, strict=True))
    snapshot.close()
    assert not pinned


def test_a_failure_to_pin_names_the_flag(monkeypatch):
    fake_cuda(monkeypatch, 2)
    with pytest.raises(CheckpointError, match=r"--async-save \(CUDA error 2\)"):
        Snapshot(torch.device("cuda")).take(SHARDS)
