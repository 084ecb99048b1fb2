"""Groups for functions that `run_on_ranks` runs."""

import torch.distributed as dist

from megatron_lite.parallel.barrier import StoreBarrier
from megatron_lite.parallel.host_group import HostGroup


def everyone(**options):
    rank, size = dist.get_rank(), dist.get_world_size()
    barrier = StoreBarrier(dist.group.WORLD.get_group_store(), rank, size)
    return HostGroup("host", tuple(range(size)), rank, barrier, **options)
