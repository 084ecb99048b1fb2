"""Ranks that make their own process group, as they do under srun."""

import os
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import megatron_lite
from megatron_lite import cli
from megatron_lite.config import ParallelConfig
from megatron_lite.parallel.launch import lost_gpu, overlap_warnings
from tests.integration.faults import free_port, meet_over_tcp
from tests.support import TINY_JOB, launch


def twice(port, argv):
    meet_over_tcp(port)
    for _ in range(2):
        megatron_lite.pretrain(argv[1:])


def test_one_process_can_join_two_runs_in_turn():
    job = launch(TINY_JOB, ranks=2, main=partial(twice, free_port()))
    assert len(job.losses) == 12
    assert job.losses[:6] == job.losses[6:]


def print_listeners(port, argv):
    meet_over_tcp(port)
    code = cli.main(argv)
    if os.environ["RANK"] == "0":
        rows = [row for table in Path("/proc/net").glob("tcp*") for row in table.open()]
        places = [fields[1] for fields in map(str.split, rows) if fields[3] == "0A"]
        print("listening:", [place for place in places if place.endswith(f":{port:04X}")])
    return code


@pytest.mark.skipif(sys.platform != "linux", reason="sockets are found in /proc")
def test_a_job_on_loopback_keeps_its_store_off_the_network():
    port = free_port()
    job = launch(TINY_JOB, ranks=2, main=partial(print_listeners, port))
    assert f"listening: ['0100007F:{port:04X}']" in job.output


def print_determinism(argv):
    code = cli.main(argv)
    print("deterministic:", torch.are_deterministic_algorithms_enabled())
    return code


@pytest.mark.parametrize("flag", ["", "--deterministic-mode"])
def test_deterministic_mode_reaches_torch(flag):
    assert f"deterministic: {bool(flag)}" in launch(TINY_JOB, flag, main=print_determinism).output


def test_one_cuda_queue_draws_a_warning_where_it_would_stall_zero():
    sharded = ParallelConfig(dp=2, use_distributed_optimizer=True, shards_grads=True)
    gpu, exported = torch.device("cuda"), {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    (warning,) = overlap_warnings(sharded, gpu, exported)
    assert "CUDA_DEVICE_MAX_CONNECTIONS=1" in warning and "ZeRO-2" in warning
    assert not overlap_warnings(sharded, gpu, {})
    assert not overlap_warnings(sharded, torch.device("cpu"), exported)
    assert not overlap_warnings(ParallelConfig(tp=2, dp=2), gpu, exported)


def test_a_dry_run_on_many_ranks_prints_one_plan():
    assert len(launch(TINY_JOB, "--dry-run", ranks=2).events("plan")) == 1


@pytest.mark.parametrize(
    ("environ", "has_cuda", "has_device_files", "is_lost"),
    [
        ({}, True, True, True),
        ({"SLURM_JOB_ID": "1", "SLURM_GPUS_ON_NODE": "8"}, True, False, True),
        ({"SLURM_JOB_ID": "1", "CUDA_VISIBLE_DEVICES": "0"}, True, True, True),
        ({"CUDA_VISIBLE_DEVICES": "0,1"}, True, False, False),  # a cluster's script on a laptop
        ({"CUDA_VISIBLE_DEVICES": ""}, True, True, False),
        ({"SLURM_JOB_ID": "1"}, True, True, False),  # a CPU job on a node with GPUs
        ({}, False, True, False),
    ],
)
def test_a_lost_gpu_is_told_from_a_choice_of_the_cpu(environ, has_cuda, has_device_files, is_lost):
    assert bool(lost_gpu(environ, has_cuda, has_device_files)) == is_lost


def test_a_job_whose_only_node_has_lost_its_gpus_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "8")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(megatron_lite.Error, match=r"CUDA finds no GPU .* --distributed-backend"):
        megatron_lite.pretrain(TINY_JOB)
