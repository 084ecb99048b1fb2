"""The start-up trials pass the real kernels, and catch a fault in any result of any of them."""

import inspect
from dataclasses import replace

import pytest
import torch

from megatron_lite.config import KernelConfig
from megatron_lite.kernels import choose
from megatron_lite.kernels.adam import TorchAdam
from tests.kernels.triton.support import runs_kernels
from tests.support import CLAMPED, GPT, LLAMA, SANDWICH, tiny_config

pytest.importorskip("triton")

from megatron_lite.kernels.triton import launcher
from megatron_lite.kernels.triton.trials import TRIALS, find_problem

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
EVERYTHING = replace(GPT, hidden_dropout=0.1, position_embedding_type="rope", rotary_percent=0.5)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def config(model, dtype="float16", **layout):
    return replace(tiny_config(model, **layout), kernels=KernelConfig(dtype))


@pytest.mark.parametrize(
    "job",
    [
        config(EVERYTHING, tp=2),
        config(LLAMA, "float32"),
        config(replace(GPT, **SANDWICH | CLAMPED), "bfloat16", tp=2),
        config(replace(GPT, num_attention_heads=8, num_query_groups=8), tp=8),
        config(replace(GPT, hidden_dropout=0.9, apply_layernorm_1p=True), "bfloat16"),
    ],
)
@runs_kernels
def test_the_kernels_pass(job):
    assert {name: find_problem(name, job, DEVICE) for name in TRIALS} == dict.fromkeys(TRIALS)


@pytest.mark.slow
@pytest.mark.parametrize("trial", TRIALS)
@runs_kernels
def test_a_fault_in_any_buffer_that_a_kernel_writes_is_found(monkeypatch, trial):
    real, written, spoiled = launcher.launch, set(), None

    def launch(kernel, grid, num_warps, **arguments):
        real(kernel, grid, num_warps, **arguments)
        for name, access in inspect.get_annotations(kernel.fn).items():
            if access in ("Written", "Updated") and arguments[name] is not None:
                written.add((kernel, name))
                if (kernel, name) == spoiled:
                    arguments[name].data.mul_(0.9).add_(0.1)

    monkeypatch.setattr(launcher, "launch", launch)
    job = config(EVERYTHING, tp=2 if trial == "add-norm" else 1)
    assert find_problem(trial, job, DEVICE) is None and written
    for spoiled in list(written):
        assert find_problem(trial, job, DEVICE), spoiled


def test_a_kernel_that_cannot_be_built_is_reported_in_one_line(monkeypatch):
    def launch(*arguments, **named):
        raise RuntimeError("Failed to find\nC compiler.")

    monkeypatch.setattr(launcher, "launch", launch)
    problems = {find_problem(name, config(GPT), DEVICE) for name in TRIALS}
    assert problems == {"its trial raised RuntimeError: Failed to find C compiler"}


def test_rows_that_would_not_fit_in_registers_are_left_to_torch():
    job = config(replace(GPT, hidden_size=32768))
    assert "--hidden-size is over its limit" in find_problem("add-norm", job, DEVICE)


def test_a_kernel_that_fails_on_any_rank_is_used_on_none(monkeypatch):
    monkeypatch.setattr(choose, "runs_triton", lambda device: True)
    monkeypatch.setattr("megatron_lite.kernels.triton.trials.find_problem", lambda *_: None)
    others = [{"Adam": "its trial raised X"}, {"qkv": "its trial raised Y", "Adam": "Z"}]
    kernels = choose.choose_kernels(
        config(GPT), torch.device("cpu"), None, lambda own: [own, *others]
    )
    assert kernels.adam is TorchAdam
    assert kernels.description == (
        "local, Triton; Triton is not used for qkv, because on rank 2 its trial raised Y; "
        "Triton is not used for Adam, because on rank 1 its trial raised X"
    )
    assert tuple(TRIALS) == choose.TRITON_KERNELS
