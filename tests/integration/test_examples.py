"""The example scripts, as they stand: their plans, and their decisions to requeue."""

import json
import os
import subprocess

import pytest

from tests.integration.launchers import SCRIPT_ENVIRON
from tests.support import ROOT

LLAMA_8B = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_act": "silu",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "max_position_embeddings": 8192,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "tie_word_embeddings": False,
    "vocab_size": 128256,
}


def plan_of(script, gpus, folder):
    environ = SCRIPT_ENVIRON | {"OUT": str(folder / "out"), "MODEL": str(folder), "GPUS": "1"}
    command = ["bash", f"examples/{script}", "--dry-run", "--world-size", str(gpus)]
    done = subprocess.run(command, cwd=ROOT, env=environ, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "out" / "metrics.jsonl").read_text())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "gpus", "billions"),
    [
        ("gpt2_124m.sh", 1, 0.124),
        ("llama3_8b.sh", 8, 8.03),
        ("llama3_70b.sbatch", 128, 70.55),
        ("sft.sbatch", 16, 8.03),
        ("sft.sh", None, 8.03),
    ],
)
def test_an_example_passes_a_dry_run_and_fits_its_gpus(tmp_path, script, gpus, billions):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    (tmp_path / "model.safetensors").touch()
    plan = plan_of(script, gpus or 1, tmp_path)
    assert plan["parameters"] == pytest.approx(billions * 1e9, rel=0.005)
    assert not gpus or max(plan["memory_bytes_per_stage"]) < 75e9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "gpus", "total", "active"),
    [
        ("mixtral_8x7b.sbatch", 32, 46_702_792_704, 12.9e9),
        ("qwen3_30b_a3b.sbatch", 16, 30_532_122_624, 3.3e9),
    ],
)
def test_a_sparse_example_has_its_published_size_and_fits(tmp_path, script, gpus, total, active):
    plan = plan_of(script, gpus, tmp_path)
    assert plan["parameters"] == total
    assert plan["active_parameters"] == pytest.approx(active, abs=0.1e9)  # published to one decimal
    assert max(plan["memory_bytes_per_stage"]) < 0.9 * 80e9


@pytest.mark.parametrize("script", sorted(path.name for path in ROOT.glob("examples/*.sbatch")))
@pytest.mark.parametrize(
    ("flags", "programs"),
    [
        ("--dry-run --world-size 16", ["python"]),
        ("--world-size 16 --show-batch 3", ["python"]),
        ("--show-batch=3", ["python"]),
        ("--save no--dry-run", ["srun", "scontrol"]),
    ],
)
def test_inside_an_allocation_only_a_real_run_goes_to_slurm(tmp_path, script, flags, programs):
    for name in ("python", "srun", "scontrol"):
        (tmp_path / name).write_text(f'#!/bin/sh\necho {name} >>"$OUT/calls"\n')
        (tmp_path / name).chmod(0o755)
    environ = SCRIPT_ENVIRON | {
        "PATH": f"{tmp_path}{os.pathsep}{SCRIPT_ENVIRON['PATH']}",
        "OUT": str(tmp_path),
    }
    environ |= {f"SLURM_{name}": "1" for name in ("JOB_ID", "JOB_NUM_NODES", "GPUS_PER_NODE")}
    if "srun" in programs:  # salloc does not set it auto_resume
        environ["SLURM_CPUS_PER_TASK"] = "1"
    subprocess.run(
        ["bash", f"examples/{script}", *flags.split()], cwd=ROOT, env=environ, check=True
    )
    assert (tmp_path / "calls").read_text().split() == programs


def attempt(folder, training):
    """One start of a job whose training command is a line of bash. Returns what was decided."""
    script = f"""
        set -euo pipefail
        scontrol() {{ echo "scontrol $*"; }}
        train() {{ {training}; }}
        source examples/requeue.sh
        run_and_requeue train
    """
    environ = SCRIPT_ENVIRON | {"OUT": str(folder), "SLURM_JOB_ID": "7", "MAX_RETRIES": "2"}
    done = subprocess.run(["bash", "-c", script], cwd=ROOT, env=environ, capture_output=True)
    if b"scontrol requeue 7" in done.stdout:
        return "requeue"
    return "give up" if done.returncode else "end"


def test_only_failures_in_a_row_use_up_the_retries(tmp_path):
    history = [
        ('echo failed >"$2"; exit 1', "requeue"),
        ('echo running >"$2"; exit 137', "requeue"),
        ('echo stopped >"$2"', "requeue"),
        ("exit 2", "requeue"),  # and the status of the attempt before is not taken for its own
        ("exit 2", "requeue"),
        ("exit 2", "give up"),
    ]
    assert [(line, attempt(tmp_path, line)) for line, _ in history] == history


def test_a_finished_job_ends_whatever_its_launcher_returns(tmp_path):
    assert attempt(tmp_path, 'echo finished >"$2"; exit 1') == "end"


def test_a_cancelled_job_waits_for_its_save_and_is_not_requeued(tmp_path):
    training = 'exec >/dev/null 2>&1; kill -TERM $$; sleep 0.3; echo stopped >"$2"'
    assert attempt(tmp_path, training) == "end"
    assert (tmp_path / "slurm-7.status").read_text() == "stopped\n"
