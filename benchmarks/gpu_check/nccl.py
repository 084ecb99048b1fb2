"""Jobs on several ranks over NCCL, each compared with one process, even where there is one GPU.

NCCL refuses two ranks on one GPU of one host, but it tells hosts apart by `NCCL_HOSTID`. With a
value for each, ranks can share a GPU and talk through loopback sockets. That checks the order and
the results of the collectives, and says nothing of their speed. With no GPU the jobs use gloo.
"""

from __future__ import annotations

import json
import math
import socket
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

import torch

from benchmarks.gpu_check.verdicts import (
    FAILED,
    PASSED,
    SKIPPED,
    TRAINING_NEEDS,
    Verdicts,
    missing_packages,
    run_processes,
)

JOB = """
    --num-layers 4 --hidden-size 128 --num-attention-heads 4 --seq-length 64
    --max-position-embeddings 64 --hidden-dropout 0 --attention-dropout 0 --init-method-std 0.1
    --micro-batch-size 1 --global-batch-size 8 --train-iters 4 --lr 1e-3 --log-interval 1
    --eval-interval 2 --eval-iters 1 --mock-data --tokenizer-type NullTokenizer --vocab-size 512
    --transformer-impl local
"""
TP = "--tensor-model-parallel-size 2 --sequence-parallel"
PP = "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1"
DP = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"
ZERO_2 = "--use-megatron-fsdp --data-parallel-sharding-strategy optim_grads"
SPARSE = "--num-experts 4 --moe-ffn-hidden-size 128 --moe-aux-loss-coeff 0.01"
LAYOUTS = {
    "TP 2, sequence parallel": (2, TP),
    "PP 2, interleaved": (2, PP),
    "DP 2, distributed optimizer, overlapped": (2, DP),
    "CP 2": (2, "--context-parallel-size 2"),
    "EP 2": (2, f"{SPARSE} --expert-model-parallel-size 2 {DP}"),
    "ZeRO-3": (2, "--use-megatron-fsdp"),
    "ZeRO-2, two optimizer instances": (4, f"{ZERO_2} --num-distributed-optimizer-instances 2"),
    "TP 2 x PP 2 x DP 2": (8, f"{TP} {PP} {DP}"),
}
TOLERANCE = 1e-4  # relative; the jobs run in fp32
# A deadlock in one layout must leave time for the others.
SECONDS_PER_JOB = 150

PROBE = """
import os, sys, torch, torch.distributed as dist
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl", sys.argv[1], rank=int(os.environ["RANK"]), world_size=2)
total = torch.ones(1, device="cuda")
dist.all_reduce(total)
assert total.item() == 2
dist.destroy_process_group()
"""


def run(deadline: float, layouts: Mapping[str, tuple[int, str]] = LAYOUTS) -> Verdicts:
    if skipped := missing_packages(TRAINING_NEEDS):
        return {"all layouts": skipped}
    gpus = torch.cuda.device_count()

    def launch(command: Sequence[str], ranks: int) -> str:
        limit = min(deadline, time.monotonic() + SECONDS_PER_JOB)
        environments = rank_environments(ranks, gpus, _free_port())
        return run_processes([sys.executable, *command], environments, limit, quiet=True)

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)

        @cache
        def train(name: str, ranks: int, flags: str) -> tuple[str, list[float]]:
            print(f"training: {name}", flush=True)
            metrics = folder / f"{name}.jsonl"
            files = ["--metrics-file", str(metrics), "--data-cache-path", str(folder / "cache")]
            verdict = launch(["pretrain_gpt.py", *JOB.split(), *flags.split(), *files], ranks)
            return verdict, _read_figures(metrics) if verdict == PASSED else []

        # This has none of our code in it, so its failure is not ours.
        if gpus == 1 and launch(["-c", PROBE, (folder / "store").as_uri()], 2) != PASSED:
            return {"all layouts": f"{SKIPPED}: NCCL does not let two ranks share this GPU"}
        verdicts: Verdicts = {}
        for name, (ranks, flags) in layouts.items():
            is_sparse = SPARSE in flags
            alone = "one process" + ", sparse" * is_sparse
            verdict, expected = train(alone, 1, SPARSE * is_sparse)
            if verdict != PASSED:
                verdicts[alone] = verdict
                continue
            verdict, actual = train(name, ranks, flags)
            check = f"{name}, over {'NCCL' if gpus else 'gloo'}"
            verdicts[check] = compare(actual, expected) if verdict == PASSED else verdict
        return verdicts


def rank_environments(ranks: int, gpus: int, port: int) -> list[dict[str, str]]:
    """Each rank's variables. Where ranks outnumber the GPUs, each poses as a host of its own."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environments = []
    for rank in range(ranks):
        environment = {
            "RANK": str(rank),
            "WORLD_SIZE": str(ranks),
            "LOCAL_RANK": str(rank % gpus if gpus else rank),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
            "GLOO_SOCKET_IFNAME": loopback,
            "NCCL_SOCKET_IFNAME": loopback,
            "OMP_NUM_THREADS": "1",
            "TORCHDYNAMO_DISABLE": "1",  # compiling would take longer than the job
            "NVIDIA_TF32_OVERRIDE": "0",  # NVIDIA's containers turn TF32 on
        }
        if 0 < gpus < ranks:
            environment |= {"NCCL_HOSTID": f"rank-{rank}", "NCCL_NET": "Socket"}
        environments.append(environment)
    return environments


def compare(actual: Sequence[float], expected: Sequence[float]) -> str:
    if len(actual) != len(expected):
        return f"{FAILED}: it logged {len(actual)} figures, and one process {len(expected)}"
    for ours, theirs in zip(actual, expected, strict=True):
        if not math.isclose(ours, theirs, rel_tol=TOLERANCE):
            return f"{FAILED}: it logged {ours:.6g} where one process logged {theirs:.6g}"
    return PASSED


def _read_figures(metrics: Path) -> list[float]:
    """Each step's loss and gradient norm, and each evaluation's loss."""
    records = [json.loads(line) for line in metrics.read_text().splitlines()]
    keys = {"train": ("loss", "grad_norm"), "eval": ("loss",)}
    return [record[key] for record in records for key in keys.get(record["event"], ())]


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])
