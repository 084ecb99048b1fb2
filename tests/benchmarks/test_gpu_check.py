"""`make gpu-check`, as far as it can go without a GPU."""

import json
import re
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from benchmarks import contenders
from benchmarks.contenders import GPT2, LLAMA, QWEN_MOE, TINY, TINY_MOE
from benchmarks.gpu_check import __main__ as command
from benchmarks.gpu_check import chats, nccl, speed, suites
from benchmarks.gpu_check.verdicts import OUT_OF_TIME, PASSED, exit_code, run_processes
from benchmarks.harness import Result
from megatron_lite.arguments.parse import parse
from megatron_lite.planner.memory import peak_memory
from megatron_lite.spec.model import count_parameters
from tests.support import ROOT

H100 = "NVIDIA H100 80GB HBM3"


def later():
    return time.monotonic() + command.SECONDS_PER_PART


@pytest.mark.parametrize(("shape", "millions"), [(GPT2, 124), (LLAMA, 1703), (QWEN_MOE, 2618)])
def test_the_models_have_the_size_of_their_names_and_fit_an_h100(shape, millions):
    config = parse([*shape.flags.split(), "--bf16"], world_size=1).config
    config = config.with_vocabulary(shape.vocabulary)
    assert round(count_parameters(config.model) / 1e6) == millions
    assert peak_memory(config) < 60 * 2**30


@pytest.fixture
def deadlines(monkeypatch):
    """Replace each part by one that passes at once. Gives the seconds that each was allowed."""
    allowed = {}

    def part(name):
        def run(deadline):
            allowed[name] = deadline - time.monotonic()
            return {"check": PASSED, "a transformers row": "failed"}

        return run

    names = command.parts_for([TINY])
    monkeypatch.setattr(command, "parts_for", lambda shapes: {name: part(name) for name in names})
    return allowed


def test_speed_comes_first_and_each_part_has_its_own_limit_under_eight_minutes(deadlines):
    assert command.main(["--tiny"]) == 0
    assert [*deadlines] == [
        *("speed", "profile", "peers"),
        *("nccl", "kernels", "jobs", "layouts", "muon", "resumes", "generation"),
    ]
    assert all(7 * 60 < seconds < 8 * 60 - 10 for seconds in deadlines.values())


@pytest.mark.parametrize(
    ("words", "parts"),
    [("layouts speed", ["layouts", "speed"]), ("--no-tests", ["speed", "profile", "peers"])],
)
def test_parts_can_be_chosen(deadlines, words, parts):
    command.main(["--tiny", *words.split()])
    assert [*deadlines] == parts


@pytest.mark.parametrize("words", ["sped", "--no-tests layouts"])
def test_a_part_that_would_not_run_is_refused(words, capsys):
    with pytest.raises(SystemExit):
        command.main(words.split())
    assert f"no part '{words.split()[-1]}'" in capsys.readouterr().err


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_with_no_gpu_nothing_is_claimed(capsys):
    assert command.main([]) == 2
    assert "nothing was checked" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("verdicts", "code"),
    [
        (["passed", "skipped: x not installed"], 0),
        (["skipped: x not installed"], 1),
        (["passed", "failed: why"], 1),
        (["passed", OUT_OF_TIME], 1),
    ],
)
def test_the_exit_code_is_zero_only_if_something_passed_and_nothing_went_wrong(verdicts, code):
    assert exit_code(verdicts) == code


def test_peers_alone_pass_without_transformer_engine(monkeypatch):
    def measure(trial, deadline):
        return "skipped: not installed" if "transformer_engine" in trial.needs else Result([1.0])

    monkeypatch.setattr(speed, "measure", measure)
    assert command.main(["--tiny", "peers"]) == 0


def test_targets_are_judged_on_an_h100_alone():
    gpt2, llama, sparse, _, packed, dropout, muon = speed.local_trials([GPT2, LLAMA, QWEN_MOE])
    assert sparse.shape.experts and packed.shape == LLAMA
    assert speed.row(sparse, Result([1e5]), H100)[-1] == ""
    assert speed.row(gpt2, Result([530e3], 2**34), H100)[2:] == (
        *("530,000", "42.8%", "16.0"),
        "meets the target of 520,000 tokens/s",
    )
    assert speed.row(llama, Result([30e3]), H100)[-1] == "misses the target of 52% MFU"
    assert speed.row(dropout, Result([530e3]), H100)[-1] == ""
    assert "Muon" in muon.name and speed.row(muon, Result([30e3]), H100)[-1] == ""
    assert speed.row(packed, Result([30e3]), H100)[3:] == ("", "0.0", "")
    assert speed.row(gpt2, Result([1e5]), "NVIDIA A100-SXM4-80GB")[-1] == ""
    assert speed.row(gpt2, Result([1e5]), "Some other GPU")[3] == ""


