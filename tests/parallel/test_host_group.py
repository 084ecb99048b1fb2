"""Collectives over the store, with a thread for each rank and a real TCPStore on loopback."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from megatron_lite.errors import TrainingError
from megatron_lite.parallel.barrier import StoreBarrier
from megatron_lite.parallel.host_group import HostGroup


@pytest.fixture
def store():
    listener = socket.create_server(("127.0.0.1", 0))
    address = listener.getsockname()
    return dist.TCPStore(
        *address, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def members(store, size, **options):
    return [
        HostGroup("g", tuple(range(size)), rank, StoreBarrier(store.clone(), rank, size), **options)
        for rank in range(size)
    ]


def test_values_arrive_in_rank_order_and_leave_no_key_behind(store):
    def exchange(group):
        own = {"rank": group.rank}
        return group.gather_object(own), group.broadcast_object(own), group.all_gather_object(own)

    before, values = store.num_keys(), [{"rank": rank} for rank in range(3)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(exchange, members(store, 3)[::-1]))[::-1]
    assert results == [(values, values[0], values), *[(None, values[0], values)] * 2]
    assert store.num_keys() == before


def test_equal_values_are_sent_once(store):
    before, groups = store.num_keys(), members(store, 5)
    pending = [group.distinct_objects_async(group.rank // 3) for group in groups]
    assert [receive() for receive in pending] == [[0, 1]] * 5
    assert store.num_keys() == before


def test_a_value_may_be_larger_than_a_request_to_the_store(store):
    root, other = members(store, 2)
    large = bytes(range(256)) * 40_000
    assert other.gather_object(large) is None
    assert root.gather_object(b"") == [b"", large]


def test_a_value_from_another_job_is_not_unpickled(store):
    root, _ = members(store, 2, secret=b"ours")
    _, stranger = members(store, 2, secret=b"theirs")
    stranger.gather_object(1)
    with pytest.raises(TrainingError, match="MASTER_PORT"):
        root.gather_object(0)


@pytest.mark.parametrize(
    "change",
    [lambda own, earlier: earlier, lambda own, earlier: own[:-1], lambda own, earlier: own[:3]],
    ids=["used again", "cut", "cut in the header"],
)
def test_a_signed_value_that_is_moved_or_cut_is_not_unpickled(store, change):
    root, other = members(store, 2, secret=b"ours")
    root.broadcast_object("first")
    earlier = store.get("g/0/1")
    assert other.broadcast_object(None) == "first"
    root.broadcast_object("second")
    store.set("g/0/2", change(store.get("g/0/2"), earlier))
    with pytest.raises(TrainingError, match="MASTER_PORT"):
        other.broadcast_object(None)


def test_a_wait_ends_at_the_timeout_or_when_the_job_fails(store):
    root, _ = members(store, 2, timeout=0.01)
    with pytest.raises(dist.DistError):
        root.gather_object(0)
    root.timeout, root.barrier.failure = 3600, TrainingError("rank 1 died")
    with pytest.raises(TrainingError, match="rank 1 died"):
        root.gather_object(0)
