import time
from dataclasses import replace

import pytest
import torch

from benchmarks import contenders, gpu_check
from benchmarks.gpu_check import GPT2, LLAMA, Suite, measure, row, run_tests, trials
from benchmarks.harness import Result
from megatron_lite.arguments.parse import parse
from megatron_lite.planner.memory import peak_memory
from megatron_lite.spec.model import count_parameters

H100 = "NVIDIA H100 80GB HBM3"


@pytest.mark.parametrize(("shape", "millions"), [(GPT2, 124), (LLAMA, 1703)])
def test_the_models_have_the_size_of_their_names_and_fit_an_h100(shape, millions):
    config = parse([*shape.flags.split(), "--bf16"], world_size=1).config
    config = config.with_vocabulary(shape.vocabulary)
    assert round(count_parameters(config.model) / 1e6) == millions
    assert peak_memory(config) < 60 * 2**30


def test_the_peers_are_the_first_to_be_left_out_when_time_runs_short():
    assert [trial.is_ours for trial in trials([GPT2, LLAMA])] == [True] * 5 + [False] * 4


def test_targets_are_judged_on_an_h100_alone():
    gpt2, llama = trials([GPT2, LLAMA])[:2]
    assert row(gpt2, Result([480e3], 2**34), H100)[2:] == (
        *("480,000", "38.7%", "16.0"),
        "meets the target of 470,000 tokens/s",
    )
    assert row(llama, Result([30e3]), H100)[-1] == "misses the target of 45% MFU"
    assert row(gpt2, Result([1e5]), "NVIDIA A100-SXM4-80GB")[-1] == ""
    assert row(gpt2, Result([1e5]), "Some other GPU")[3] == ""


def test_what_cannot_be_done_is_skipped_by_name(monkeypatch):
    trial = trials([contenders.TINY])[0]
    absent = replace(trial, needs=["numpy", "no_such_package"])
    assert measure(absent, time.monotonic() + 60) == "skipped: no_such_package not installed"
    assert measure(trial, time.monotonic()) == "skipped: out of time"
    monkeypatch.setattr(gpu_check, "TESTS_NEED", absent.needs)
    assert run_tests(gpu_check.SUITES[0]) == "skipped: no_such_package not installed"


def test_tests_that_run_out_of_time_are_not_called_passed():
    assert run_tests(Suite("", ["nvidia/test_choice.py"], 0.01)).startswith("unfinished")


@pytest.mark.slow
def test_a_trial_gives_a_rate_or_fails_alone():
    trial = trials([contenders.TINY])[0]
    assert measure(trial, time.monotonic() + 120).rate > 0
    broken = replace(trial, contender=contenders.ours("broken", "--no-such-flag", 1))
    assert measure(broken, time.monotonic() + 120) == "failed"


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_with_no_gpu_nothing_is_claimed(capsys):
    assert gpu_check.main([]) == 2
    assert "nothing was checked" in capsys.readouterr().err