def test_what_cannot_be_done_is_reported_by_name():
    trial, skipped = speed.local_trials([TINY])[0], "skipped: no_such_package not installed"
    assert speed.measure(replace(trial, needs=["numpy", "no_such_package"]), later()) == skipped
    assert speed.measure(trial, time.monotonic()) == OUT_OF_TIME
    assert suites.run(suites.Suite(["x.py"], needs=["no_such_package"]), later()) == {
        "x.py": skipped
    }


def test_every_suite_names_tests_that_exist():
    paths = [path for suite in suites.SUITES.values() for path in suite.paths]
    assert [path for path in paths if not (ROOT / "tests" / path).exists()] == []


def shell(script, *environments, seconds=60):
    return run_processes(["sh", "-c", script], environments, time.monotonic() + seconds)


def test_processes_pass_together_and_the_first_failure_ends_the_others():
    assert shell("exit $CODE", {"CODE": "0"}, {"CODE": "0"}) == PASSED
    assert shell("sleep $WAIT; exit 1", {"WAIT": "600"}, {"WAIT": "0"}).startswith("failed")


@pytest.mark.skipif(sys.platform != "linux", reason="processes are found in /proc")
def test_a_check_that_runs_out_of_time_is_not_called_passed_and_leaves_no_process(tmp_path):
    script = "trap 'exit 0' INT; sleep 600 & echo $! > $FILE; wait"
    assert shell(script, {"FILE": str(tmp_path / "pid")}, seconds=1) == OUT_OF_TIME
    command_line = Path("/proc", (tmp_path / "pid").read_text().strip(), "cmdline")
    deadline = time.monotonic() + 30
    while command_line.exists() and command_line.read_text():  # a zombie's is empty
        assert time.monotonic() < deadline


def test_ranks_pose_as_hosts_only_where_they_must_share_a_gpu():
    def column(name, ranks, gpus):
        return [environment.get(name) for environment in nccl.rank_environments(ranks, gpus, 1)]

    assert column("LOCAL_RANK", ranks=4, gpus=1) == ["0"] * 4
    assert len(set(column("NCCL_HOSTID", ranks=4, gpus=1))) == 4
    assert column("LOCAL_RANK", ranks=2, gpus=8) == ["0", "1"]
    assert column("NCCL_HOSTID", ranks=2, gpus=8) == [None, None]


def test_every_layout_is_a_valid_job():
    for ranks, flags in nccl.LAYOUTS.values():
        config = parse([*nccl.JOB.split(), *flags.split()], world_size=ranks).config
        assert config.layout.world_size == ranks


def test_a_layout_must_log_the_figures_of_one_process():
    assert nccl.compare([1.0, 2.00001], [1.0, 2.0]) == PASSED
    for wrong in ([1.0, 2.001], [1.0, float("nan")], [1.0]):
        assert nccl.compare(wrong, [1.0, 2.0]).startswith("failed")


@pytest.mark.slow
def test_a_layout_is_run_on_real_ranks_and_another_job_is_told_apart():
    layouts = {"same": (2, nccl.TP), "sparse": nccl.LAYOUTS["EP 2"], "other": (1, "--seed 7")}
    same, sparse, other = nccl.run(later(), layouts).values()
    assert same == sparse == PASSED and "where one process logged" in other


@pytest.mark.slow
def test_a_trial_gives_a_rate_or_fails_alone():
    trial = speed.local_trials([TINY])[1]
    assert "8 microbatches" in trial.name and speed.measure(trial, later()).rate > 0
    assert speed.measure(speed.local_trials([TINY, TINY_MOE])[1], later()).rate > 0
    broken = replace(trial, contender=contenders.ours("broken", "--no-such-flag", 1))
    assert speed.measure(broken, later()).startswith("failed")


@pytest.mark.slow
def test_packed_sft_counts_each_real_token_once_and_downloads_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    work = []
    chats.finetune(replace(TINY, seq_length=128), "", work.append)
    rows = [json.loads(line) for line in (tmp_path / "chats.jsonl").read_text().splitlines()]
    # A turn adds a header and an end.
    lengths = [sum(len(m["content"].split()) + 2 for m in row["messages"]) for row in rows]
    assert len(work) == chats.STEPS and sum(work) == sum(lengths)
    assert len(set(lengths)) > 20


@pytest.mark.slow
def test_the_profile_lists_kernels_by_their_time(capfd):
    assert command.main(["--tiny", "profile"]) == 0
    output = capfd.readouterr().out
    for table in output.split(f"{TINY_MOE.name}\n", 1):
        shares = [float(share) for share in re.findall(r"([\d.]+)% \|$", table, re.MULTILINE)]
        assert "kernels: local" in table and len(shares) > 10
        assert shares == sorted(shares, reverse=True) and 50 < sum(shares) < 102
