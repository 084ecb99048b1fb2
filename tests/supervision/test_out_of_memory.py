"""The advice after a failed allocation fits the memory that ran out."""

from dataclasses import replace

import pytest
import torch

from megatron_lite.checkpoint.durable_io import write_file
from megatron_lite.data.prefetch import Prefetcher
from megatron_lite.errors import TrainingError
from megatron_lite.planner.summary import describe_plan
from megatron_lite.supervision.out_of_memory import explain_out_of_memory
from tests.support import tiny_config

CONFIG = tiny_config()


def on_the_cpu():
    return torch.empty(1 << 60, dtype=torch.uint8)


def on_a_gpu():
    raise torch.OutOfMemoryError("CUDA out of memory.")


def message(allocate, device):
    with pytest.raises((RuntimeError, MemoryError)) as caught:
        allocate()
    explained = explain_out_of_memory(caught.value, CONFIG, torch.device(device))
    assert isinstance(explained, TrainingError)
    return str(explained)


def test_a_job_on_the_cpu_gets_the_cpus_plan():
    text = message(on_the_cpu, "cpu")
    cluster = replace(CONFIG.cluster, distributed_backend="gloo")
    assert describe_plan(replace(CONFIG, cluster=cluster)) in text
    assert "gpu" not in text.lower()


def test_a_job_on_gpus_gets_their_plan_only_if_their_memory_ran_out():
    assert describe_plan(CONFIG) in message(on_a_gpu, "cuda")
    text = message(on_the_cpu, "cuda")
    assert "host's memory" in text and "--" not in text


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("allocate", [on_the_cpu, lambda: bytes(1 << 60)])
def test_memory_for_data_or_a_save_draws_no_advice_on_the_model(device, allocate, tmp_path):
    data = message(lambda: next(Prefetcher(allocate() for _ in "x")), device)
    save = message(lambda: write_file(tmp_path / "f", (allocate() for _ in "x")), device)
    assert "The data needed it" in data and "checkpoint needed it" in save
    assert "--" not in data + save
