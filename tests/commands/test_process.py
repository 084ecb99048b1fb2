"""The environment, threads and allocator of a training process."""

import platform
import subprocess
import sys

import pytest

from megatron_lite.arguments.environment import Launch
from megatron_lite.commands import process
from megatron_lite.config import ParallelConfig
from tests.support import ROOT

PLAIN = ParallelConfig()


def test_the_flight_recorder_is_on_and_the_users_settings_stay():
    changes = process.environment_for(
        PLAIN, Launch(world_size=4, local_world_size=4), {"CUDA_DEVICE_MAX_CONNECTIONS": "8"}
    )
    assert changes["TORCH_FR_BUFFER_SIZE"] == "2000"
    assert changes["TORCH_NCCL_DUMP_ON_TIMEOUT"] == "1"
    assert "OMP_NUM_THREADS" in changes
    assert "CUDA_DEVICE_MAX_CONNECTIONS" not in changes
    alone = process.environment_for(PLAIN, Launch(), {})
    assert alone["CUDA_DEVICE_MAX_CONNECTIONS"] == "1"
    assert "OMP_NUM_THREADS" not in alone


def test_zero_2_and_3_keep_cudas_queues_for_their_prefetch():
    sharded = ParallelConfig(dp=2, use_distributed_optimizer=True, shards_grads=True)
    assert "CUDA_DEVICE_MAX_CONNECTIONS" not in process.environment_for(sharded, Launch(), {})


def test_torchruns_error_handling_does_not_lose_the_flight_record():
    environ = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    assert "TORCH_NCCL_ASYNC_ERROR_HANDLING" not in process.environment_for(
        PLAIN, Launch(), environ
    )
    changes = process.environment_for(PLAIN, Launch(), environ | {"TORCHELASTIC_RUN_ID": "none"})
    assert changes["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "3"


@pytest.mark.parametrize(
    ("environ", "allowed", "threads"),
    [
        ({}, 64, 16),
        ({"SLURM_CPUS_ON_NODE": "32"}, 64, 8),
        ({"SLURM_CPUS_ON_NODE": "32"}, 8, 8),
        ({"SLURM_CPUS_PER_TASK": "6"}, 64, 6),
        ({"SLURM_CPUS_PER_TASK": "128"}, 64, 16),
        ({}, 2, 1),
    ],
)
def test_four_ranks_share_a_hosts_cores(environ, allowed, threads):
    launch = Launch(world_size=4, local_world_size=4)
    assert process.threads_per_rank(launch, environ, allowed, machine=64) == threads


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
def test_freed_memory_is_used_again_without_page_faults():
    script = """
import resource
from megatron_lite.commands.process import tune_allocator

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(4):
        b"x" * (64 << 20)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

plain = faults()
tune_allocator()
faults()
print(plain, faults())
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT)
    plain, tuned = map(int, output.split())
    assert tuned < plain / 20
