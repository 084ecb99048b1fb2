"""One job started as users start it, with all that `launch` and the other tests leave out.

Under torchrun the ranks make their own process group. On GPUs the job also uses CUDA events, NVML
and, where they can run, Transformer Engine and delayed FP8 scaling.
"""

import json
import re
import sys
from importlib.util import find_spec

import pytest
import torch

from megatron_lite.kernels.libraries import Unavailable
from megatron_lite.kernels.transformer_engine import load_transformer_engine
from tests.integration.gpu_jobs import JOB, MODELS, TE
from tests.integration.launchers import run, torchrun
from tests.support import launch

GPUS = torch.cuda.device_count()
RANKS = 1 if GPUS == 1 else 2
pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="processes are found in /proc"),
    *([] if GPUS else [pytest.mark.slow]),
]


def best_kernels():
    """Their flags, and their name in the start-up line."""
    if not GPUS:
        return "", "local"
    if isinstance(te := load_transformer_engine(torch.device("cuda")), Unavailable):
        return "--bf16", "local"
    if not te.is_fp8_available():
        return f"--bf16 {TE}", "transformer_engine"
    return f"--bf16 {TE} --fp8-format hybrid", "transformer_engine, FP8 (hybrid, delayed scaling)"


def test_a_job_under_torchrun_follows_fp32_and_times_its_ranks(tmp_path):
    job = f"{JOB} {MODELS['packed llama']} --log-interval 4"
    precision, kernels = best_kernels()
    flags = f"""{job} {precision} --distributed-backend nccl --log-straggler --timing-log-level 2
        {"--tensor-model-parallel-size 2 --sequence-parallel" * (RANKS == 2)}"""
    metrics = tmp_path / "metrics.jsonl"
    command = torchrun("pretrain_gpt.py", ranks=RANKS)
    code, output = run(command, tmp_path, flags, "--metrics-file", metrics)
    assert code == 0 and f"kernels: {kernels}" in output, output
    assert ("running on CPU" in output) == (not GPUS)

    records = [json.loads(line) for line in metrics.read_text().splitlines()]
    losses = [record["loss"] for record in records if record["event"] == "train"]
    assert losses == pytest.approx(launch(job).losses, rel=2e-2 if GPUS else 1e-4)

    ranks = [record for record in records if record["event"] == "straggler"][-1]["ranks"]
    assert [rank["compute_s"] > 0 for rank in ranks] == [True] * RANKS
    assert float(re.findall(r"forward-compute \.+: \(([\d.]+)", output)[-1]) > 0
    celsius = float(re.findall(r"MxTmp/Rnk: ([\d.]+)", output)[-1])
    assert (celsius > 0) == bool(GPUS and find_spec("pynvml"))
